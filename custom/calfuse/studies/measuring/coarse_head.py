"""A small copy of a scan, and the midline of the head in it."""

import functools
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import SimpleITK
from nibabel.affines import apply_affine
from scipy import ndimage
from scipy.optimize import minimize

from calfuse.scans.grid import Grid
from calfuse.scans.preprocessing.head import finite, head_levels

STEP_MM = 3.0
# The brain's middle lies about this far under the top of the head, and the skull's widest part within it.
_MIDDLE_MM, _CRANIUM_MM = 72, 120

# A lesion with less than this share on either side, or with its centre this near the plane, is on the midline.
_ONE_SIDE, _NEAR_MM = 0.75, 3.0
_TURNS = np.radians([-24, -12, 0, 12, 24])


@dataclass(frozen=True)
class CoarseHead:
    """Values in 0..1 on axes that point right, front and up, `STEP_MM` apart from `origin`. NaN is outside the scan."""

    values: np.ndarray
    origin: np.ndarray

    @classmethod
    def of(cls, voxels: np.ndarray, grid: Grid) -> "CoarseHead":
        every = np.minimum(np.ceil(STEP_MM / 2 / grid.steps).astype(int), grid.shape)
        values, from_blocks = _block_means(finite(voxels), every), np.diag([*every, 1.0])
        from_blocks[:3, 3] = (every - 1) / 2
        origin, end = grid.corners.min(0), grid.corners.max(0)
        to_millimetres = np.diag([STEP_MM, STEP_MM, STEP_MM, 1])
        to_millimetres[:3, 3] = origin
        matrix = np.linalg.inv(grid.affine @ from_blocks) @ to_millimetres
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
        midline = plane(numbers)
        difference = np.abs(values - head.at(places - 2 * midline.distance(places)[:, None] * midline.normal))
        return float(np.nan_to_num(difference, nan=0.15).mean())

    start = min((np.array([yaw, roll, 0]) for yaw in _TURNS for roll in _TURNS), key=asymmetry)
    options = {"initial_simplex": np.vstack([start, start + 0.06 * np.eye(3)]), "xatol": 2e-3, "fatol": 1e-4}
    return plane(minimize(asymmetry, start, method="Nelder-Mead", options=options).x)
