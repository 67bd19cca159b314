"""A small copy of a scan, which is all that finding its midline or aligning it needs."""

import functools
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import SimpleITK
from nibabel.affines import apply_affine
from scipy import ndimage

from calfuse.preprocessing.head import finite, head_levels
from calfuse.reading.grid import Grid

STEP_MM = 3.0
# The brain's middle lies about this far under the top of the head, and the skull's widest part within it.
_MIDDLE_MM, _CRANIUM_MM = 72, 120


@dataclass(frozen=True)
class Coarse:
    """Values in 0..1 on axes that point right, front and up, `STEP_MM` apart from `origin`. NaN is outside the scan."""

    values: np.ndarray
    origin: np.ndarray

    @classmethod
    def of(cls, voxels: np.ndarray, grid: Grid) -> "Coarse":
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


def places_of(mask: np.ndarray, grid: Grid, most: int = 5000) -> np.ndarray:
    """In millimetres, of an even sample of a mask's voxels."""
    index = np.argwhere(mask)
    return apply_affine(grid.affine, index[:: max(1, len(index) // most)])
