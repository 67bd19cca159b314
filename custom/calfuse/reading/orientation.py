"""Radiological view. Directions are in DICOM's patient axes: x to the left, y to the back, z to the top."""

import numpy as np

SAGITTAL, CORONAL, AXIAL = range(3)
# For each plane, the directions that point down and to the right on screen.
_VIEWS = {SAGITTAL: ((0, 0, -1), (0, 1, 0)), CORONAL: ((0, 0, -1), (1, 0, 0)), AXIAL: ((0, 1, 0), (1, 0, 0))}
PLANES = ("sagittal", "coronal", "axial")
# For each plane, the patient's sides at the left, the right and the bottom of the screen.
SIDES = {"sagittal": ("A", "P", "F"), "coronal": ("R", "L", "F"), "axial": ("R", "L", "P")}


def plane_of(down: np.ndarray, right: np.ndarray) -> str:
    return PLANES[np.abs(np.cross(down, right)).argmax()]


def slice_normal(down: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The direction in which slices are listed: to the left, to the back or to the top."""
    normal = np.cross(down, right)
    return normal * np.sign(normal[np.abs(normal).argmax()])


def upright(values: np.ndarray, down: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Turn and mirror a slice whose first axis runs along `down` and whose second runs along `right`."""
    screen_down, screen_right = map(np.array, _VIEWS[int(np.abs(slice_normal(down, right)).argmax())])
    if abs(right @ screen_down) + abs(down @ screen_right) > abs(down @ screen_down) + abs(right @ screen_right):
        values, down, right = values.T, right, down
    return values[:: 1 if down @ screen_down > 0 else -1, :: 1 if right @ screen_right > 0 else -1]


def upright_spacing(spacing: tuple[float, float], down: np.ndarray, right: np.ndarray) -> tuple[float, float]:
    """The spacing of rows and columns once `upright` has turned the slice."""
    return spacing if upright(np.empty((1, 2)), down, right).shape == (1, 2) else spacing[::-1]
