"""A progress bar for one pass over a set."""

import sys
from typing import Any

from ignite.engine import Events
from tqdm import tqdm

from calfuse import processes
from calfuse.report.meter import Meter


def progress_bar(title: str, steps: int) -> tqdm:
    """In a log file it adds a line only every half minute."""
    every = 0.5 if sys.stderr.isatty() else 30
    return tqdm(None, title, steps, leave=False, disable=not processes.is_main(), mininterval=every, maxinterval=60)


class PassProgress:
    """The progress of an evaluator's one pass over its studies."""

    def attach(self, engine: Any) -> None:
        meters = []

        def start() -> None:
            loader = engine.state.dataloader
            meters.append(Meter(sum(map(len, loader.batch_sampler))))

        engine.add_event_handler(Events.STARTED, start)
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: meters[-1].update(len(engine.state.batch)))
        engine.add_event_handler(Events.COMPLETED, lambda: meters.pop().close())
