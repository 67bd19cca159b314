"""How far a lesion's type can be trusted, from lesions that may have none of the model's types."""

import numpy as np
from scipy.optimize import minimize

from calfuse.calibration.scans import DEFER_ALL
from calfuse.calibration.temperature import soften_types

# The label of a lesion that the model has no name for.
UNNAMED = "other"
# Against the sum of the lesions' NLL, what moving the log temperature or the doubt by 1 costs.
_STIFFNESS = 1.0

# What the rest of a lesion counts for its type, beside the core.
EDEMA_WEIGHT = 0.05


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
