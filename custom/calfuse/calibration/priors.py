"""A temperature and a shift for each class's logit, fitted together for a new site."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import minimize
from torch import Tensor

from calfuse.calibration.temperature import BOUNDS

# How far a site's log temperature, and each of its shifts, is expected to lie from the model's own.
_DEVIATIONS = (0.25, 0.5)
Priors = tuple[float, Sequence[float]]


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

    bounds = [tuple(map(math.log, BOUNDS))] + [(None, None)] * logits.shape[1]
    best = minimize(cost, own.numpy(), jac=True, bounds=bounds).x
    return round(math.exp(best[0]), 3), best[1:].round(4).tolist()
