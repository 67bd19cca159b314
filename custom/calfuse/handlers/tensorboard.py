"""What TensorBoard shows beyond the curves by epoch, which MONAI's own handler writes."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine, Events
from monai.networks import eval_mode
from PIL import Image
from sklearn.metrics import roc_auc_score
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from calfuse import processes
from calfuse.handlers.checkpointer import was_validated
from calfuse.handlers.outputs import Recorder
from calfuse.handlers.training import GPU_STEPS_UNREAD
from calfuse.inference.torch_network import TorchNetwork
from calfuse.metrics.tally import tally
from calfuse.report import figures
from calfuse.runs.plan import Plan, run_model
from calfuse.scans.preprocessing.pipeline import IMAGENET_MEAN, IMAGENET_STD

logger = logging.getLogger(__name__)

_MAX_INPUTS = 16


def summary_writer(folder: Path) -> SummaryWriter | None:
    return SummaryWriter(str(folder)) if processes.is_main() else None


class TensorBoardSteps:
    """Write the loss of each training step, and each epoch's first batch as the network gets it."""

    def __init__(self, summary_writer: SummaryWriter | None) -> None:
        self.writer = summary_writer

    def attach(self, engine: Engine) -> None:
        if self.writer:
            engine.add_event_handler(Events.ITERATION_COMPLETED, self._write, self.writer)

    def _write(self, engine: Any, writer: SummaryWriter) -> None:
        state = engine.state
        # Reading a GPU's loss makes the host wait for it.
        if state.device.type == "cpu" or state.iteration % GPU_STEPS_UNREAD == 0:
            writer.add_scalar("train_step_loss", float(state.output["loss"].detach()), state.iteration)
        if (state.iteration - 1) % state.epoch_length == 0:
            grey = state.output["image"][:_MAX_INPUTS, :1].detach().float() * IMAGENET_STD[0] + IMAGENET_MEAN[0]
            writer.add_images("train_inputs", grey.clamp(0, 1), state.epoch)


class TensorBoardFigures:
    """After each epoch, the validation split's AUROC, reliability diagram, confusion matrix and some outlines."""

    def __init__(self, summary_writer: SummaryWriter, recorder: Recorder, classes: Sequence[str]) -> None:
        self.writer, self.recorder, self.classes = summary_writer, recorder, classes

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._score)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._draw)

    def _score(self, engine: Engine) -> None:
        """The mean over the classes that occur, each against the rest."""
        probabilities, labels = self.recorder.logits.double().softmax(1).numpy(), self.recorder.labels.numpy()
        if len(present := np.unique(labels)) > 1 and np.isfinite(probabilities).all():
            areas = [roc_auc_score(labels == label, probabilities[:, label]) for label in present]
            self.writer.add_scalar("val_auroc", np.mean(areas), engine.state.epoch)

    def _draw(self, engine: Engine) -> None:
        scored = self.recorder.logits.double().softmax(1), self.recorder.labels
        self.writer.add_figure("val_reliability", figures.reliability(*scored), engine.state.epoch)
        self.writer.add_figure("val_confusion", figures.confusion(*scored, self.classes), engine.state.epoch)
        if examples := self.recorder.examples:
            pictures = np.stack([*map(_overlay, examples)])
            self.writer.add_images("val_outlines", pictures, engine.state.epoch, dataformats="NHWC")
        self.writer.flush()


class Watch:
    """After each validation, score the plan's `watched` sets. Nothing in the run reads these scores."""

    def __init__(self, plan: Plan, evaluator: Any, summary_writer: SummaryWriter | None) -> None:
        self.plan, self.evaluator, self.writer = plan, evaluator, summary_writer

    def attach(self, engine: Engine) -> None:
        if self.writer and self.plan.watched:
            engine.add_event_handler(Events.EPOCH_COMPLETED, self._score, self.writer)

    def _score(self, engine: Engine, writer: SummaryWriter) -> None:
        for name, slices in self.plan.watched.items() if was_validated(engine) else ():
            with eval_mode(self.evaluator.network):
                logits = run_model(TorchNetwork(self.evaluator.network), slices)["logits"]
            labels = torch.tensor(slices.table["label"].map(self.plan.classes.index).tolist())
            scores = tally(logits.double().softmax(1), labels).scores("accuracy", "ece", "brier", "nll")
            for metric, value in scores.items():
                writer.add_scalar(f"{name}/{metric}", value, engine.state.epoch)
            logger.info("  %s: %s", name, ", ".join(f"{metric} {value:.4f}" for metric, value in scores.items()))


def _overlay(example: Tensor) -> np.ndarray:
    """The outline in orange and the mask in green, as in the report."""
    from calfuse.report.pictures import GREEN, outlined  # Only a network that outlines needs the pages' code.

    grey, drawn, true = (255 * example.clamp(0, 1)).byte().numpy()
    return np.asarray(outlined(outlined(Image.fromarray(grey), true, GREEN), drawn))
