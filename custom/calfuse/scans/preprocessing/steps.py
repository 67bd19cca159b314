"""calfuse's own preprocessing steps. `calfuse.transforms` has each as a MONAI transform, with a `d` after its name."""

from dataclasses import dataclass, field, replace

import numpy as np
from PIL import Image

from calfuse.errors import CalfuseError
from calfuse.scans.formats.reader import resize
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
        if values.min() >= 0 and values.max() <= 1:
            resized = resize(np.rint(values * 255).astype(np.uint8), self.size) / np.float32(255)
        else:
            resized = np.array(Image.fromarray(values).resize((self.size,) * 2, Image.Resampling.BILINEAR))
        zoom = np.array(values.shape) / self.size
        return one.moved(resized, zoom, (zoom - 1) / 2)
