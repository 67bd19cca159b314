"""Radiological view. Directions are in DICOM's patient axes: x to the left, y to the back, z to the top."""

from collections.abc import Sequence

import numpy as np

# The directions down and to the right in an image.
Axes = tuple[np.ndarray, np.ndarray]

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


def upright_order(down: np.ndarray, right: np.ndarray) -> tuple[bool, int, int]:
    """For a slice whose axes run along `down` and `right`: whether to swap them, and then each one's direction."""
    screen_down, screen_right = map(np.array, _VIEWS[int(np.abs(slice_normal(down, right)).argmax())])
    swapped = abs(right @ screen_down) + abs(down @ screen_right) > abs(down @ screen_down) + abs(right @ screen_right)
    if swapped:
        down, right = right, down
    return bool(swapped), 1 if down @ screen_down > 0 else -1, 1 if right @ screen_right > 0 else -1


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
