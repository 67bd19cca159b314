"""Saving the best model and the state to resume from, and stopping once no epoch improves."""

import math
from collections.abc import Mapping
from typing import Any

from ignite.engine import Engine, Events

from calfuse import processes
from calfuse.errors import CalfuseError, first_line
from calfuse.handlers.outputs import Recorder
from calfuse.inference.description import FORMAT_VERSION
from calfuse.runs.checkpoint import save_model, write_tensors
from calfuse.runs.folder import BEST, LAST
from calfuse.runs.plan import Plan


def was_validated(engine: Engine) -> bool:
    """Whether the evaluator's metrics are of the trainer's latest epoch."""
    return getattr(engine.state, "validated", True)


class StopEarly:
    """End the run `patience` epochs after its best one. Ignite's `EarlyStopping` trains on after a resume."""

    def __init__(self, patience: int) -> None:
        self.patience = patience

    def attach(self, engine: Engine) -> None:
        if self.patience:
            engine.add_event_handler(Events.STARTED | Events.EPOCH_COMPLETED, self._check)

    def _check(self, engine: Any) -> None:
        if was_validated(engine) and engine.state.epoch - engine.state.best_epoch >= self.patience:
            engine.terminate()


class Checkpointer:
    """Save `model.pt` whenever validation improves, with NLL to break a tie, and after it `last.pt`.

    A crash between the two then repeats an epoch, where the other order would lose it. `state` names the objects whose
    `state_dict` a resumed run needs. This sets the trainer's `state.validated` and `state.best_epoch`.
    """

    def __init__(self, plan: Plan, state: Mapping[str, Any], evaluator: Any, recorder: Recorder) -> None:
        self.plan, self.state, self.evaluator, self.recorder = plan, state, evaluator, recorder
        start = {"best": -math.inf, "best_nll": 0.0, "best_epoch": 0}
        self.record = {name: plan.resumed[name] for name in start} if plan.resumed else start

    def attach(self, engine: Any) -> None:
        engine.state.best_epoch = self.record["best_epoch"]
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._save)
        if stored := self.plan.resumed:
            try:
                for name, part in self.state.items():
                    part.load_state_dict(stored["state"].pop(name))
            except (KeyError, ValueError, RuntimeError) as error:
                raise CalfuseError(f"{self.plan.folder / LAST} is not this run's: {first_line(error)}") from error
            engine.state.epoch = stored["epoch"]
            engine.state.iteration = stored["epoch"] * engine.state.epoch_length

    def _save(self, engine: Any) -> None:
        epoch = engine.state.epoch
        if self.evaluator.state.epoch != epoch == engine.state.max_epochs:
            self.evaluator.run(epoch)
        engine.state.validated = self.evaluator.state.epoch == epoch
        if not engine.state.validated:
            return
        self._keep_if_best(epoch)
        engine.state.best_epoch = self.record["best_epoch"]
        if processes.is_main():
            progress = {"format_version": FORMAT_VERSION, "epoch": epoch, "processes": processes.count()}
            state = {name: part.state_dict() for name, part in self.state.items()}
            write_tensors({**progress, **self.record, "state": state}, self.plan.folder / LAST)

    def _keep_if_best(self, epoch: int) -> None:
        metrics, recipe = self.evaluator.state.metrics, self.plan.description.recipe
        scores = {"accuracy": metrics["val_accuracy"], "nll": -metrics["val_nll"], "last": epoch}
        if (score := (scores | {"dice": metrics.get("val_dice")})[recipe["select_by"]]) is None:
            raise CalfuseError("select_by dice needs a network that draws a map, and a validation mask with a core.")
        if (score, -metrics["val_nll"]) <= (self.record["best"], -self.record["best_nll"]):
            return
        self.record = {"best": score, "best_nll": metrics["val_nll"], "best_epoch": epoch}
        if processes.is_main():
            model = self.plan.calibrated(self.evaluator.network.network, epoch, self.recorder.outputs)
            save_model(model, self.plan.folder / BEST, recipe["half_precision"])
