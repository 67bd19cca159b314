"""Ignite metrics of a classifier, which keep float64 sums on its device and reduce across processes at the end."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from ignite.engine import Engine, Events
from ignite.exceptions import NotComputableError
from ignite.metrics import Metric
from matplotlib.figure import Figure
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from calfuse import processes
from calfuse.errors import CalfuseError
from calfuse.metrics.tally import Tally, count_faults, look_like_probabilities, raise_faults
from calfuse.report import figures


class ClassifierMetric(Metric):
    """It takes an engine's output, batched or decollated, or a pair of predictions and labels from `output_transform`.

    A prediction has a score for each class, or one score for the second of two. A label is an index or one-hot.
    Unless `from_logits` says otherwise, an output's `pred` is logits and a pair holds probabilities. Scores that
    contradict this raise in `compute`, as any bad value does, so that no batch waits for the device.
    """

    quantity: str

    def __init__(
        self, bins: int = 15, output_transform: Callable[[Any], Any] | None = None, from_logits: bool | None = None
    ) -> None:
        if not isinstance(from_logits, bool | None):
            raise CalfuseError(f"from_logits must be true or false, not {from_logits!r}.")
        self.bins, self.from_logits, self.are_logits = bins, from_logits, bool(from_logits)
        pick = output_transform or (lambda output: output)
        super().__init__(lambda output: self._pair(pick(output)), skip_unrolling=True)

    def _pair(self, output: Any) -> Any:
        if isinstance(output, list) and output and isinstance(output[0], Mapping):
            output = {key: [item[key] for item in output] for key in ("pred", "label")}
        if not isinstance(output, Mapping):
            return output
        if "y_pred" in output:  # Ignite's own names for a pair.
            return output["y_pred"], output["y"]
        self.are_logits = self.from_logits is not False
        return output["pred"], output["label"]

    def reset(self) -> None:
        self.sums: Tensor | None = None

    def update(self, output: Sequence[Any]) -> None:
        self.add(*output)

    def add(self, predictions: Any, labels: Any) -> tuple[Tensor, Tensor]:
        """Count one batch, and return its probabilities (N, C) and class indices (N,)."""
        scores = _rows(predictions)
        self.is_binary = scores.shape[1] == 1
        if self.are_logits:
            probabilities = (torch.cat([0 * scores, scores], 1) if self.is_binary else scores).softmax(1)
        else:
            probabilities = torch.cat([1 - scores, scores], 1) if self.is_binary else scores
        indices = _class_indices(_rows(labels).to(scores.device), probabilities.shape[1])
        faults = count_faults(probabilities, indices)
        batch = Tally.of_rows(probabilities, indices, self.bins).total()
        signs = torch.stack([~look_like_probabilities(scores), scores[:, 0] > 0.5]).sum(1)
        sums = torch.cat([faults, signs, batch.sums])
        self.sums = sums if self.sums is None else self.sums + sums
        self.classes = batch.classes
        return probabilities, indices

    def compute(self) -> Any:
        return float(getattr(self.tally(), self.quantity))

    def tally(self) -> Tally:
        if self.sums is None:
            raise NotComputableError(f"{type(self).__name__} has seen no predictions.")
        sums = self.sums.clone()
        if processes.count() > 1:
            dist.all_reduce(sums)
        raise_faults(sums[:3].long())
        (unlike_probabilities, over_half), tally = sums[3:5], Tally(sums[5:], self.classes)
        # An untrained network's single logit can lie between 0 and 0.5 throughout, so there the user's word stands.
        is_open = self.is_binary and self.from_logits and not over_half
        if self.are_logits and tally.n and not unlike_probabilities and not is_open:
            raise CalfuseError(
                f"{type(self).__name__} was to score logits, and every prediction is a probability. "
                "Give it from_logits: false."
            )
        return tally


def _rows(values: Any) -> Tensor:
    """A batch, or a list of its items, as float64 (N, K)."""
    if isinstance(values, list | tuple):
        values = torch.stack([torch.as_tensor(item).as_subclass(Tensor) for item in values])
    rows = torch.as_tensor(values).as_subclass(Tensor).detach()
    if rows.shape[2:].numel() > 1:
        raise CalfuseError(f"Expected one prediction and one label for each image, got the shape {tuple(rows.shape)}.")
    rows = rows.cpu() if rows.device.type == "mps" else rows  # Apple's GPUs have no float64.
    return rows.reshape(len(rows), rows.shape[1:].numel()).double()


def _class_indices(labels: Tensor, classes: int) -> Tensor:
    """From a column of indices, or one-hot rows. Any other row gets an index that is out of range."""
    if labels.shape[1] == 1:
        return labels[:, 0]
    if labels.shape[1] != classes:
        raise CalfuseError(f"Expected one-hot labels of {classes} classes, got {labels.shape[1]}.")
    return torch.where((labels.amax(1) == 1) & (labels.abs().sum(1) == 1), labels.argmax(1), -1)


class ExpectedCalibrationError(ClassifierMetric):
    """See `calfuse.metrics.expected_calibration_error`."""

    quantity = "ece"


class BrierScore(ClassifierMetric):
    """See `calfuse.metrics.brier_score`. For a single output it is that output's squared error, from 0 to 1."""

    def compute(self) -> float:
        tally = self.tally()
        return float(tally.brier_per_class if self.is_binary else tally.brier)


class NegativeLogLikelihood(ClassifierMetric):
    """See `calfuse.metrics.negative_log_likelihood`."""

    quantity = "nll"


class Accuracy(ClassifierMetric):
    quantity = "accuracy"


class MacroF1(ClassifierMetric):
    quantity = "f1"


class ReliabilityDiagram(ClassifierMetric):
    """A handler that draws each pass for TensorBoard, and as reliability.png. `options` are those of a metric."""

    def __init__(self, output_dir: str | Path, **options: Any) -> None:
        self.folder = Path(output_dir)
        super().__init__(**options)

    def attach(self, engine: Engine, *_: Any) -> None:  # type: ignore[override]
        engine.add_event_handler(Events.EPOCH_STARTED, self.started)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self.iteration_completed)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._draw)

    def reset(self) -> None:
        super().reset()
        self.batches: list[list[Tensor]] = []

    def update(self, output: Sequence[Any]) -> None:
        self.batches.append([part.cpu() for part in self.add(*output)])

    def compute(self) -> Figure:
        self.tally()  # It refuses what the metrics refuse.
        batches = [batch for part in processes.gather(self.batches) for batch in part]
        probabilities, labels = (torch.cat(parts) for parts in zip(*batches, strict=True))
        return figures.reliability(probabilities, labels.long(), self.bins)

    def _draw(self, engine: Engine) -> None:
        figure = self.compute()
        if processes.is_main():
            with SummaryWriter(str(self.folder)) as writer:
                figure.savefig(self.folder / "reliability.png", dpi=200)
                writer.add_figure("reliability", figure, engine.state.epoch)
