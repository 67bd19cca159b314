"""Ignite metrics that keep float64 sums on the model's device and reduce across processes at the end."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from ignite.exceptions import NotComputableError
from ignite.metrics import Metric
from torch import Tensor

from calfuse import processes
from calfuse.metrics.tally import Tally, count_faults, raise_faults


def probabilities_and_labels(output: Any) -> Any:
    """From a MONAI engine's output, whose `pred` is logits. A pair is taken as probabilities and labels already."""
    if not isinstance(output, dict):
        return output
    place = "cpu" if output["pred"].device.type == "mps" else output["pred"].device  # Apple's GPUs have no float64.
    return output["pred"].to(place).double().softmax(1), output["label"].to(place)


class TallyMetric(Metric):
    """`update` takes probabilities (N, C) and labels (N,). Bad values raise in `compute`, so no batch waits."""

    quantity: str

    def __init__(self, bins: int = 15, output_transform: Callable[[Any], Any] = probabilities_and_labels) -> None:
        self.bins = bins
        super().__init__(output_transform)

    def reset(self) -> None:
        self.sums: Tensor | None = None

    def update(self, output: Sequence[Tensor]) -> None:
        probabilities, labels = output
        faults = count_faults(probabilities, labels)
        batch = Tally.of_rows(probabilities, labels, self.bins).total()
        sums = torch.cat([faults, batch.sums])
        self.sums = sums if self.sums is None else self.sums + sums
        self.classes = batch.classes

    def compute(self) -> float:
        if self.sums is None:
            raise NotComputableError(f"{type(self).__name__} has seen no predictions.")
        sums = self.sums.clone()
        if processes.count() > 1:
            dist.all_reduce(sums)
        raise_faults(sums[:3].long())
        return float(getattr(Tally(sums[3:], self.classes), self.quantity))


class ExpectedCalibrationError(TallyMetric):
    """See `calfuse.metrics.expected_calibration_error`."""

    quantity = "ece"


class BrierScore(TallyMetric):
    """See `calfuse.metrics.brier_score`."""

    quantity = "brier"


class NegativeLogLikelihood(TallyMetric):
    """See `calfuse.metrics.negative_log_likelihood`."""

    quantity = "nll"


class Accuracy(TallyMetric):
    quantity = "accuracy"


class MacroF1(TallyMetric):
    quantity = "f1"
