"""The head in a scan: a small copy of it, its midline, and how much of the brain the scan covers."""

import functools
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import SimpleITK
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.optimize import minimize

from calfuse.scans.grid import PLANES, Grid
from calfuse.scans.preprocessing.head import finite, head_levels

STEP_MM = 3.0
# The brain's middle lies about this far under the top of the head, and the skull's widest part within it.
_MIDDLE_MM, _CRANIUM_MM = 72, 120

# A lesion with less than this share on either side, or with its centre this near the plane, is on the midline.
_ONE_SIDE, _NEAR_MM = 0.75, 3.0
_TURNS = np.radians([-24, -12, 0, 12, 24])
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


@dataclass(frozen=True)
class CoarseHead:
    """Values in 0..1 on axes that point right, front and up, `STEP_MM` apart from `origin`. NaN is outside the scan."""

    values: np.ndarray
    origin: np.ndarray

    @classmethod
    def of(cls, voxels: np.ndarray, grid: Grid) -> "CoarseHead":
        every = np.minimum(np.ceil(STEP_MM / 2 / grid.steps).astype(int), grid.shape)
        values, from_blocks = _block_means(finite(voxels), every), from_matvec(np.diag(1.0 * every), (every - 1) / 2)
        origin, end = grid.corners.min(0), grid.corners.max(0)
        matrix = np.linalg.inv(grid.affine @ from_blocks) @ from_matvec(STEP_MM * np.eye(3), origin)
        shape = np.ceil((end - origin) / STEP_MM).astype(int).tolist()
        background, threshold = head_levels(values)
        top = np.percentile(values[values >= threshold], 97)
        scaled = ((values - background) / max(top - background, 1e-9)).clip(0, 1)
        return cls(ndimage.affine_transform(scaled, matrix, output_shape=shape, order=1, cval=np.nan), origin)

    @cached_property
    def cranium(self) -> np.ndarray:
        """The places, in millimetres, of the tissue in the upper part of the head."""
        tissue = np.nan_to_num(self.values) > 0.2
        areas = tissue.sum((0, 1))
        top = np.flatnonzero(areas >= 0.05 * areas.max())[-1]
        index = np.argwhere(tissue)
        return self.origin + STEP_MM * index[(index[:, 2] <= top) & (index[:, 2] >= top - _CRANIUM_MM / STEP_MM)]

    @property
    def middle(self) -> np.ndarray:
        """A first guess at the middle of the brain."""
        return np.array([*self.cranium[:, :2].mean(0), self.cranium[:, 2].max() - _MIDDLE_MM])

    def at(self, places: np.ndarray) -> np.ndarray:
        return ndimage.map_coordinates(self.values, ((places - self.origin) / STEP_MM).T, order=1, cval=np.nan)

    def image(self, values: np.ndarray | None = None) -> SimpleITK.Image:
        """For SimpleITK, which is given the same axes, so that its transforms need no conversion."""
        image = SimpleITK.GetImageFromArray(np.nan_to_num(self.values if values is None else values).T)
        image.SetSpacing([STEP_MM] * 3)
        image.SetOrigin(self.origin.tolist())
        return image


def _block_means(values: np.ndarray, every: np.ndarray) -> np.ndarray:
    ends = np.array(values.shape) // every * every
    parts = (values[tuple(map(slice, first, ends, every))] for first in np.ndindex(*every))
    return functools.reduce(np.add, parts) / np.float32(every.prod())


def voxel_positions(mask: np.ndarray, grid: Grid, most: int = 5000) -> np.ndarray:
    """In millimetres, of an even sample of a mask's voxels."""
    index = np.argwhere(mask)
    return apply_affine(grid.affine, index[:: max(1, len(index) // most)])


@dataclass(frozen=True)
class Midline:
    """`normal` points to the patient's right."""

    point: np.ndarray
    normal: np.ndarray

    def distance(self, places: np.ndarray) -> np.ndarray:
        return (places - self.point) @ self.normal

    def mirrored(self, places: np.ndarray) -> np.ndarray:
        return places - 2 * self.distance(places)[:, None] * self.normal

    def side(self, places: np.ndarray) -> str:
        distances = self.distance(places)
        right = np.mean(distances > 0)
        if abs(distances.mean()) < _NEAR_MM or max(right, 1 - right) < _ONE_SIDE:
            return "midline"
        return "right" if right > 0.5 else "left"


def find_midline(head: CoarseHead) -> Midline:
    """The search starts from the scanner's own left and right, so a head may lie turned by up to about 35 degrees."""
    places = head.cranium[np.random.default_rng(0).integers(len(head.cranium), size=3000)]
    values, centre = head.at(places), head.cranium.mean(0)

    def plane(numbers: np.ndarray) -> Midline:
        normal = np.array([1, *np.tan(numbers[:2].clip(-0.7, 0.7))])
        return Midline(centre + [100 * numbers[2], 0, 0], normal / np.linalg.norm(normal))

    def asymmetry(numbers: np.ndarray) -> float:
        difference = np.abs(values - head.at(plane(numbers).mirrored(places)))
        return float(np.nan_to_num(difference, nan=0.15).mean())

    start = min((np.array([yaw, roll, 0]) for yaw in _TURNS for roll in _TURNS), key=asymmetry)
    options = {"initial_simplex": np.vstack([start, start + 0.06 * np.eye(3)]), "xatol": 2e-3, "fatol": 1e-4}
    return plane(minimize(asymmetry, start, method="Nelder-Mead", options=options).x)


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
