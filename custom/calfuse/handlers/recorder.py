"""Collecting an evaluator's outputs from every process, in the data's order."""

from typing import Any

import torch
from ignite.engine import Engine, Events
from torch import Tensor

from calfuse import processes


class Recorder:
    """After each pass it holds `logits`, `features` and `labels` on the CPU. The engine needs a `FeatureInferer`."""

    logits: Tensor
    features: Tensor
    labels: Tensor

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, self._start)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._add)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._gather)

    def _start(self) -> None:
        self._batches: list[tuple[Tensor, ...]] = []

    def _add(self, engine: Any) -> None:
        batch = engine.state.batch
        self._batches.append((batch["row"], engine.state.output["pred"], engine.inferer.features, batch["label"]))

    def _gather(self) -> None:
        own = [torch.cat(column).cpu() for column in zip(*self._batches, strict=True)]
        rows, *columns = (torch.cat(column) for column in zip(*processes.gather(own), strict=True))
        self.logits, self.features, self.labels = (column[rows.argsort()] for column in columns)
        self._batches = []
