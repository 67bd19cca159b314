"""The paper's three calibration metrics, for a whole set of predictions at once."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from calfuse.errors import CalfuseError
from calfuse.metrics.tally import Tally, count_faults, raise_faults

_BLOCK = 100_000


def expected_calibration_error(probabilities: Tensor | ArrayLike, labels: Tensor | ArrayLike, bins: int = 15) -> float:
    """The mean gap between confidence and accuracy over equal-width bins (low, high], weighted by their size.

    >>> round(expected_calibration_error([[0.9, 0.1], [0.9, 0.1]], [0, 1]), 6)
    0.4
    """
    return float(tally(probabilities, labels, bins).ece)


def brier_score(probabilities: Tensor | ArrayLike, labels: Tensor | ArrayLike) -> float:
    """The mean squared distance to the one-hot label, summed over classes, so from 0 to 2.

    >>> round(brier_score([[0.9, 0.1]], [0]), 6)
    0.02
    """
    return float(tally(probabilities, labels).brier)


def negative_log_likelihood(probabilities: Tensor | ArrayLike, labels: Tensor | ArrayLike) -> float:
    """The mean of -ln p(label). A probability of exactly 0 counts as 2.2e-16.

    >>> round(negative_log_likelihood([[0.5, 0.5]], [0]), 4)
    0.6931
    """
    return float(tally(probabilities, labels).nll)


def tally(probabilities: Tensor | ArrayLike, labels: Tensor | ArrayLike, bins: int = 15) -> Tally:
    """Check the predictions and add them up."""
    p = torch.as_tensor(probabilities, dtype=torch.float64)
    y = torch.as_tensor(labels, device=p.device)
    if not isinstance(bins, int) or bins < 1:
        raise CalfuseError(f"bins must be a whole number of at least 1, got {bins!r}.")
    raise_faults(count_faults(p, y))
    if not len(p):
        raise CalfuseError("There are no predictions to score.")
    blocks = zip(p.split(_BLOCK), y.split(_BLOCK), strict=True)
    return Tally(torch.stack([Tally.of_rows(*block, bins).total().sums for block in blocks]), p.shape[1]).total()
