"""One mask against a reference: the scores of `evaluate`, `calibrate` and `report --masks`."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from monai.metrics import compute_dice, compute_hausdorff_distance, compute_surface_dice
from scipy import ndimage

from calfuse.measuring.pieces import match, pieces
from calfuse.reading.grid import Grid

SURFACE_TOLERANCE_MM = 2.0


@dataclass(frozen=True)
class Overlap:
    """With an empty reference there is no Dice. An empty outline of a tumor has a Dice of 0, and no HD95.

    `found` and `missed` count true lesions, and `false` counts outlined ones that belong to no found lesion.
    A grid that states no spacing gives nothing in millimetres.
    """

    dice: float
    hd95_mm: float
    surface_dice: float
    volume_ml: float
    reference_ml: float
    found: int
    missed: int
    false: int

    def as_row(self) -> dict[str, float | None]:
        """Rounded as the tables show it, so that a figure from a table is the figure that was reported."""
        return {
            name: None if math.isnan(value) else round(value, 4 if "dice" in name else 2)
            for name, value in vars(self).items()
        }


def score_mask(mask: np.ndarray, reference: np.ndarray, grid: Grid, distances: bool = True) -> Overlap:
    """Both are boolean, and on `grid`. The `distances` between their surfaces take most of the time."""
    box = (ndimage.find_objects((mask | reference).view(np.uint8)) or [(slice(0, 1),) * 3])[0]
    mask, reference = mask[box], reference[box]
    dice = surface_dice = 0.0 if reference.any() else math.nan
    hd95 = math.nan
    if mask.any() and reference.any():
        ours, true = (torch.from_numpy(np.pad(one, 1))[None, None] for one in (mask, reference))
        options: dict[str, Any] = {"include_background": True, "spacing": grid.steps.tolist()}
        with warnings.catch_warnings(action="ignore"):  # MONAI warns of its own use of an old argument.
            dice = float(compute_dice(ours, true))
            if distances and grid.sized:
                hd95 = float(compute_hausdorff_distance(ours, true, percentile=95, **options))
                surface_dice = float(compute_surface_dice(ours, true, [SURFACE_TOLERANCE_MM], **options))
    ml, true_ml = (float(one.sum()) * grid.voxel_ml for one in (mask, reference))
    if not grid.sized:
        hd95 = surface_dice = ml = true_ml = math.nan
    return Overlap(dice, hd95, surface_dice, ml, true_ml, *_count_lesions(mask, reference, grid))


def _count_lesions(mask: np.ndarray, reference: np.ndarray, grid: Grid) -> tuple[int, int, int]:
    outlined, true = pieces(mask, grid), pieces(reference, grid)
    matches = match(outlined, true)
    outlined_count, true_count = (len(np.unique(one[one > 0])) for one in (outlined, true))
    return len(matches), true_count - len(matches), outlined_count - len(set().union(*matches.values()))
