"""Which images to compare with which, so that the search for copies grows in proportion to the set."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

CELL_SIZE = 256
PROBES = 16
# Up to here, comparing all pairs costs little more.
EXHAUSTIVE_UP_TO = 8192
_BLOCK = 1024


def orientations(x: Tensor) -> Tensor:
    """(N, H, W) to (N, 8, H, W)."""
    return torch.stack([y for z in (x, x.mT) for y in (z, z.flip(1), z.flip(2), z.flip(1, 2))], 1)


def neighbourhoods(images: Tensor, others: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Rows of `images`, each time with the rows of `others` to compare them with. Both hold unit squares (N, H, H).

    k-means divides `others` into cells, and an image visits the cells whose centres it is most like, however turned.
    """
    if len(others) <= EXHAUSTIVE_UP_TO:
        yield torch.arange(len(images)), torch.arange(len(others))
        return
    centres = _centres(others.flatten(1), len(others) // CELL_SIZE)
    homes = _nearest(others.flatten(1), centres)
    visits = torch.empty(len(images), PROBES, dtype=torch.long)
    for block, into in zip(images.split(_BLOCK), visits.split(_BLOCK), strict=True):
        into.copy_((orientations(block).flatten(2) @ centres.T).amax(1).topk(PROBES).indices)
    for visitors, members in zip(_by_cell(visits.flatten(), centres), _by_cell(homes, centres), strict=True):
        if len(visitors) and len(members):
            yield visitors // PROBES, members


def _centres(points: Tensor, count: int) -> Tensor:
    """By k-means on a sample. It is seeded, so that a set always gives the same groups and splits."""
    from sklearn.cluster import KMeans  # It takes half a second, and few sets are this large.

    sample = points[torch.randperm(len(points), generator=torch.Generator().manual_seed(0))[: 64 * count]]
    fitted = KMeans(count, n_init=1, max_iter=8, random_state=0).fit(sample.numpy())
    return F.normalize(torch.from_numpy(fitted.cluster_centers_))


def _nearest(points: Tensor, centres: Tensor) -> Tensor:
    nearest = torch.empty(len(points), dtype=torch.long)
    for block, into in zip(points.split(_BLOCK), nearest.split(_BLOCK), strict=True):
        torch.argmax(block @ centres.T, 1, out=into)
    return nearest


def _by_cell(cells: Tensor, centres: Tensor) -> tuple[Tensor, ...]:
    """The positions that hold each cell's number."""
    return cells.argsort(stable=True).split(cells.bincount(minlength=len(centres)).tolist())
