"""How a head lies: its midline, and the way to MNI space."""

from dataclasses import dataclass

import numpy as np
from nibabel.affines import apply_affine

from calfuse.measuring.coarse import Coarse
from calfuse.measuring.midline import Midline, find_midline
from calfuse.measuring.registration import NotAligned, to_template
from calfuse.reading.grid import Grid

# In MNI millimetres. The reach allows for the gland's size and for an affine alignment's error.
SELLA, _REACH_MM = (0, 2, -32), 20


@dataclass(frozen=True, eq=False)
class Alignment:
    """`problem` says why a part is missing."""

    midline: Midline | None = None
    to_mni: np.ndarray | None = None
    problem: str = ""

    def at_sella(self, places: np.ndarray) -> bool | None:
        """Whether any of these places lies there. None if that cannot be told."""
        if self.to_mni is None:
            return None
        return bool(np.linalg.norm(apply_affine(self.to_mni, places) - SELLA, axis=1).min() <= _REACH_MM)


def align(voxels: np.ndarray, grid: Grid) -> Alignment | None:
    """A scan that states no orientation has no left or right to give."""
    if not (grid.placed and grid.sized) or grid.depth < 3:
        return None
    if not has_sides(grid):
        return Alignment(problem="its affine is the identity, so left and right are unknown")
    head = Coarse.of(voxels, grid)
    midline = find_midline(head)
    try:
        return Alignment(midline, to_template(head, midline))
    except NotAligned as error:
        problem = f"no region is given, as the scan could not be aligned with the template: {error}"
        return Alignment(midline, problem=problem)


def has_sides(grid: Grid) -> bool:
    return grid.placed and grid.sized and grid.depth >= 3 and not np.array_equal(grid.affine, np.eye(4))
