"""Pictures for TensorBoard. MONAI's own handler writes the curves."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from ignite.engine import Engine, Events
from PIL import Image
from torch import Tensor

from calfuse import processes
from calfuse.handlers.recorder import Recorder
from calfuse.report import figures
from calfuse.report.pictures import GREEN, outlined

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


def summary_writer(folder: Path) -> "SummaryWriter | None":
    from torch.utils.tensorboard import SummaryWriter

    return SummaryWriter(str(folder)) if processes.is_main() else None


class TensorBoardFigures:
    """Draw the validation split's reliability diagram, confusion matrix and some outlines after each epoch."""

    def __init__(self, summary_writer: "SummaryWriter", recorder: Recorder, classes: Sequence[str]) -> None:
        self.writer, self.recorder, self.classes = summary_writer, recorder, classes

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._draw)

    def _draw(self, engine: Engine) -> None:
        scored = self.recorder.logits.double().softmax(1), self.recorder.labels
        self.writer.add_figure("val_reliability", figures.reliability(*scored), engine.state.epoch)
        self.writer.add_figure("val_confusion", figures.confusion(*scored, self.classes), engine.state.epoch)
        if examples := self.recorder.examples:
            self.writer.add_images(
                "val_outlines", np.stack([*map(_overlay, examples)]), engine.state.epoch, None, "NHWC"
            )
        self.writer.flush()


def _overlay(example: Tensor) -> np.ndarray:
    """The outline in amber and the mask in green, as in the report."""
    grey, drawn, true = (255 * example.clamp(0, 1)).byte().numpy()
    return np.asarray(outlined(outlined(Image.fromarray(grey), true, GREEN), drawn))
