"""A volume's voxel grid, and its upright slices."""

from dataclasses import dataclass, replace

import numpy as np

from calfuse.reading.orientation import AXIAL, PLANES, plane_of, slice_normal, upright, upright_spacing

# Spacings within 10% of the largest count as equally coarse.
_COARSE = 0.9


@dataclass(frozen=True)
class Grid:
    """`affine` leads from an index to millimetres right, front and up. `acquired` is the slice axis, if known."""

    shape: tuple[int, ...]
    affine: np.ndarray
    acquired: int | None = None

    @property
    def steps(self) -> np.ndarray:
        """The length of one step along each axis."""
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def axis(self) -> int:
        """The axis of acquisition, or else the coarsest, or else the axial one."""
        if 1 in self.shape:
            return self.shape.index(1)
        if self.acquired is not None:
            return self.acquired
        coarse = np.flatnonzero(self.steps >= _COARSE * self.steps.max())
        return int(coarse[0] if len(coarse) == 1 else np.abs(self._directions[:, AXIAL]).argmax())

    @property
    def spacing(self) -> tuple[float, float]:
        first, second = np.delete(self.steps, self.axis).tolist()
        return upright_spacing((first, second), *np.delete(self._directions, self.axis, 0))

    @property
    def plane(self) -> str:
        return plane_of(*np.delete(self._directions, self.axis, 0))

    def slices(self, values: np.ndarray) -> dict[int, np.ndarray]:
        """Numbered by their index and listed by position. Each is a view, so writing to it writes to `values`."""
        down, right = np.delete(self._directions, self.axis, 0)
        numbers = range(self.shape[self.axis])[
            :: 1 if slice_normal(down, right) @ self._directions[self.axis] > 0 else -1
        ]
        stack = np.moveaxis(values, self.axis, 0)
        return {number: upright(stack[number], down, right) for number in numbers}

    def recut(self, slices: dict[int, np.ndarray], plane: str) -> dict[int, np.ndarray]:
        """This grid's slices, cut again in another plane."""
        values = np.empty(self.shape, next(iter(slices.values())).dtype)
        for number, view in self.slices(values).items():
            view[...] = slices[number]
        return replace(self, acquired=int(np.abs(self._directions[:, PLANES.index(plane)]).argmax())).slices(values)

    @property
    def _directions(self) -> np.ndarray:
        return self.affine[:3, :3].T * [-1, -1, 1] / self.steps[:, None]  # DICOM's x points left and its y to the back.
