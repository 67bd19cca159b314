"""Temperature scaling (Guo et al. 2017)."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy import special
from scipy.optimize import minimize_scalar

BOUNDS = (0.25, 10.0)


def fit_temperature(logits: ArrayLike, labels: ArrayLike) -> float:
    """The divisor of the logits, within `BOUNDS`, with the lowest NLL. Error-free data drives it to the lower bound."""
    values, true = np.asarray(logits, float), np.asarray(labels)
    if (values.argmax(1) == true).all():
        return BOUNDS[0]

    def nll(log_temperature: float) -> float:
        return -special.log_softmax(values / math.exp(log_temperature), 1)[np.arange(len(true)), true].mean()

    fitted = math.exp(minimize_scalar(nll, bounds=[math.log(bound) for bound in BOUNDS], method="bounded").x)
    return round(fitted, 3)
