"""From whole volumes and their lesions to the numbers of the rule for scans, and of the trust in a type."""

import numpy as np
from scipy import special
from scipy.optimize import minimize

from calfuse.calibration.temperature import soften_types

# The rule for scans needs so many volumes with a tumor, and so many without.
MIN_OF_EACH = 3
# A threshold that no confidence reaches.
DEFER_ALL = 2.0
# A few error-free volumes would otherwise set the threshold at their own lowest confidence, however low.
MIN_CONFIDENCE = 0.8
_ORDINARY_SHARE, _ROOM = 0.95, 1.05
_MIN_REPEATS, _MIN_FREE = 3, 20
_SLICE_FALSE_POSITIVES = 0.1
# The bounds of `possible_above`.
_POSSIBLE = (0.02, 0.2)
# The label of a lesion that the model has no name for.
UNNAMED = "other"
# Against the sum of the lesions' NLL, what moving the log temperature or the doubt by 1 costs.
_STIFFNESS = 1.0

# What the rest of a lesion counts for its type, beside the core.
EDEMA_WEIGHT = 0.05


def fit_weights(features: np.ndarray, tumor: np.ndarray, start: np.ndarray) -> np.ndarray:
    """A logistic regression of the regions (N, F), with a prior under which each term is within a logit of `start`'s.

    Platt's softened labels keep an error-free sample from certainty.
    """
    targets = np.where(tumor, (tumor.sum() + 1) / (tumor.sum() + 2), 1 / ((~tumor).sum() + 2))
    stiffness = np.maximum(1, (features**2).mean(0)) / 2

    def cost(weights: np.ndarray) -> float:
        logits = features @ weights
        likelihood = targets * special.log_expit(logits) + (1 - targets) * special.log_expit(-logits)
        return float(stiffness @ (weights - start) ** 2 - likelihood.sum())

    return minimize(cost, start).x.round(3)


def fit_possible(likeliest: np.ndarray, own: float) -> float:
    """What the likeliest region of 95% of tumor-free volumes stays under. A small sample cannot show that."""
    if len(likeliest) < _MIN_FREE:
        return own
    return round(float(np.clip(_ROOM * np.quantile(likeliest, _ORDINARY_SHARE), *_POSSIBLE)), 3)


def fit_slice_threshold(tumor_free: np.ndarray) -> float | None:
    """The logit from which a lone slice is called a tumor. It is the one that a tenth of tumor-free slices reach."""
    if len(tumor_free) < _MIN_FREE:
        return None
    probability = np.quantile(tumor_free, 1 - _SLICE_FALSE_POSITIVES, method="higher")
    return round(float(special.logit(np.clip(probability, 0.5, 0.99))), 3)


def fit_scan_deferral(confidence: np.ndarray, right: np.ndarray, target_error: float) -> float:
    """The lowest confidence at and above which the share of wrong verdicts meets the target."""
    meeting = [one for one in confidence if 1 - right[confidence >= one].mean() <= target_error]
    return max(float(min(meeting)), MIN_CONFIDENCE) if meeting else DEFER_ALL


def fit_scan_familiarity(distances: np.ndarray) -> float:
    """A little over the distance that 95% of ordinary volumes stay under."""
    return round(_ROOM * float(np.quantile(distances, _ORDINARY_SHARE, method="higher")), 3)


def fit_change_margin(first_ml: np.ndarray, second_ml: np.ndarray) -> float | None:
    """For 95% of the tumors found twice, the larger reading exceeds the smaller by at most this share."""
    both = (first_ml > 0) & (second_ml > 0)
    if both.sum() < _MIN_REPEATS:
        return None
    excess = np.maximum(first_ml, second_ml)[both] / np.minimum(first_ml, second_ml)[both] - 1
    return round(float(np.quantile(excess, 0.95, method="higher")), 3)


def fit_types(shares: np.ndarray, right: np.ndarray) -> tuple[float, float]:
    """The temperature and the doubt under which the top share is best the chance of being right."""

    def cost(values: np.ndarray) -> float:
        top = soften_types(shares, np.exp(values[0]), values[1]).max(1).clip(1e-6, 1 - 1e-6)
        return float(_STIFFNESS * values @ values - np.log(np.where(right, top, 1 - top)).sum())

    fitted = minimize(cost, [0, 0.1], bounds=[(-1, 3), (0, 0.95)]).x
    return round(float(np.exp(fitted[0])), 3), round(float(fitted[1]), 3)


def fit_type_deferral(confidence: np.ndarray, right: np.ndarray, target_error: float) -> float:
    """The lowest confidence at which at most this share of all the lesions get a wrong type with no flag."""
    meeting = [one for one in confidence if np.mean(~right & (confidence >= one)) <= target_error]
    return float(min(meeting, default=DEFER_ALL))
