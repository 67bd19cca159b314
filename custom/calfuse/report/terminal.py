"""The progress of a pass over studies."""

import logging
import sys
from time import monotonic

from tqdm import tqdm

from calfuse import processes

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 60


class ProgressMeter:
    """A bar on a terminal. A log file gets a plain line every minute instead."""

    def __init__(self, total: int) -> None:
        shown = processes.is_main() and sys.stderr.isatty()
        self.bar = tqdm(None, "Studies", total, leave=False, disable=not shown, unit="study", smoothing=0)
        self.total, self.done = total, 0
        self.started = self.said = monotonic()

    def update(self, studies: int) -> None:
        self.done += studies
        self.bar.update(studies)
        now = monotonic()
        if self.bar.disable and 0 < self.done < self.total and now - self.said >= _SECONDS_BETWEEN_LINES:
            left = tqdm.format_interval((now - self.started) * (self.total / self.done - 1))
            logger.info("%d of %d studies are done. Time left: about %s.", self.done, self.total, left)
            self.said = now

    def close(self) -> None:
        self.bar.close()
