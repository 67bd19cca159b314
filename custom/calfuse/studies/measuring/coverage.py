"""The head against its header: whether a head can have that size, and how much of the brain the scan covers."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from calfuse.scans.grid import PLANES, Grid
from calfuse.scans.preprocessing.head import finite, head_levels

# A scan that covers less of the brain cannot clear it.
MIN_COVERAGE = 0.9
# In millimetres, from a newborn's brain to a large head with ears and nose: the width, and the length.
_WIDTHS, _LENGTHS = (70, 230), (85, 290)
# The identity is what a scan gets that was saved with no geometry, so only an adult's width confirms it.
_ADULT_WIDTHS = (110, 210)
# Under its top, a head widens from a quarter to three quarters of its largest section within so many millimetres.
_DOME = (8, 80)
# An adult's brain as an ellipsoid, and the scalp and skull around it.
_RADII, _SKULL_MM = np.array([66.0, 82.0, 62.0]), 8
# An end whose section is under this share of the largest is the head's own, and not a cut.
_CLOSED = 0.25
_CRANIUM_MM = 120


@dataclass(frozen=True)
class Extent:
    """`coverage` is the share of the brain that the scan shows. A head whose size is `impossible` says why, instead."""

    coverage: float | None = None
    impossible: str = ""

    @property
    def is_partial(self) -> bool:
        return self.coverage is not None and self.coverage < MIN_COVERAGE


@dataclass(frozen=True)
class _Profile:
    """The head's sections along one axis as shares of the largest, from its first to its last, `step` mm apart."""

    areas: np.ndarray
    step: float

    @classmethod
    def along(cls, head: np.ndarray, axis: int, step: float) -> "_Profile":
        areas = np.moveaxis(head, axis, 0).sum((1, 2))
        shown = np.flatnonzero(areas >= 0.03 * areas.max())
        return cls(areas[shown[0] : shown[-1] + 1] / areas.max(), step)

    @property
    def size(self) -> float:
        return len(self.areas) * self.step

    @property
    def is_whole(self) -> bool:
        return bool(max(self.areas[[0, -1]]) < _CLOSED)

    def share_of_brain(self, radius: float) -> float:
        """The section at the first end says how far from the brain's middle that end lies, as on an ellipsoid."""
        start = (radius + _SKULL_MM) * np.sqrt(1 - self.areas[0])
        high, low = np.clip([start / radius, (start - self.size) / radius], -1, 1)
        return float((3 * (high - low) - high**3 + low**3) / 4)


def measure_extent(voxels: np.ndarray, grid: Grid) -> Extent:
    if grid.depth == 1 or not grid.sized:
        return Extent()
    head, steps = _head(voxels, grid)
    if not head.any():
        return Extent()
    height = _Profile.along(head, 0, steps[0])
    top = np.flatnonzero(head.any((1, 2)))[0]
    cranium = head[top : top + 1 + round(_CRANIUM_MM / steps[0])]
    length, width = (_Profile.along(cranium, axis, steps[axis]) for axis in (1, 2))
    widths = _ADULT_WIDTHS if np.array_equal(grid.affine, np.eye(4)) else _WIDTHS
    if problem := _wrong_size("wide", width, widths) or _wrong_size("long", length, _LENGTHS) or _wrong_dome(height):
        return Extent(impossible=f"its header cannot be right: by it, the head {problem}")
    radii = _RADII * (min(1, width.size / (2 * _RADII[0])) if width.is_whole else 1)
    shares = [_share_across(width, radii[0]), _share_across(length, radii[1]), height.share_of_brain(radii[2])]
    return Extent(round(float(np.prod(shares)), 2))


def _head(voxels: np.ndarray, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """A small mask of the head, on axial slices from the top down, and its steps in millimetres."""
    axial = grid.cut(PLANES[2])
    stack = axial.stack(voxels)[::-1]
    every = -(-np.array(stack.shape) // 64)
    small = finite(stack[:: every[0], :: every[1], :: every[2]])
    tissue = ndimage.binary_opening(small > head_levels(small)[1], np.ones((1, 2, 2)))
    head = np.stack([ndimage.binary_fill_holes(plane) for plane in tissue])
    return head, every * np.array([axial.thickness, *axial.spacing])


def _wrong_size(word: str, profile: _Profile, limits: tuple[int, int]) -> str:
    too_small = profile.is_whole and profile.size < limits[0]
    return f"is {profile.size:.0f} mm {word}" if too_small or profile.size > limits[1] else ""


def _wrong_dome(height: _Profile) -> str:
    """A cut is abrupt, so only a top that widens over several slices can be too flat."""
    first, last = (int(np.argmax(height.areas >= share)) for share in (0.25, 0.75))
    rise = (last - first) * height.step
    return f"is rounded off within {rise:.0f} mm" if last - first > 1 and not _DOME[0] <= rise <= _DOME[1] else ""


def _share_across(profile: _Profile, radius: float) -> float:
    """From the end that is more nearly the head's own."""
    if profile.is_whole:
        return 1.0
    areas = profile.areas if profile.areas[0] <= profile.areas[-1] else profile.areas[::-1]
    centred = _Profile(np.array([max(0, 1 - (profile.size / 2 / (radius + _SKULL_MM)) ** 2)]), profile.size)
    return (centred if areas[0] >= _CLOSED else _Profile(areas, profile.step)).share_of_brain(radius)
