"""One visit's lesions against the visit's before."""

import numpy as np
from nibabel.affines import apply_affine
from scipy.spatial import KDTree

from calfuse.measuring.coarse import places_of
from calfuse.reading.scan import Scan

# A lesion this near an earlier one is the same, since neither the outlines nor the alignment are exact.
_SAME_WITHIN_MM = 5
# Under this, a difference is noise however large a share of a small lesion it is.
LEAST_CHANGE_ML = 0.5


def new_lesions(earlier: Scan, later: Scan, motion: np.ndarray) -> list[int]:
    """The numbers of the later mask's lesions that the earlier lacks. `motion` leads from earlier places to later."""
    known = KDTree(apply_affine(motion, places_of(earlier.voxels > 0, earlier.grid, 50_000)))
    numbers = np.unique(later.voxels[later.voxels > 0]).tolist()
    reach = _SAME_WITHIN_MM + max(earlier.grid.steps.max(), later.grid.steps.max()) / 2
    return [one for one in numbers if known.query(places_of(later.voxels == one, later.grid))[0].min() > reach]


def direction(earlier_ml: float, later_ml: float, margin: float) -> str:
    """`margin` is the share by which the larger of two volumes of an unchanged tumor may exceed the smaller."""
    low, high = sorted([earlier_ml, later_ml])
    if high <= low * (1 + margin) or high - low < LEAST_CHANGE_ML:
        return "within_noise"
    return "larger" if later_ml > earlier_ml else "smaller"
