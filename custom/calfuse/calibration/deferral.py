"""The confidence under which a slice goes to a person."""

from torch import Tensor

from calfuse.calibration.scans import DEFER_ALL
from calfuse.metrics.curves import risk_coverage


def fit_deferral(probabilities: Tensor, labels: Tensor, target_error: float) -> float:
    """The lowest confidence at and above which the error rate meets the target. It is empirical, not a guarantee."""
    confidence, _, risk = risk_coverage(probabilities, labels)
    meeting = confidence[risk <= target_error]
    return float(meeting.min()) if len(meeting) else DEFER_ALL
