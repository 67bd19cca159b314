"""One class against the rest, as a paper reports it, with 95% intervals from resampling whole groups."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse, special
from torch import Tensor

from calfuse.metrics.intervals import MIN_GROUPS, Interval, mean_interval, ratio_interval, resampled_sums

# Where the curves are read: false-positive rates, recalls, and the thresholds of net benefit.
GRID = np.linspace(0, 1, 101)
THRESHOLDS = GRID[1:-1]
_LEVELS = 128
_DRAWS = 500


@dataclass(frozen=True)
class Binary:
    """`scores` maps each figure to its value and interval. Each of `curves` has the rows value, low and high."""

    scores: dict[str, tuple[float | None, Interval | None]]
    curves: dict[str, np.ndarray]


def binary(probability: Tensor, called: Tensor, truth: Tensor, groups: Tensor) -> Binary:
    """`called` is where the model's answer was this class."""
    index = groups.unique(return_inverse=True)[1]

    def share(hit: Tensor, among: Tensor) -> tuple[float | None, Interval | None]:
        hits, trials = (torch.bincount(index, part.double()) for part in (hit & among, among))
        return (float(hits.sum() / trials.sum()), ratio_interval(hits, trials)) if among.any() else (None, None)

    scores = {
        "sensitivity": share(called, truth),
        "specificity": share(~called, ~truth),
        "ppv": share(truth, called),
        "npv": share(~truth, ~called),
    }
    scores["balanced_accuracy"] = _mean_of(scores["sensitivity"], scores["specificity"])
    if truth.all() or not truth.any():
        return Binary(scores, {})
    p, y, group = probability.numpy(), truth.numpy(), index.numpy()
    exact = _figures(*_counts(p, y, np.zeros_like(group), len(p)))
    coarse = None
    if min(len(set(group[y])), len(set(group[~y]))) >= MIN_GROUPS:
        levels, counts = _counts(p, y, group, _LEVELS)
        draws = resampled_sums(torch.from_numpy(counts).flatten(1), _DRAWS).view(-1, *counts.shape[1:]).numpy()
        coarse = _figures(levels, draws[(draws.sum(2) > 0).all(1)])
    curves = {}
    for name, (value,) in exact.items():
        ends = None if coarse is None else _ends(coarse[name], value)
        if value.ndim:
            curves[name] = np.stack([value, *((value, value) if ends is None else ends)])
        else:
            interval = (float(ends[0]), float(ends[1])) if ends is not None and np.isfinite(ends).all() else None
            scores[name] = (float(value), interval) if np.isfinite(value) else (None, None)
    return Binary(scores, curves)


def _ends(draws: np.ndarray, value: np.ndarray) -> np.ndarray:
    """Percentiles. A figure that a twentieth of the resamples cannot give has no interval."""
    if np.isnan(draws).mean() > 0.05:
        return np.full((2, *value.shape), np.nan)
    low, high = np.nanpercentile(draws, [2.5, 97.5], axis=0)
    return np.stack([np.minimum(low, value), np.maximum(high, value)])


def _mean_of(*parts: tuple[float | None, Interval | None]) -> tuple[float | None, Interval | None]:
    values, intervals = zip(*parts, strict=True)
    if None in values:
        return None, None
    return sum(values) / len(values), None if None in intervals else mean_interval(values, intervals)


def _counts(p: np.ndarray, y: np.ndarray, group: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """About `most` levels of probability, highest first, and each group's negatives and positives there: (G, 2, L)."""
    level = np.unique(-p, return_inverse=True)[1]
    if level.max() >= most:
        # Equal steps of rank keep the ROC curve, and equal steps of probability keep net benefit.
        level = np.unique(level * most // (level.max() + 1) - np.floor(p * 100), return_inverse=True)[1]
    width = level.max() + 1
    counts = sparse.coo_array((np.ones(len(p)), (group, y * width + level)), (group.max() + 1, 2 * width))
    return np.bincount(level, p) / np.bincount(level), counts.toarray().reshape(-1, 2, width)


def _figures(levels: np.ndarray, counts: np.ndarray) -> dict[str, np.ndarray]:
    """For each of several samples' counts (D, 2, L)."""
    negatives, positives = counts.transpose(1, 0, 2)
    false, true = (np.pad(part.cumsum(1), ((0, 0), (1, 0))) for part in (negatives, positives))
    fpr, tpr = false / false[:, -1:], true / true[:, -1:]
    precision = true[:, 1:] / (true + false)[:, 1:].clip(1e-9)
    called = (levels + 1e-12 >= THRESHOLDS[:, None]).sum(1)
    benefit = (true[:, called] - false[:, called] * THRESHOLDS / (1 - THRESHOLDS)) / (true + false)[:, -1:]
    logit = np.log(levels.clip(1e-12) / (1 - levels).clip(1e-12))
    recalled = [np.searchsorted(recall[1:], GRID.clip(1e-9) - 1e-12) for recall in tpr]
    return {
        "auroc": (np.diff(fpr) * (tpr[:, 1:] + tpr[:, :-1]) / 2).sum(1),
        "average_precision": (np.diff(tpr) * precision).sum(1),
        "calibration_slope": _logistic(np.stack([logit, np.ones_like(logit)]), 0 * logit, positives, negatives)[:, 0],
        "calibration_intercept": _logistic(np.ones((1, len(logit))), logit, positives, negatives)[:, 0],
        "net_benefit_at_10_percent": benefit[:, 9],
        "net_benefit_at_50_percent": benefit[:, 49],
        "roc": np.stack([np.interp(GRID, *curve) for curve in zip(fpr, tpr, strict=True)]),
        "precision_recall": np.take_along_axis(precision, np.stack(recalled), 1),
        "net_benefit": benefit,
    }


def _logistic(inputs: np.ndarray, offset: np.ndarray, positives: np.ndarray, negatives: np.ndarray) -> np.ndarray:
    """Each sample's coefficients (D, K) by Newton's method, or NaN where they do not settle, as under separation."""
    weights, total = np.zeros((len(positives), len(inputs))), positives + negatives
    for _ in range(40):
        fitted = special.expit(weights @ inputs + offset)
        curvature = (total * fitted * (1 - fitted)) @ (inputs[:, None] * inputs).reshape(-1, len(offset)).T
        curvature = curvature.reshape(-1, len(inputs), len(inputs)) + 1e-12 * np.eye(len(inputs))
        step = np.linalg.solve(curvature, ((positives - total * fitted) @ inputs.T)[..., None])[..., 0]
        weights += step / np.abs(step).max(1, keepdims=True).clip(1)
        if (settled := np.abs(step).max(1) < 1e-6).all():
            break
    apart = (np.abs(positives - total * fitted).sum(1) < 1e-3) & (len(inputs) > 1)
    return np.where((settled & ~apart)[:, None], weights, np.nan)
