"""One visit's lesions against another's, where both scans show them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage
from scipy.spatial import KDTree

from calfuse.measuring.coarse import Coarse, places_of
from calfuse.reading.grid import Grid

# A lesion this near an earlier one is the same, since neither the outlines nor the alignment are exact.
_SAME_WITHIN_MM = 5
# Under this, a difference is noise however large a share of a small lesion it is.
LEAST_CHANGE_ML = 0.5
# RANO 2.0's thresholds for volume: from the smallest so far, and from the first.
PROGRESSION, RESPONSE = 40, -65
LARGER, SMALLER, WITHIN_NOISE, UNCERTAIN = "larger", "smaller", "within_noise", "uncertain"


@dataclass(frozen=True, eq=False)
class Seen:
    """As much of a visit as comparing it needs. `lesions`, by number, and `whole` are samples of places."""

    head: Coarse
    grid: Grid
    lesions: dict[int, np.ndarray]
    outline: np.ndarray
    whole: np.ndarray

    @classmethod
    def of(cls, voxels: np.ndarray, grid: Grid, mask: np.ndarray, whole: np.ndarray) -> "Seen":
        lesions = {int(number): places_of(mask == number, grid) for number in np.unique(mask[mask > 0])}
        return cls(
            Coarse.of(voxels, grid), grid, lesions, places_of(mask, grid, 20_000), places_of(whole, grid, 20_000)
        )

    def shows(self, places: np.ndarray) -> np.ndarray:
        """Whether each lies inside the field of view, and not where the head was blanked."""
        index = apply_affine(np.linalg.inv(self.grid.affine), places)
        inside = ((index > -1) & (index < self.grid.shape)).all(1)
        return inside & (self._not_blank.at(places) != 0)

    @cached_property
    def _not_blank(self) -> Coarse:
        return Coarse(ndimage.binary_fill_holes(np.nan_to_num(self.head.values) > 0.02).astype(float), self.head.origin)


def share_shown(places: np.ndarray, motion: np.ndarray, other: Seen) -> float:
    """`motion` leads from the places to the other visit's."""
    return float(other.shows(apply_affine(motion, places)).mean()) if len(places) else 1.0


def nearness(places: np.ndarray, earlier: Seen, later: Seen, motion: np.ndarray) -> dict[int, int]:
    """For each later lesion that an earlier one's `places` come near, how many of those places do."""
    reach = _SAME_WITHIN_MM + max(earlier.grid.steps.max(), later.grid.steps.max()) / 2
    moved = apply_affine(motion, places)
    near = {
        number: int(np.isfinite(KDTree(own).query(moved, distance_upper_bound=reach)[0]).sum())
        for number, own in later.lesions.items()
    }
    return {number: count for number, count in near.items() if count}


def new_lesions(earlier: Seen, later: Seen, motion: np.ndarray) -> list[int]:
    """The numbers of the later lesions at whose place the earlier scan shows none."""
    known = {number for places in earlier.lesions.values() for number in nearness(places, earlier, later, motion)}
    back = np.linalg.inv(motion)
    return [
        one for one, places in later.lesions.items() if one not in known and share_shown(places, back, earlier) > 0.5
    ]


def direction(earlier_ml: float, later_ml: float, margin: float) -> str:
    """`margin` is the share by which the larger of two volumes of an unchanged tumor may exceed the smaller."""
    low, high = sorted([earlier_ml, later_ml])
    if high <= low * (1 + margin) or high - low < LEAST_CHANGE_ML:
        return WITHIN_NOISE
    return LARGER if later_ml > earlier_ml else SMALLER
