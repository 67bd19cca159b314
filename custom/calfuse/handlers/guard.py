"""Stopping a run before it can save weights that are not finite."""

from typing import Any

import torch
from ignite.engine import Engine, Events

from calfuse import processes
from calfuse.errors import CalfuseError

# Reading a value makes the host wait for a GPU, so there it is read only this often.
GPU_STEPS_UNREAD = 50


class StopIfNotFinite:
    def attach(self, engine: Any) -> None:
        every = 1 if engine.state.device.type == "cpu" else GPU_STEPS_UNREAD
        self.finite = torch.ones((), dtype=torch.bool, device=engine.state.device)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._note_loss)
        if processes.count() == 1:  # A process that stopped alone would leave the others waiting.
            engine.add_event_handler(Events.ITERATION_COMPLETED(every=every), lambda: self._stop(engine, self.finite))
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._check_weights)

    def _note_loss(self, engine: Any) -> None:
        self.finite &= engine.state.output["loss"].isfinite()

    def _check_weights(self, engine: Any) -> None:
        weights = torch.stack([tensor.isfinite().all() for tensor in engine.network.state_dict().values()])
        self._stop(engine, all(processes.gather(bool(self.finite & weights.all()))))

    def _stop(self, engine: Engine, finite: object) -> None:
        if not finite:
            raise CalfuseError(
                f"The loss or the weights stopped being finite in epoch {engine.state.epoch}, so that epoch was not "
                "saved. Try a lower learning_rate, or --precision float32."
            )
