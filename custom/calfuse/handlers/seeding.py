"""Random numbers that depend on the epoch, not on what came before it."""

import numpy as np
import torch
from ignite.engine import Engine, Events

from calfuse import processes


class SeedEpochs:
    """Reseed at each epoch's first step, so that a resumed run draws what an unbroken one would."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, self._seed_transform)
        # By now the data loader has drawn its own seed, which it does at a different moment after a resume.
        first_step = Events.ITERATION_STARTED(event_filter=lambda e, step: (step - 1) % e.state.epoch_length == 0)
        engine.add_event_handler(first_step, lambda: torch.manual_seed(self._seed_of(engine)))

    def _seed_of(self, engine: Engine) -> int:
        return int(np.random.SeedSequence([self.seed, engine.state.epoch, processes.rank()]).generate_state(1)[0])

    def _seed_transform(self, engine: Engine) -> None:
        """A user's per-slice MONAI transforms keep their own random state."""
        transform = getattr(getattr(engine.state.dataloader, "dataset", None), "transform", None)
        if transform is not None and hasattr(transform, "set_random_state"):
            transform.set_random_state(self._seed_of(engine))
