"""A locating network's map, put to use on the slice's own grid."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch.nn.functional as F
from torch import Tensor

from calfuse.datasets.slices import SliceSet
from calfuse.inference.predictor import Outputs
from calfuse.transforms.pipeline import onto_slice


def outline(logits: Tensor, affine: np.ndarray, size: int, shape: Sequence[int]) -> np.ndarray:
    """Where one slice's map (h, w) has at least half of its peak's probability."""
    strength = _enlarged(logits, size).sigmoid()
    return onto_slice((strength / strength.max().clamp(min=1e-12)).numpy(), affine, size, shape) >= 0.5


def peak_in_mask(slices: SliceSet, outputs: Outputs) -> pd.Series:
    """For each slice whose mask is not empty, whether the map's highest point lies in it."""
    hits = pd.Series(pd.NA, slices.table.index, "boolean")
    for row in np.flatnonzero(slices.field("area")) if "map" in outputs else ():
        mask = slices.field("mask", [row])[0]
        hits[row] = mask.flat[int(_enlarged(outputs["map"][row, 0], len(mask)).argmax())] > 127
    return hits


def _enlarged(logits: Tensor, size: int) -> Tensor:
    return F.interpolate(logits[None, None], size, mode="bicubic")[0, 0]
