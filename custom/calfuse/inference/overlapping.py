"""Two studies at a time, so that one is read or written while the network works on the other."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from calfuse.catalog.studies import Study
from calfuse.processes import cores

T = TypeVar("T")
# A study with a larger series is judged alone, so that the limit on one scan still bounds the memory.
_MOST_VOXELS = 2**26


def overlapped(work: Callable[[list[Study]], T], batches: Sequence[list[Study]]) -> Iterator[T]:
    """The results, in the batches' order. After an error or an interrupt, only what has begun is finished."""
    if len(batches) < 2 or cores() == 1:
        yield from map(work, batches)
        return
    begun: deque[Future[T]] = deque()
    with ThreadPoolExecutor(2) as pool:
        for batch in batches:
            shares = _may_share(batch)
            while len(begun) > int(shares):
                yield begun.popleft().result()
            begun.append(pool.submit(work, batch))
            if not shares:
                yield begun.pop().result()
        for future in begun:
            yield future.result()


def _may_share(batch: list[Study]) -> bool:
    """Single slices do not: their size is unknown until they are read."""
    grids = [one.series.grid for study in batch for one in study.acquisitions if one.series]
    return not batch[0].is_slice and all(math.prod(grid.shape) <= _MOST_VOXELS for grid in grids)
