"""The headline metrics, and the sums behind them, which add across batches, processes and resampled groups."""

from dataclasses import dataclass

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from calfuse.errors import CalfuseError

HEADLINE = ("accuracy", "precision", "recall", "f1", "ece", "brier", "brier_per_class", "nll")

_FAULTS = (
    "{} rows of probabilities hold NaN or infinity.",
    "{} rows are not probabilities: each must lie in 0..1 and sum to 1. "
    "Apply softmax to logits first, or give a handler from_logits: true.",
    "{} labels are out of range: expected whole numbers from 0 to the number of classes minus 1, or one-hot rows.",
)
# Rounding to bfloat16 moves a row's sum by up to 0.4%.
_SUM_TOLERANCE = 0.01
_BLOCK = 100_000


def bin_index(confidence: Tensor, bins: int) -> Tensor:
    """Which of the equal-width bins (low, high] holds each confidence. Float32's error does not cross an edge."""
    return ((confidence - 1e-7) * bins).ceil().long().sub(1).clamp(0, bins - 1)


@dataclass(frozen=True)
class Tally:
    """Float64 sums, packed along the last dimension. Any leading dimensions carry through to the metrics."""

    sums: Tensor
    classes: int

    @classmethod
    def of_rows(cls, probabilities: Tensor, labels: Tensor, bins: int = 15) -> "Tally":
        """One tally for each row. Run `count_faults` too: this never raises, so it never waits for the device."""
        p = probabilities.detach().double()
        classes = p.shape[1]
        labels = labels.long().clamp(0, classes - 1)
        confidence, predicted = p.max(1)
        truth, guess = _one_hot(labels, classes), _one_hot(predicted, classes)
        in_bin = _one_hot(bin_index(confidence, bins), bins)
        correct = (truth * guess).sum(1, keepdim=True)
        squared_error = (p - truth).square().sum(1, keepdim=True)
        true = p.gather(1, labels[:, None])
        log_loss = -torch.where(true == 0, torch.finfo(p.dtype).eps, true).log()  # Only rounding gives an exact zero.
        gaps = in_bin * (confidence[:, None] - correct)
        return cls(torch.cat([truth, guess, truth * guess, squared_error, log_loss, gaps], 1), classes)

    def scores(self, *names: str) -> dict[str, float]:
        return {name: float(getattr(self, name)) for name in names}

    def total(self) -> "Tally":
        return Tally(self.sums.sum(0), self.classes)

    @property
    def support(self) -> Tensor:
        return self.sums[..., : self.classes]

    @property
    def guesses(self) -> Tensor:
        return self.sums[..., self.classes : 2 * self.classes]

    @property
    def hits(self) -> Tensor:
        return self.sums[..., 2 * self.classes : 3 * self.classes]

    @property
    def n(self) -> Tensor:
        return self.support.sum(-1)

    @property
    def accuracy(self) -> Tensor:
        return self.hits.sum(-1) / self.n

    @property
    def class_precision(self) -> Tensor:
        return (self.hits / self.guesses).nan_to_num()

    @property
    def class_recall(self) -> Tensor:
        return (self.hits / self.support).nan_to_num()

    @property
    def class_f1(self) -> Tensor:
        return (2 * self.hits / (self.support + self.guesses)).nan_to_num()

    def _macro(self, by_class: Tensor) -> Tensor:
        """The mean over the classes that occur among the labels."""
        present = self.support > 0
        return (by_class * present).sum(-1) / present.sum(-1)

    @property
    def precision(self) -> Tensor:
        return self._macro(self.class_precision)

    @property
    def recall(self) -> Tensor:
        return self._macro(self.class_recall)

    @property
    def f1(self) -> Tensor:
        return self._macro(self.class_f1)

    @property
    def brier(self) -> Tensor:
        return self.sums[..., 3 * self.classes] / self.n

    @property
    def brier_per_class(self) -> Tensor:
        return self.brier / self.classes

    @property
    def nll(self) -> Tensor:
        return self.sums[..., 3 * self.classes + 1] / self.n

    @property
    def gaps(self) -> Tensor:
        """Each bin's confidence minus its accuracy, weighted by its share of the rows."""
        return self.sums[..., 3 * self.classes + 2 :] / self.n[..., None]

    @property
    def ece(self) -> Tensor:
        return self.gaps.abs().sum(-1)


def _one_hot(index: Tensor, size: int) -> Tensor:
    return (index[:, None] == torch.arange(size, device=index.device)).double()


def look_like_probabilities(scores: Tensor) -> Tensor:
    """Which rows lie in 0..1 and, if they have several columns, sum to 1."""
    in_range = ((scores >= 0) & (scores <= 1 + 1e-6)).all(1)
    return in_range if scores.shape[1] == 1 else in_range & ((scores.sum(1) - 1).abs() <= _SUM_TOLERANCE)


def count_faults(probabilities: Tensor, labels: Tensor) -> Tensor:
    """Count the rows with each fault, without waiting for the device. Wrong shapes raise at once."""
    if probabilities.ndim != 2 or probabilities.shape[1] < 2 or labels.shape != probabilities.shape[:1]:
        raise CalfuseError(
            "Expected probabilities of shape (N, C) with C >= 2 and labels of shape (N,), "
            f"got {tuple(probabilities.shape)} and {tuple(labels.shape)}."
        )
    p = probabilities.double()
    not_finite = ~p.isfinite().all(1)
    not_probabilities = ~look_like_probabilities(p) & ~not_finite
    bad_labels = (labels < 0) | (labels >= p.shape[1]) | (labels != labels.long())
    return torch.stack([not_finite, not_probabilities, bad_labels]).sum(1)


def raise_faults(faults: Tensor) -> None:
    for rows, message in zip(faults.tolist(), _FAULTS, strict=True):
        if rows:
            raise CalfuseError(message.format(rows))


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
