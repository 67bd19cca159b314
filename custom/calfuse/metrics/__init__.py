"""Metrics as pure functions of probabilities (N, C) and class indices (N,), computed in float64."""

from calfuse.metrics.tally import brier_score, expected_calibration_error, negative_log_likelihood
