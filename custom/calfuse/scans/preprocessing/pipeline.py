"""The one preprocessing: a checkpoint's steps, from a slice as read to a grey square. They can be undone."""

import itertools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage

from calfuse.errors import CalfuseError
from calfuse.scans.preprocessing.head import Survey
from calfuse.scans.preprocessing.steps import CropToHead, ScaleToUnit, Slice, Stretch, Window, stored_values

_OWN = {f"calfuse.transforms.{step.__name__}d": step for step in (CropToHead, ScaleToUnit, Stretch, Window)}


def papers_steps(size: int) -> list[dict[str, Any]]:
    """As plain data."""
    return [
        {"_target_": "calfuse.transforms.ScaleToUnitd", "keys": "image"},
        {"_target_": "calfuse.transforms.Stretchd", "keys": "image", "size": size},
    ]


@dataclass(frozen=True)
class Pipeline:
    """`steps` lead from a slice as read to grey (size, size). `key` names them for a cache that outlives the run."""

    steps: Sequence[Callable[[Slice], Slice]]
    size: int
    key: str | None = None

    @classmethod
    def of_own_steps(cls, transforms: list[dict[str, Any]], size: int) -> "Pipeline | None":
        """From a checkpoint's plain data, unless one of its transforms needs MONAI."""
        if not all(step.get("_target_") in _OWN and step.get("keys", "image") == "image" for step in transforms):
            return None
        arguments = [{name: step[name] for name in step if name[0] != "_" and name != "keys"} for step in transforms]
        steps = [_OWN[step["_target_"]](**given) for step, given in zip(transforms, arguments, strict=True)]
        return cls(steps, size, json.dumps(transforms))

    @classmethod
    def stretch(cls, size: int) -> "Pipeline":
        return cls([ScaleToUnit(), Stretch(size)], size, json.dumps(papers_steps(size)))

    @property
    def eight_bit(self) -> bool:
        """Whether every result is a whole number of 255ths."""
        ours = all(type(step) in _OWN.values() for step in self.steps)
        scaled = any(isinstance(step, ScaleToUnit | Window) for step in self.steps)
        return ours and scaled and isinstance(self.steps[-1], Stretch)

    def __call__(self, values: np.ndarray, survey: Survey, spacing: tuple[float, float]) -> tuple[np.ndarray, ...]:
        """The grey square, and the affine (2, 3) from its pixels to those of `values`."""
        one = Slice(stored_values(values), survey, spacing)
        for step in self.steps:
            one = step(one)
        if one.values.shape != (self.size, self.size):
            raise CalfuseError(
                f"The preprocessing must give the shape (1, {self.size}, {self.size}), as image_size says, "
                f"and gave {(1, *one.values.shape)}."
            )
        return one.values.astype(np.float32), one.affine[:2, [0, 1, -1]]


def onto_square(values: np.ndarray, affine: np.ndarray, size: int) -> np.ndarray:
    """Bring a mask from the slice's grid to the network's, as the preprocessing brought the image."""
    return ndimage.affine_transform(values, affine, output_shape=(size, size), order=1, mode="grid-constant")


def onto_slice(cells: np.ndarray, affine: np.ndarray, size: int, shape: Sequence[int]) -> np.ndarray:
    """The reverse, for a map of any resolution over the square. What the square left out is 0."""
    to_cells = np.linalg.inv(cells_to_slice(affine, size, len(cells)))
    return ndimage.affine_transform(cells, to_cells, output_shape=shape, order=1, mode="grid-constant")


def onto_box(
    cells: np.ndarray, affines: np.ndarray, size: int, shape: Sequence[int]
) -> tuple[np.ndarray, tuple[slice, ...]]:
    """`onto_slice` for a stack of probabilities, but only in a box around those that are over 1%. And that box."""
    strong = np.argwhere(cells.max(0) >= min(0.01, cells.max()))
    ends = list(itertools.product(*zip(strong.min(0) - 2, strong.max(0) + 2, strict=True)))
    corners = np.concatenate([apply_affine(cells_to_slice(one, size, cells.shape[1]), ends) for one in affines])
    first = np.clip(corners.min(0), 0, np.subtract(shape, 1)).astype(int)
    end = np.clip(corners.max(0) + 2, first + 1, shape).astype(int)
    moved = affines - np.column_stack([np.zeros((2, 2)), first])
    values = [onto_slice(one, affine, size, tuple(end - first)) for one, affine in zip(cells, moved, strict=True)]
    return np.stack(values), tuple(map(slice, first, end))


def cells_to_slice(affine: np.ndarray, size: int, side: int) -> np.ndarray:
    """The affine (3, 3) from the cells of a map with this side to the slice's pixels."""
    zoom = size / side
    return np.vstack([affine, [0, 0, 1]]) @ [[zoom, 0, (zoom - 1) / 2], [0, zoom, (zoom - 1) / 2], [0, 0, 1]]
