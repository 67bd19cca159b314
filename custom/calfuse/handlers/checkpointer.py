"""Saving the best model and the state to resume from, and restoring that state."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai.engines import SupervisedEvaluator

from calfuse import processes
from calfuse.errors import CalfuseError, first_line
from calfuse.handlers.recorder import Recorder
from calfuse.runs.calibrating import calibrated
from calfuse.runs.checkpoint import save_model, write_tensors
from calfuse.runs.description import FORMAT_VERSION
from calfuse.runs.folder import BEST, LAST
from calfuse.runs.plan import Plan

logger = logging.getLogger(__name__)


class Checkpointer:
    """`state` names the objects whose `state_dict` a resumed run needs."""

    def __init__(self, plan: Plan, state: Mapping[str, Any], evaluator: SupervisedEvaluator, recorder: Recorder):
        self.plan, self.state, self.evaluator, self.recorder = plan, state, evaluator, recorder
        self.recipe = plan.description.recipe
        self.best = -torch.inf

    def attach(self, engine: Any) -> None:
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._save)
        if stored := self.plan.resumed:
            try:
                for name, part in self.state.items():
                    part.load_state_dict(stored["state"].pop(name))
            except (KeyError, ValueError, RuntimeError) as error:
                raise CalfuseError(f"{self.plan.folder / LAST} is not this run's: {first_line(error)}") from error
            self.best = stored["best"]
            engine.state.epoch = stored["epoch"]
            engine.state.iteration = stored["epoch"] * engine.state.epoch_length

    def _save(self, engine: Engine) -> None:
        if not processes.is_main():
            return
        epoch, metrics = engine.state.epoch, self.evaluator.state.metrics
        score = metrics["val_accuracy"] if self.recipe["select_by"] == "accuracy" else -metrics["val_nll"]
        improved = score > self.best
        listed = {"train_loss": engine.state.metrics["train_loss"], **metrics}
        logger.info("Epoch %d: %s%s", epoch, ", ".join(f"{k} {v:.4f}" for k, v in listed.items()), " (best)" * improved)
        # The best model goes first. A crash between the two repeats this epoch, where the other order would lose it.
        if improved:
            self.best = score
            validated: Any = self.evaluator.network
            model = calibrated(validated.network, self.plan, epoch, self.recorder.logits, self.recorder.features)
            save_model(model, self.plan.folder / BEST, self.recipe["half_precision"])
        progress = {"format_version": FORMAT_VERSION, "epoch": epoch, "best": self.best, "processes": processes.count()}
        state = {name: part.state_dict() for name, part in self.state.items()}
        write_tensors({**progress, "state": state}, self.plan.folder / LAST)
