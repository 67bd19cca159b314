"""A temperature and a shift for each class's logit, fitted together for a new site."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import minimize
from torch import Tensor

from calfuse.calibration.temperature import BOUNDS

# Against a mean NLL, each shift costs its square over this many times the number of patients.
_FREEDOM = 16


def fit_priors(logits: Tensor, labels: Tensor, patients: int) -> tuple[float, list[float]]:
    """Temperature cannot move a wrong prior. The penalty keeps a small sample from ruling out a class that it lacks."""

    def cost(values: np.ndarray) -> tuple[float, np.ndarray]:
        with torch.enable_grad():
            fitted = torch.tensor(values, requires_grad=True)
            total = F.cross_entropy(logits.double() / fitted[0].exp() + fitted[1:], labels)
            total = total + fitted.square().sum() / (_FREEDOM * patients)
            return float(total.detach()), torch.autograd.grad(total, fitted)[0].numpy()

    bounds = [tuple(map(math.log, BOUNDS))] + [(None, None)] * logits.shape[1]
    best = minimize(cost, np.zeros(len(bounds)), jac=True, bounds=bounds).x
    return round(math.exp(best[0]), 3), best[1:].round(4).tolist()
