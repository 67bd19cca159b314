"""Pearson correlation between thumbnails' fine detail, at the best of the eight flips and right-angle turns."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

# Among Figshare's 3,064 distinct slices no pair reaches 0.95, and 99% of pairs over 0.8 share a patient.
COPY = 0.95
SIMILAR = 0.85
# Neighbouring slices look more alike in the whole frame, so that view counts only for copies, and asks more.
_FRAME_COPY = 0.96

_BLOCK, _FULL_BLOCK = 256, 32
_COARSE_SIZE = 16

CELL_SIZE = 256
PROBES = 16
# Up to here, comparing all pairs costs little more.
EXHAUSTIVE_UP_TO = 8192
_CELL_BLOCK = 1024


def detail(thumbnails: np.ndarray) -> Tensor:
    """Thumbnails minus a 9 x 9 box blur, with mean 0 and length 1. A blank one stays zero, and so matches nothing."""
    x = torch.from_numpy(np.ascontiguousarray(thumbnails)).float()
    band = (torch.arange(x.shape[-1])[:, None] - torch.arange(x.shape[-1])).abs() <= 4
    blur = band / band.sum(1, keepdim=True)
    x = x - blur @ x @ blur.T
    return _unit(x - x.mean((1, 2), keepdim=True))


def close_pairs(thumbnails: np.ndarray, reference: np.ndarray | None = None) -> pd.DataFrame:
    """Each image's nearest matches, as rows of `image`, `other` and `similarity`. With no reference, within the set."""
    head, frame = (
        _search(thumbnails[:, view], None if reference is None else reference[:, view], shortlist)
        for view, shortlist in enumerate((8, 1))
    )
    both = pd.concat([head, frame[frame["similarity"] >= _FRAME_COPY]])
    return both.groupby(["image", "other"], as_index=False).max()


def _search(thumbnails: np.ndarray, reference: np.ndarray | None, best: int) -> pd.DataFrame:
    """Compare at 16 x 16; then each image's `best` few, and all that score highly, in full."""
    found = _shortlist(_coarse(thumbnails), None if reference is None else _coarse(reference), best)
    pairs = pd.DataFrame(found, columns=["image", "other"])
    return pairs.assign(similarity=pair_similarity(thumbnails, thumbnails if reference is None else reference, pairs))


def _shortlist(images: Tensor, reference: Tensor | None, best: int) -> np.ndarray:
    """Pairs (N, 2) of an image and another, in order."""
    others = images if reference is None else reference
    top, nearest = torch.full((len(images), best), -2.0), torch.zeros(len(images), best, dtype=torch.long)
    # Reused, because a process that keeps freed memory would grow by a block's worth for every block.
    floats, high = torch.empty(2, _BLOCK * len(others)), torch.empty(_BLOCK * len(others), dtype=torch.bool)
    copies: list[list[int]] = []
    for visitors, members in neighbourhoods(images, others):
        candidates = others[members].flatten(1).T
        for rows in visitors.split(_BLOCK):
            scores, product = floats[:, : len(rows) * len(members)].unflatten(1, (len(rows), len(members)))
            scores.fill_(-1)
            for turned in orientations(images[rows]).flatten(2).unbind(1):
                torch.maximum(scores, torch.matmul(turned, candidates, out=product), out=scores)
            flags = high[: scores.numel()].view_as(scores)
            if reference is None:
                scores.masked_fill_(torch.eq(rows[:, None], members, out=flags), -2)
            row, member = torch.ge(scores, COPY, out=flags).nonzero().T
            copies += torch.stack([rows[row], members[member]], 1).tolist()
            here = scores.topk(min(best, len(members)))
            top[rows], kept = torch.cat([top[rows], here.values], 1).topk(best)
            nearest[rows] = torch.cat([nearest[rows], members[here.indices]], 1).gather(1, kept)
    found = torch.stack([torch.arange(len(images))[:, None].expand_as(nearest), nearest], 2)[top > -2]
    return np.unique(torch.cat([found, torch.tensor(copies).long().view(-1, 2)]).numpy(), axis=0)


def pair_similarity(thumbnails: np.ndarray, others: np.ndarray, pairs: pd.DataFrame) -> np.ndarray:
    """For one view, the similarity of each pair of an `image` in `thumbnails` and an `other` in `others`."""
    image, other, similarity = pairs["image"].to_numpy(), pairs["other"].to_numpy(), np.empty(len(pairs))
    for part in _blocks(len(image)):
        rows, place = np.unique(image[part], return_inverse=True)
        turns = orientations(detail(thumbnails[rows])).flatten(2)
        # Neighbouring pairs mostly share their image, so one product of all with all beats copying its turns for each.
        products = turns @ detail(others[other[part]]).flatten(1).T
        similarity[part] = products[place, :, np.arange(len(part))].amax(1).clamp(max=1)
    return similarity


def _blocks(count: int, size: int = _FULL_BLOCK) -> Iterator[np.ndarray]:
    return (np.arange(start, min(start + size, count)) for start in range(0, count, size))


def _coarse(thumbnails: np.ndarray) -> Tensor:
    coarse = torch.empty(len(thumbnails), _COARSE_SIZE, _COARSE_SIZE)
    for rows in _blocks(len(thumbnails)):
        coarse[rows] = _unit(F.adaptive_avg_pool2d(detail(thumbnails[rows]), _COARSE_SIZE))
    return coarse


def _unit(x: Tensor) -> Tensor:
    length = x.norm(dim=(1, 2), keepdim=True)
    return torch.where(length > 0.05, x / length, 0)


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
    homes, visits = torch.empty(len(others), dtype=torch.long), torch.empty(len(images), PROBES, dtype=torch.long)
    for rows in _blocks(len(others), _CELL_BLOCK):
        homes[rows] = (others[rows].flatten(1) @ centres.T).argmax(1)
    for rows in _blocks(len(images), _CELL_BLOCK):
        visits[rows] = (orientations(images[rows]).flatten(2) @ centres.T).amax(1).topk(PROBES).indices
    for visitors, members in zip(_by_cell(visits.flatten(), centres), _by_cell(homes, centres), strict=True):
        if len(visitors) and len(members):
            yield visitors // PROBES, members


def _centres(points: Tensor, count: int) -> Tensor:
    """By k-means on a sample. It is seeded, so that a set always gives the same groups and splits."""
    from sklearn.cluster import KMeans  # It takes half a second, and few sets are this large.

    sample = points[torch.randperm(len(points), generator=torch.Generator().manual_seed(0))[: 64 * count]]
    fitted = KMeans(count, n_init=1, max_iter=8, random_state=0).fit(sample.numpy())
    return F.normalize(torch.from_numpy(fitted.cluster_centers_))


def _by_cell(cells: Tensor, centres: Tensor) -> tuple[Tensor, ...]:
    """The positions that hold each cell's number."""
    return cells.argsort(stable=True).split(cells.bincount(minlength=len(centres)).tolist())
