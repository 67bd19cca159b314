"""The one preprocessing, from a slice as read to a grey square, and back. `calfuse.transforms` wraps its steps."""

import itertools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from nibabel.affines import apply_affine
from PIL import Image
from scipy import ndimage

from calfuse.errors import CalfuseError
from calfuse.scans.preprocessing.head import Survey, finite
from calfuse.scans.scan import MAX_PIXELS, to_8_bit

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True, eq=False)
class Slice:
    """`survey` and `spacing` describe its scan. `affine` (4, 4) leads from `values` to the slice as it was read."""

    values: np.ndarray
    survey: Survey
    spacing: tuple[float, float]
    affine: np.ndarray = field(default_factory=lambda: np.eye(4))

    def moved(self, values: np.ndarray, zoom: np.ndarray, shift: np.ndarray) -> "Slice":
        """With new values, whose pixel i lies at zoom * i + shift in the present ones."""
        step = np.diag([*zoom, 1.0, 1.0])
        step[:2, 3] = shift
        return replace(self, values=values, affine=self.affine @ step)


def stored_values(values: np.ndarray) -> np.ndarray:
    """A copy, in 8 bits or else as finite float32."""
    return values.copy() if values.dtype == np.uint8 else finite(values)


@dataclass(frozen=True)
class ScaleToUnit:
    """To 0..1: 8-bit data by its full range, and deeper data from the slice's minimum to its maximum."""

    def __call__(self, one: Slice) -> Slice:
        return replace(one, values=to_8_bit(one.values) / np.float32(255))


@dataclass(frozen=True)
class Window:
    """Stored values to 0..1, with the background at 0 and a percentile of the head at `level`.

    A volume has one window throughout. A high percentile moves when the skull is stripped; the median hardly does.
    """

    percentile: float = 99
    level: float = 1

    def __call__(self, one: Slice) -> Slice:
        low, high = one.survey.window(self.percentile)
        scaled = (one.values.astype(np.float32) - np.float32(low)) / np.float32((high - low) / self.level)
        return replace(one, values=scaled.clip(0, 1))


@dataclass(frozen=True)
class CropToHead:
    """Crop or pad to a square, in millimetres, around the head. A volume has one square throughout."""

    margin: float = 0.04

    def __call__(self, one: Slice) -> Slice:
        if not np.array_equal(one.affine, np.eye(4)):
            raise CalfuseError("CropToHeadd must come before any other transform that moves pixels.")
        box, frame, spacing = np.reshape(one.survey.box, (2, 2)), one.survey.frame, np.array(one.spacing)
        sides = (1 + 2 * self.margin) * ((box[1] - box[0]) * spacing).max() / spacing
        if sides.prod() > 2 * MAX_PIXELS:  # A strip, which no head is.
            return one
        start = (box.mean(0) - sides / 2).round().astype(int)
        end = start + np.ceil(sides).astype(int)
        first, last = np.maximum(start, frame[:2]), np.minimum(end, frame[2:])
        inside = one.values[first[0] : last[0], first[1] : last[1]]
        padded = np.pad(inside, np.column_stack([first - start, end - last]), constant_values=inside.min())
        return one.moved(padded, np.ones(2), start)


@dataclass(frozen=True)
class Stretch:
    """Resize to a square, bilinearly. Values in 0..1 are rounded to 8 bits, so that the cache holds them exactly."""

    size: int

    def __call__(self, one: Slice) -> Slice:
        values = one.values.astype(np.float32)
        in_unit = values.min() >= 0 and values.max() <= 1
        picture = Image.fromarray(np.rint(values * 255).astype(np.uint8) if in_unit else values)
        resized = np.array(picture.resize((self.size, self.size), Image.Resampling.BILINEAR))
        zoom = np.array(values.shape) / self.size
        return one.moved(resized / np.float32(255) if in_unit else resized, zoom, (zoom - 1) / 2)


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
