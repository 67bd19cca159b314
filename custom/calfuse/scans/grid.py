"""A volume's voxel grid, and its slices in radiological view.

Directions are in DICOM's patient axes: x to the left, y to the back and z to the top.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from nibabel.affines import apply_affine

# The directions down and to the right in an image.
Axes = tuple[np.ndarray, np.ndarray]

# For each plane, the directions that point down and to the right on screen.
_VIEWS = np.array([[(0, 0, -1), (0, 1, 0)], [(0, 0, -1), (1, 0, 0)], [(0, 1, 0), (1, 0, 0)]])
PLANES = ("sagittal", "coronal", "axial")
# For each plane, the patient's sides at the left, the right and the bottom of the screen.
SIDES = {"sagittal": ("A", "P", "F"), "coronal": ("R", "L", "F"), "axial": ("R", "L", "P")}

# From DICOM's and ITK's axes, which point left, back and up, to NIfTI's, and the reverse.
FROM_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
# Spacings within 10% of the largest count as equally coarse.
_COARSE = 0.9


def slice_normal(down: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The direction in which slices are listed: to the left, to the back or to the top."""
    normal = np.cross(down, right)
    return normal * np.sign(normal[np.abs(normal).argmax()])


def parallel(one: Axes | None, other: Axes | None) -> bool:
    if not one or not other:
        return one is other
    return bool((np.multiply(one, other).sum(1) > 0.999).all())


def by_plane(images: Sequence[Axes | None]) -> list[list[int]]:
    """The indices of the images that lie alike. A localizer inside a series lies in another plane."""
    planes: list[list[int]] = []
    for index, axes in enumerate(images):
        if same := next((plane for plane in planes if parallel(images[plane[0]], axes)), None):
            same.append(index)
        else:
            planes.append([index])
    return planes


@dataclass(frozen=True, eq=False)
class Grid:
    """`affine` leads from an index to millimetres right, front and up. `acquired` is the slice axis, if known.

    Unless it is `placed`, the file states no orientation and the affine is a guess. Unless it is `sized`, the
    file states no spacing, and a voxel is taken for a millimetre.
    """

    shape: tuple[int, ...]
    affine: np.ndarray
    acquired: int | None = None
    placed: bool = True
    sized: bool = True

    @property
    def steps(self) -> np.ndarray:
        """The length of one step along each axis."""
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def voxel_ml(self) -> float:
        return float(abs(np.linalg.det(self.affine[:3, :3]))) / 1000

    @property
    def axis(self) -> int:
        """The axis of acquisition, or else the coarsest, or else the axial one."""
        if self.acquired is not None and (self.shape[self.acquired] == 1 or 1 not in self.shape):
            return self.acquired
        if 1 in self.shape:
            return self.shape.index(1)
        coarse = np.flatnonzero(self.steps >= _COARSE * self.steps.max())
        return int(coarse[0] if len(coarse) == 1 else np.abs(self._directions[:, PLANES.index("axial")]).argmax())

    @property
    def depth(self) -> int:
        return self.shape[self.axis]

    @property
    def spacing(self) -> tuple[float, float]:
        """Between an upright slice's rows, and between its columns."""
        _, rows, columns = self.steps[self._upright[0]].tolist()
        return rows, columns

    @property
    def thickness(self) -> float:
        """Between the slices' planes, which under a gantry tilt is less than the step."""
        first, second = np.delete(self.affine[:3, :3].T, self.axis, 0)
        return 1000 * self.voxel_ml / float(np.linalg.norm(np.cross(first, second)))

    @property
    def plane(self) -> str:
        return PLANES[np.abs(np.cross(*np.delete(self._directions, self.axis, 0))).argmax()]

    def cut(self, plane: str) -> "Grid":
        """The same voxels, sliced in another plane."""
        return replace(self, acquired=int(np.abs(self._directions[:, PLANES.index(plane)]).argmax()))

    def stack(self, values: np.ndarray) -> np.ndarray:
        """Upright slices (K, H, W), by position. It is a view, so writing to it writes to `values`."""
        axes, signs = self._upright
        return values.transpose(axes)[:: signs[0], :: signs[1], :: signs[2]]

    def index_of(self, places: np.ndarray) -> np.ndarray:
        """For places in millimetres. It is not rounded."""
        return apply_affine(np.linalg.inv(self.affine), places)

    @property
    def from_stack(self) -> np.ndarray:
        """The affine from an index of `stack` to one of the voxels."""
        matrix = np.diag([0.0, 0.0, 0.0, 1.0])
        for place, (axis, sign) in enumerate(zip(*self._upright, strict=True)):
            matrix[axis, place], matrix[axis, 3] = sign, 0 if sign > 0 else self.shape[axis] - 1
        return matrix

    @property
    def indices(self) -> list[int]:
        """The stored index of each slice of `stack`."""
        return list(range(self.depth))[:: self._upright[1][0]]

    @property
    def corners(self) -> np.ndarray:
        """Of the field of view, in millimetres: (8, 3)."""
        return apply_affine(self.affine, np.array(list(np.ndindex(2, 2, 2))) * self.shape - 0.5)

    @property
    def _upright(self) -> tuple[list[int], list[int]]:
        """The stack's three axes as the voxels number them, and the direction in which each runs."""
        others = [axis for axis in range(3) if axis != self.axis]
        normal = slice_normal(*self._directions[others])
        screen = _VIEWS[np.abs(normal).argmax()]
        fit = np.abs(self._directions[others] @ screen.T)
        axes = [self.axis, *(others[::-1] if fit[::-1].trace() > fit.trace() else others)]
        along = (self._directions[axes] * [normal, *screen]).sum(1)
        return axes, np.where(along > 0, 1, -1).tolist()

    @property
    def _directions(self) -> np.ndarray:
        return self.affine[:3, :3].T * [-1, -1, 1] / self.steps[:, None]  # DICOM's x points left and its y to the back.
