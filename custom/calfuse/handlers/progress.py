"""The training loss and the time left."""

import logging
import time
from typing import Any

import torch
from ignite.engine import Engine, Events
from ignite.handlers import ProgressBar
from tqdm import tqdm

from calfuse import processes
from calfuse.handlers.checkpointer import was_validated
from calfuse.handlers.training import GPU_STEPS_UNREAD

logger = logging.getLogger(__name__)

LONG_RUN_HOURS = 2


class Progress:
    """Show Ignite's bar, warn of a run of many hours, and record each epoch's `train_loss`."""

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.STARTED, self._start)
        engine.add_event_handler(Events.EPOCH_STARTED, self._start_epoch)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._step)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._finish_epoch)
        PassProgress(desc="").attach(engine, output_transform=lambda _: self.shown)

    def _start(self, engine: Any) -> None:
        self.every = 1 if engine.state.device.type == "cpu" else GPU_STEPS_UNREAD
        self.steps, self.warmed_up = 0, 0.0
        self.shown: dict[str, Any] = {}

    def _start_epoch(self, engine: Any) -> None:
        self.loss, self.slices = torch.zeros((), device=engine.state.device), 0

    def _step(self, engine: Any) -> None:
        state = engine.state
        self.loss += state.output["loss"].detach() * len(state.output["image"])
        self.slices += len(state.output["image"])
        self.steps += 1
        if self.steps % self.every == 0:
            loss = float(self.loss) / self.slices
            if self.steps == self.every:  # The first steps allocate and compile, so the clock starts after them.
                self.warmed_up = time.monotonic()
            else:
                self._show(loss, state.max_epochs * state.epoch_length - state.iteration)

    def _show(self, loss: float, steps_left: int) -> None:
        left = steps_left * (time.monotonic() - self.warmed_up) / (self.steps - self.every)
        self.shown = {"loss": loss, "left in all": tqdm.format_interval(left)}
        if self.steps == 2 * self.every and left > LONG_RUN_HOURS * 3600:
            logger.warning(
                "Warning: at its first steps' pace this run will take about %.0f hours. A GPU, a smaller --image_size "
                "or fewer --epochs shortens it; --resume True continues it after a stop.",
                left / 3600,
            )

    def _finish_epoch(self, engine: Any) -> None:
        losses, slices = zip(*processes.gather((float(self.loss), self.slices)), strict=True)
        engine.state.metrics["train_loss"] = sum(losses) / sum(slices)


class EpochLog:
    """One line for each epoch, once it is validated and saved."""

    def __init__(self, evaluator: Engine) -> None:
        self.evaluator = evaluator

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._log)

    def _log(self, engine: Any) -> None:
        state = engine.state
        scores = {name: value for name, value in state.metrics.items() if name == "train_loss"}
        scores |= self.evaluator.state.metrics if was_validated(engine) else {}
        listed = ", ".join(f"{name} {value:.4f}" for name, value in scores.items())
        logger.info("Epoch %d: %s%s", state.epoch, listed, " (best)" * (getattr(state, "best_epoch", 0) == state.epoch))


class PassProgress(ProgressBar):
    """Ignite's bar. It redraws at every step, which would fill a log file, so steps that come too soon are skipped."""

    def __init__(self, desc: str = "Batches") -> None:
        super().__init__(desc=desc, **processes.bar_options(delayed=False))

    def attach(self, engine: Engine, **options: Any) -> None:  # type: ignore[override]
        super().attach(engine, event_name=Events.ITERATION_COMPLETED(event_filter=self._is_due), **options)

    def _is_due(self, engine: Engine, step: int) -> bool:
        if is_due := self.pbar is None or time.monotonic() >= self.due_at:
            self.due_at: float = time.monotonic() + self.tqdm_kwargs["mininterval"]
        return is_due
