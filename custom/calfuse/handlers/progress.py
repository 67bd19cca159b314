"""The training loss and the time left."""

import logging
import math
import sys
import time
from typing import Any

import torch
from ignite.engine import Engine, Events
from tqdm import tqdm

from calfuse import processes
from calfuse.errors import CalfuseError

logger = logging.getLogger(__name__)

LONG_RUN_HOURS = 2
# Reading the loss makes the host wait for a GPU, so there it is read only this often.
_GPU_STEPS_UNREAD = 50


def _bar(title: str, steps: int) -> tqdm:
    """In a log file it adds a line only every half minute."""
    every = 0.5 if sys.stderr.isatty() else 30
    return tqdm(None, title, steps, leave=False, disable=not processes.is_main(), mininterval=every, maxinterval=60)


class PassProgress:
    """A bar for an evaluator's one pass."""

    def attach(self, engine: Any) -> None:
        bars = []
        engine.add_event_handler(Events.STARTED, lambda: bars.append(_bar("Classifying", engine.state.epoch_length)))
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: bars[-1].update())
        engine.add_event_handler(Events.COMPLETED, lambda: bars.pop().close())


class Progress:
    """Show a bar, warn of a run of many hours, record each epoch's `train_loss`, and stop if it is not finite."""

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.STARTED, self._start)
        engine.add_event_handler(Events.EPOCH_STARTED, self._start_epoch)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._step)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._finish_epoch)

    def _start(self, engine: Any) -> None:
        self.every = _GPU_STEPS_UNREAD if engine.state.device.type == "cuda" else 1
        self.steps, self.warmed_up = 0, 0.0

    def _start_epoch(self, engine: Any) -> None:
        state = engine.state
        self.loss, self.slices = torch.zeros((), dtype=torch.float64, device=state.device), 0
        self.bar = _bar(f"Epoch {state.epoch}/{state.max_epochs}", state.epoch_length)

    def _step(self, engine: Any) -> None:
        state = engine.state
        self.loss += state.output["loss"].detach() * len(state.output["label"])
        self.slices += len(state.output["label"])
        self.steps += 1
        if self.steps % self.every == 0:
            loss = self._finite(float(self.loss) / self.slices, state.epoch)
            if self.steps == self.every:  # The first steps allocate and compile, so the clock starts after them.
                self.warmed_up = time.monotonic()
            else:
                self._show(loss, state.max_epochs * state.epoch_length - state.iteration)
        self.bar.update()

    def _show(self, loss: float, steps_left: int) -> None:
        left = steps_left * (time.monotonic() - self.warmed_up) / (self.steps - self.every)
        self.bar.set_postfix_str(f"loss {loss:.3f}, {tqdm.format_interval(left)} left in all", refresh=False)
        if self.steps == 2 * self.every and left > LONG_RUN_HOURS * 3600:
            self.bar.clear()
            logger.warning(
                "Warning: at its first steps' pace this run will take about %.0f hours. A GPU, --image_size 112 or "
                "fewer --epochs shortens it; --resume True continues it after a stop.",
                left / 3600,
            )

    def _finish_epoch(self, engine: Any) -> None:
        self.bar.close()
        losses, slices = zip(*processes.gather((float(self.loss), self.slices)), strict=True)
        engine.state.metrics["train_loss"] = self._finite(sum(losses) / sum(slices), engine.state.epoch)
        weights = torch.stack([tensor.isfinite().all() for tensor in engine.network.state_dict().values()])
        self._finite(0.0 if weights.all() else math.nan, engine.state.epoch)

    def _finite(self, value: float, epoch: int) -> float:
        if not math.isfinite(value):
            self.bar.close()
            raise CalfuseError(
                f"The loss or the weights stopped being finite in epoch {epoch}, so that epoch was not saved. "
                "Try a lower learning_rate, or --precision float32."
            )
        return value
