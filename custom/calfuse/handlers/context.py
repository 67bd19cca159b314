"""Keeping a frozen context's tokens on disk while a network trains."""

import shutil
from pathlib import Path

from ignite.engine import Engine, Events
from torch import nn

from calfuse import processes
from calfuse.networks.tokens import TOKENS, cache_tokens


class CacheContext:
    """While the trainer runs, each frozen context in `network` computes a slice's tokens once.

    They stay in `cache_dir` for later runs. Without one they lie in the run folder until training ends.
    """

    def __init__(self, network: nn.Module, run_folder: Path, cache_dir: Path | None = None) -> None:
        self.network, self.run_folder, self.cache_dir = network, run_folder, cache_dir

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.STARTED, lambda: cache_tokens(self.network, self.cache_dir or self.run_folder))
        engine.add_event_handler(Events.COMPLETED, self._finish)

    def _finish(self) -> None:
        cache_tokens(self.network, None)
        processes.gather(None)
        if self.cache_dir is None and processes.is_main():
            shutil.rmtree(self.run_folder / TOKENS, ignore_errors=True)
