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

_BLOCK = 256
_COARSE_SIZE = 16


def detail(thumbnails: np.ndarray) -> Tensor:
    """Thumbnails minus a 9 x 9 box blur, with mean 0 and length 1. A blank one stays zero, and so matches nothing."""
    x = torch.from_numpy(np.ascontiguousarray(thumbnails)).float()
    band = (torch.arange(x.shape[-1])[:, None] - torch.arange(x.shape[-1])).abs() <= 4
    blur = band / band.sum(1, keepdim=True)
    x = x - blur @ x @ blur.T
    return _unit(x - x.mean((1, 2), keepdim=True))


def orientations(x: Tensor) -> Tensor:
    """(N, H, W) to (N, 8, H, W)."""
    return torch.stack([y for z in (x, x.mT) for y in (z, z.flip(1), z.flip(2), z.flip(1, 2))], 1)


def close_pairs(thumbnails: np.ndarray, reference: np.ndarray | None = None) -> pd.DataFrame:
    """Each image's nearest matches, as rows of `image`, `other` and `similarity`. With no reference, within the set."""
    head, frame = (
        _search(thumbnails[:, view], None if reference is None else reference[:, view], shortlist)
        for view, shortlist in enumerate((8, 1))
    )
    both = pd.concat([head, frame[frame["similarity"] >= _FRAME_COPY]])
    return both.groupby(["image", "other"], as_index=False).max()


def pair_similarity(thumbnails: np.ndarray, reference: np.ndarray, pairs: pd.DataFrame) -> np.ndarray:
    """The similarity of given pairs, each an `image` in `thumbnails` and an `other` in `reference`."""
    image, other = pairs["image"].to_numpy(), pairs["other"].to_numpy()
    parts = (
        _best_turn(orientations(detail(thumbnails[image[part], 0])), reference[other[part], 0])
        for part in _blocks(len(pairs))
    )
    return np.concatenate([np.empty(0), *parts])


def _search(thumbnails: np.ndarray, reference: np.ndarray | None, best: int) -> pd.DataFrame:
    """Compare all pairs at 16 x 16, in blocks; then each image's `best` few, and all that score highly, in full."""
    others = thumbnails if reference is None else reference
    coarse = torch.cat([_coarse(detail(others[rows])) for rows in _blocks(len(others))]).flatten(1)
    # Reused, because a process that keeps freed memory would grow by a block's worth for every block.
    floats, chosen = torch.empty(2, _BLOCK, len(others)), torch.empty(_BLOCK, len(others), dtype=torch.bool)
    found = []
    for rows in _blocks(len(thumbnails)):
        fine = detail(thumbnails[rows])
        scores, product = floats[0, : len(rows)].fill_(-1), floats[1, : len(rows)]
        for turned in orientations(_coarse(fine)).flatten(2).unbind(1):
            torch.maximum(scores, torch.matmul(turned, coarse.T, out=product), out=scores)
        if reference is None:
            scores[range(len(rows)), rows] = -2
        shortlist = torch.ge(scores, COPY, out=chosen[: len(rows)])
        shortlist.scatter_(1, scores.topk(min(best, len(others))).indices, True)
        if reference is None:
            shortlist[range(len(rows)), rows] = False
        image, other = shortlist.nonzero().T.numpy()
        turns = orientations(fine)
        for part in _blocks(len(image)):
            exact = _best_turn(turns[image[part]], others[other[part]])
            found.append(np.column_stack([rows[image[part]], other[part], exact]))
    pairs = pd.DataFrame(np.concatenate([np.empty((0, 3)), *found]), columns=["image", "other", "similarity"])
    return pairs.astype({"image": int, "other": int})


def _best_turn(turns: Tensor, others: np.ndarray) -> np.ndarray:
    return (turns.flatten(2) @ detail(others).flatten(1)[..., None]).amax((1, 2)).clamp(max=1).numpy()


def _blocks(count: int) -> Iterator[np.ndarray]:
    return (np.arange(start, min(start + _BLOCK, count)) for start in range(0, count, _BLOCK))


def _coarse(x: Tensor) -> Tensor:
    return _unit(F.adaptive_avg_pool2d(x, _COARSE_SIZE))


def _unit(x: Tensor) -> Tensor:
    length = x.norm(dim=(1, 2), keepdim=True)
    return torch.where(length > 0.05, x / length, 0)
