"""Keeping the best epoch's model, and stopping once there has been none for a while."""

import math
from typing import Any

from ignite.engine import Engine, Events

from calfuse import processes
from calfuse.errors import CalfuseError
from calfuse.handlers.recorder import Recorder
from calfuse.results.folder import BEST
from calfuse.runs.checkpoint import save_model
from calfuse.runs.plan import Plan


def was_validated(engine: Engine) -> bool:
    """Whether the evaluator's metrics are of the trainer's latest epoch."""
    return getattr(engine.state, "validated", True)


class BestModel:
    """Save `model.pt` whenever validation improves, and set the trainer's `state.best_epoch`. NLL breaks a tie."""

    def __init__(self, plan: Plan, evaluator: Any, recorder: Recorder) -> None:
        self.plan, self.evaluator, self.recorder = plan, evaluator, recorder
        stored = plan.resumed or {}
        # A last.pt of format 1 has the score alone, so there the earlier epoch keeps a tie.
        usual = {"best": -math.inf, "best_nll": 0.0, "best_epoch": stored.get("epoch", 0)}
        self.record = {name: stored.get(name, value) for name, value in usual.items()}

    def attach(self, engine: Any) -> None:
        engine.state.best_epoch = self.record["best_epoch"]
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._consider)

    def _consider(self, engine: Any) -> None:
        if not was_validated(engine):
            return
        metrics, recipe = self.evaluator.state.metrics, self.plan.description.recipe
        scores = {"accuracy": metrics["val_accuracy"], "nll": -metrics["val_nll"], "last": engine.state.epoch}
        if (score := (scores | {"dice": metrics.get("val_dice")})[recipe["select_by"]]) is None:
            raise CalfuseError("select_by dice needs a network that draws a map, and a validation mask with a core.")
        if (score, -metrics["val_nll"]) <= (self.record["best"], -self.record["best_nll"]):
            return
        epoch = engine.state.best_epoch = engine.state.epoch
        self.record = {"best": score, "best_nll": metrics["val_nll"], "best_epoch": epoch}
        if processes.is_main():
            model = self.plan.calibrated(self.evaluator.network.network, epoch, self.recorder.outputs)
            save_model(model, self.plan.folder / BEST, recipe["half_precision"])


class StopEarly:
    """End the run `patience` epochs after its best one. Unlike Ignite's handler, it keeps count across a resume."""

    def __init__(self, patience: int) -> None:
        self.patience = patience

    def attach(self, engine: Engine) -> None:
        if self.patience:
            engine.add_event_handler(Events.STARTED | Events.EPOCH_COMPLETED, self._check)

    def _check(self, engine: Any) -> None:
        if was_validated(engine) and engine.state.epoch - engine.state.best_epoch >= self.patience:
            engine.terminate()
