"""Temperature scaling (Guo et al. 2017): alone, with a shift for each class, and in an ensemble."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from scipy import special
from scipy.optimize import minimize, minimize_scalar
from torch import Tensor

from calfuse.calibration.scans import TEMPERATURE_BOUNDS
from calfuse.metrics.tally import log_probabilities

# How far a site's log temperature, and each of its shifts, is expected to lie from the model's own.
_DEVIATIONS = (0.25, 0.5)
Priors = tuple[float, Sequence[float]]


def fit_temperature(logits: ArrayLike, labels: ArrayLike) -> float:
    """The divisor of the logits with the lowest NLL. Error-free data drives it to its lower bound."""
    values, true = np.asarray(logits, float), np.asarray(labels)
    if (values.argmax(1) == true).all():
        return TEMPERATURE_BOUNDS[0]

    def nll(log_temperature: float) -> float:
        return -special.log_softmax(values / math.exp(log_temperature), 1)[np.arange(len(true)), true].mean()

    fitted = math.exp(
        minimize_scalar(nll, bounds=[math.log(bound) for bound in TEMPERATURE_BOUNDS], method="bounded").x
    )
    return round(fitted, 3)


def fit_priors(logits: Tensor, labels: Tensor, patients: int, start: Priors = (1.0, ())) -> tuple[float, list[float]]:
    """Temperature cannot move a wrong prior. The fewer the patients, the nearer the fit stays to `start`."""
    own = torch.tensor([math.log(start[0]), *(start[1] or [0] * logits.shape[1])], dtype=torch.float64)
    deviations = torch.tensor([_DEVIATIONS[0], *[_DEVIATIONS[1]] * logits.shape[1]])

    def cost(values: np.ndarray) -> tuple[float, np.ndarray]:
        with torch.enable_grad():
            fitted = torch.tensor(values, requires_grad=True)
            total = F.cross_entropy(logits.double() / fitted[0].exp() + fitted[1:], labels)
            total = total + ((fitted - own) / deviations).square().sum() / (2 * patients)
            return float(total.detach()), torch.autograd.grad(total, fitted)[0].numpy()

    bounds = [tuple(map(math.log, TEMPERATURE_BOUNDS))] + [(None, None)] * logits.shape[1]
    best = minimize(cost, own.numpy(), jac=True, bounds=bounds).x
    return round(math.exp(best[0]), 3), best[1:].round(4).tolist()


def ensemble(members: Sequence[Tensor], temperatures: Sequence[float]) -> Tensor:
    """Scale each member's probabilities by its own temperature, then average them."""
    scaled = [(log_probabilities(p) / t).softmax(1) for p, t in zip(members, temperatures, strict=True)]
    return torch.stack(scaled).mean(0)
