"""Saving the best model and the state to resume from, and restoring that state."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai.engines import SupervisedEvaluator

from calfuse import processes
from calfuse.calibration.deferral import fit_deferral
from calfuse.calibration.familiarity import FeatureDistance, fit_unfamiliar_threshold
from calfuse.calibration.temperature import BOUNDS, fit_temperature
from calfuse.errors import CalfuseError, first_line
from calfuse.handlers.recorder import Recorder
from calfuse.metrics.scores import tally
from calfuse.metrics.tally import HEADLINE
from calfuse.runs.checkpoint import save_model, write_tensors
from calfuse.runs.description import FORMAT_VERSION
from calfuse.runs.folder import BEST, LAST
from calfuse.runs.model import Model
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
            save_model(self._calibrated(epoch), self.plan.folder / BEST, self.recipe["half_precision"])
        progress = {"format_version": FORMAT_VERSION, "epoch": epoch, "best": self.best, "processes": processes.count()}
        state = {name: part.state_dict() for name, part in self.state.items()}
        write_tensors({**progress, "state": state}, self.plan.folder / LAST)

    def _calibrated(self, epoch: int) -> Model:
        logits, labels, features = self.recorder.logits.double(), self.recorder.labels, self.recorder.features
        fitted = fit_temperature(logits, labels)
        temperature = fitted if self.recipe["temperature_scaling"] else 1.0
        if temperature in BOUNDS:
            logger.warning("The temperature stopped at its bound of %g: validation cannot fix it.", temperature)
        probabilities = (logits / temperature).softmax(1)
        total = tally(probabilities, labels)
        groups = torch.tensor(self.plan.part("validation").table["group"].to_numpy())
        description = replace(
            self.plan.description,
            epoch=epoch,
            temperature=temperature,
            fitted_temperature=fitted,
            defer_below=fit_deferral(probabilities, labels, self.recipe["target_error"]),
            unfamiliar_above=fit_unfamiliar_threshold(features, groups),
            validation={name: float(getattr(total, name)) for name in ("n", *HEADLINE)},
        )
        validated: Any = self.evaluator.network
        return Model(validated.network, description, FeatureDistance.fit(features))
