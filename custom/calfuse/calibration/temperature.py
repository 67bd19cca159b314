"""Temperature scaling (Guo et al. 2017)."""

import math

import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from torch import Tensor

BOUNDS = (0.25, 10.0)


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """The divisor of the logits, within `BOUNDS`, with the lowest NLL. Error-free data drives it to the lower bound."""
    if (logits.argmax(1) == labels).all():
        return BOUNDS[0]

    def nll(log_temperature: float) -> float:
        return float(F.cross_entropy(logits.double() / math.exp(log_temperature), labels))

    fitted = math.exp(minimize_scalar(nll, bounds=[math.log(bound) for bound in BOUNDS], method="bounded").x)
    return round(fitted, 3)
