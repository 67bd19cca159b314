"""Collecting an evaluator's outputs from every process, in the data's order."""

from typing import Any

from ignite.engine import Engine, Events
from torch import Tensor

from calfuse import processes
from calfuse.inference.predictor import Outputs, joined


class Recorder:
    """After each pass it holds the `outputs` and `labels` on the CPU. The engine needs a `FeatureInferer`."""

    outputs: Outputs
    logits: Tensor
    labels: Tensor

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, self._start)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._add)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._gather)

    def _start(self) -> None:
        self._batches: list[Outputs] = []

    def _add(self, engine: Any) -> None:
        known = {name: engine.state.batch[name] for name in ("row", "label")}
        self._batches.append(
            known | {"logits": engine.state.output["pred"], "features": engine.inferer.outputs["features"]}
        )

    def _gather(self) -> None:
        everything = joined(processes.gather({name: values.cpu() for name, values in joined(self._batches).items()}))
        order = everything.pop("row").argsort()
        self.outputs = {name: values[order] for name, values in everything.items()}
        self.labels, self.logits = self.outputs.pop("label"), self.outputs["logits"]
        self._batches = []
