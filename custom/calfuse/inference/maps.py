"""A locating network's map, put to use on the slice's own grid."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from calfuse.datasets.slices import SliceSet
from calfuse.inference.predictor import Outputs
from calfuse.inference.scans import Case
from calfuse.transforms.pipeline import onto_slice


def outline(logits: Tensor, affine: np.ndarray, size: int, shape: Sequence[int]) -> np.ndarray:
    """Where one slice's map (h, w) has at least half of its peak's probability."""
    strength = _enlarged(logits, size).sigmoid()
    return onto_slice((strength / strength.max().clamp(min=1e-12)).numpy(), affine, size, shape) >= 0.5


def peak_in_mask(slices: SliceSet, outputs: Outputs) -> pd.Series:
    """For each slice whose mask is not empty, whether the map's highest point lies in it."""
    hits = pd.Series(pd.NA, slices.table.index, "boolean")
    for row in np.flatnonzero(slices.field("area")).tolist() if "map" in outputs else ():
        mask = slices.field("mask", [row])[0]
        hits[row] = mask.flat[int(_enlarged(outputs["map"][row, 0], len(mask)).argmax())] > 127
    return hits


def score_case(case: Case, absent: str) -> dict[str, object]:
    """What a scan's mask says of its verdict. Dice is taken on the network's grid."""
    if not case.slices.table["mask"][0]:
        return {}
    area = case.slices.field("area")
    if not area.any():
        return {"label": absent}
    scores: dict[str, object] = {
        "key_slice_in_mask": bool(area[case.slices.table["slice"] == case.answer["key_slice"]][0])
    }
    if case.cells is not None:
        truth = case.slices.field("mask") > 127
        found = F.interpolate(torch.from_numpy(case.cells)[None], truth.shape[1:], mode="bilinear")[0].numpy() >= 1
        scores["dice"] = round(2 * (found & truth).sum() / max(1, found.sum() + truth.sum()), 4)
    return scores


def _enlarged(logits: Tensor, size: int) -> Tensor:
    return F.interpolate(logits[None, None], size, mode="bicubic")[0, 0]
