"""Temperature scaling (Guo et al. 2017). Every temperature of a checkpoint is listed here.

    temperature          Divides the network's logits inside the model, so every export and server applies it.
    fitted_temperature   What validation called for, whether or not the recipe applies it. `compare` shows both.
    rule.temperature     What `temperature` was when the rule for scans was fitted. The rule goes back to it.
    type_temperature     Softens a lesion's types, to fit how often they are right at other hospitals.

This module needs no PyTorch, since prediction uses it.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy import special
from scipy.optimize import minimize_scalar

TEMPERATURE_BOUNDS = (0.25, 10.0)
# A temperature, and what is then added to each class's logit.
Priors = tuple[float, Sequence[float]]


def fit_temperature(logits: ArrayLike, labels: ArrayLike) -> float:
    """The divisor of the logits with the lowest NLL. Error-free data drives it to its lower bound."""
    values, true = np.asarray(logits, float), np.asarray(labels)
    if (values.argmax(1) == true).all():
        return TEMPERATURE_BOUNDS[0]

    def nll(log_temperature: float) -> float:
        return -special.log_softmax(values / math.exp(log_temperature), 1)[np.arange(len(true)), true].mean()

    return round(math.exp(minimize_scalar(nll, bounds=np.log(TEMPERATURE_BOUNDS), method="bounded").x), 3)


def logits_of(probabilities: ArrayLike) -> np.ndarray:
    return np.log(np.asarray(probabilities, float) + 1e-300)


def rescaled(probabilities: ArrayLike, wanted: Priors, applied: Priors = (1.0, ())) -> np.ndarray:
    """Probabilities (..., C) that were made under `applied`, as they would be under `wanted`."""
    raw = (logits_of(probabilities) - (applied[1] or 0)) * applied[0]
    return special.softmax(raw / wanted[0] + (wanted[1] or 0), -1)


def soften_types(shares: np.ndarray, temperature: float, doubt: float) -> np.ndarray:
    """Along the last axis, with the share `doubt` spread evenly. The order of the types stays."""
    return (1 - doubt) * rescaled(shares, (temperature, ())) + doubt / shares.shape[-1]


def ensemble(members: Sequence[ArrayLike], temperatures: Sequence[float]) -> np.ndarray:
    """Scale each member's probabilities by its own temperature, then average them."""
    return np.mean([rescaled(one, (own, ())) for one, own in zip(members, temperatures, strict=True)], 0)
