"""A progress bar for one pass over a set."""

import sys
from typing import Any

from ignite.engine import Events
from tqdm import tqdm

from calfuse import processes


def progress_bar(title: str, steps: int) -> tqdm:
    """In a log file it adds a line only every half minute."""
    every = 0.5 if sys.stderr.isatty() else 30
    return tqdm(None, title, steps, leave=False, disable=not processes.is_main(), mininterval=every, maxinterval=60)


class PassProgress:
    """A bar for an evaluator's one pass."""

    def attach(self, engine: Any) -> None:
        bars = []
        engine.add_event_handler(
            Events.STARTED, lambda: bars.append(progress_bar("Classifying", engine.state.epoch_length))
        )
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: bars[-1].update())
        engine.add_event_handler(Events.COMPLETED, lambda: bars.pop().close())
