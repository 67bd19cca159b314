"""What counts as probabilities and labels."""

import torch
from torch import Tensor

from calfuse.errors import CalfuseError

_FAULTS = (
    "{} rows of probabilities hold NaN or infinity.",
    "{} rows are not probabilities: each must lie in 0..1 and sum to 1. Apply softmax to logits first.",
    "{} labels are out of range: expected whole numbers from 0 to the number of classes minus 1.",
)
# Rounding to bfloat16 moves a row's sum by up to 0.4%.
_SUM_TOLERANCE = 0.01


def count_faults(probabilities: Tensor, labels: Tensor) -> Tensor:
    """Count the rows with each fault, without waiting for the device. Wrong shapes raise at once."""
    if probabilities.ndim != 2 or probabilities.shape[1] < 2 or labels.shape != probabilities.shape[:1]:
        raise CalfuseError(
            "Expected probabilities of shape (N, C) with C >= 2 and labels of shape (N,), "
            f"got {tuple(probabilities.shape)} and {tuple(labels.shape)}."
        )
    p = probabilities.double()
    not_finite = ~p.isfinite().all(1)
    not_probabilities = ((p < 0) | (p > 1 + 1e-6)).any(1) | ((p.sum(1) - 1).abs() > _SUM_TOLERANCE)
    bad_labels = (labels < 0) | (labels >= p.shape[1]) | (labels != labels.long())
    return torch.stack([not_finite, not_probabilities, bad_labels]).sum(1)


def raise_faults(faults: Tensor) -> None:
    for rows, message in zip(faults.tolist(), _FAULTS, strict=True):
        if rows:
            raise CalfuseError(message.format(rows))
