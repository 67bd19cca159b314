"""Random numbers that depend on the epoch, not on what came before it."""

from typing import Any

import numpy as np
import torch
from ignite.engine import Engine, Events

from calfuse import processes


class SeedEpochs:
    """Reseed at each epoch's first step, so that a resumed run draws what an unbroken one would."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, self._seed_loader)
        # By now the data loader has drawn its own seed, which it does at a different moment after a resume.
        first_step = Events.ITERATION_STARTED(event_filter=lambda e, step: (step - 1) % e.state.epoch_length == 0)
        engine.add_event_handler(first_step, lambda: torch.manual_seed(self._seed_of(engine)))

    def _seed_of(self, engine: Engine) -> int:
        return int(np.random.SeedSequence([self.seed, engine.state.epoch, processes.rank()]).generate_state(1)[0])

    def _seed_loader(self, engine: Any) -> None:
        loader = engine.state.dataloader
        if hasattr(getattr(loader, "dataset", None), "seed"):
            loader.dataset.seed.fill_(self._seed_of(engine))
        if getattr(loader, "num_workers", 0):
            # Workers fetch ahead, and Ignite starts them before the sampler has learnt the epoch.
            torch.manual_seed(self._seed_of(engine))
            engine.set_data(loader)
