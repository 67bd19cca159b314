"""Batches of studies. Two are in work at a time, so that one is read while the network runs on the other."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby
from typing import TypeVar

from calfuse.processes import cores
from calfuse.scans.catalog.studies import Study

T = TypeVar("T")
# A study with a larger series is judged alone, so that the limit on one scan still bounds the memory.
_MAX_VOXELS = 2**26


def prefetched(work: Callable[[list[Study]], T], batches: Sequence[list[Study]]) -> Iterator[T]:
    """The results, in the batches' order. After an error or an interrupt, only what has begun is finished."""
    if len(batches) < 2 or cores() == 1:
        yield from map(work, batches)
        return
    begun: deque[Future[T]] = deque()
    with ThreadPoolExecutor(2) as pool:
        for batch in batches:
            shares = _fits_beside_another(batch)
            while len(begun) > int(shares):
                yield begun.popleft().result()
            begun.append(pool.submit(work, batch))
            if not shares:
                yield begun.pop().result()
        for future in begun:
            yield future.result()


def _fits_beside_another(batch: list[Study]) -> bool:
    """Single slices do not: their size is unknown until they are read."""
    grids = [one.series.grid for study in batch for one in study.acquisitions if one.series]
    return not batch[0].is_slice and all(math.prod(grid.shape) <= _MAX_VOXELS for grid in grids)


def batches(studies: Sequence[Study], size: int) -> list[list[Study]]:
    """A whole scan alone, and single slices together. Those picked from one volume share its decoding."""

    def volume(study: Study) -> str:
        entry = study.acquisitions[0].entry
        return "" if entry.slice is None else entry.volume

    singles = sorted((study for study in studies if study.is_slice), key=volume)
    runs = [list(run) for _, run in groupby(singles, volume)]
    together = [run[start : start + size] for run in runs for start in range(0, len(run), size)]
    return together + [[study] for study in studies if not study.is_slice]
