"""What every file reader returns, and the limits that they all keep."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from calfuse.errors import CalfuseError
from calfuse.reading.grid import Grid

# Together these keep a reader within 4 GB.
MAX_PIXELS = 25_000_000
MAX_VOXELS = 400_000_000
MAX_BYTES = 1_600_000_000
MAX_SLICES = 10_000


@dataclass(frozen=True)
class About:
    """`series` is a description for people. `kind` is one of `reading.kinds`. `warning` follows the file's name."""

    study: str = ""
    series: str = ""
    kind: str = ""
    warning: str = ""
    plane: str = ""


@dataclass(frozen=True)
class Scan:
    """One file's slices by number. Each is upright and two-dimensional, and higher values are brighter.

    `spacing` is the distance between a slice's rows and between its columns, and `heights` are the slices' positions
    where the file gives them, all in millimetres. A volume in any format but DICOM has its `grid`.
    """

    slices: dict[int, np.ndarray]
    patient: str = ""
    spacing: tuple[float, float] = (1.0, 1.0)
    heights: Sequence[float] = ()
    about: About = About()
    grid: Grid | None = None


def check_size(height: int, width: int, slices: int = 1, voxel_bytes: float = 1) -> None:
    """Refuse an oversized file from its header alone."""
    voxels, size = height * width * slices, f"{width} x {height} x {slices}"
    if height * width > MAX_PIXELS:
        raise CalfuseError(f"{width} x {height} pixels is past the limit of {MAX_PIXELS // 10**6} megapixels a slice")
    if voxels > MAX_VOXELS:
        raise CalfuseError(f"{size} is past the limit of {MAX_VOXELS // 10**6} million voxels")
    if voxels * voxel_bytes > MAX_BYTES:
        raise CalfuseError(
            f"{size} is past the limit of {MAX_BYTES / 10**9} GB in memory; save it with 16 bits a voxel"
        )
    if slices > MAX_SLICES:
        raise CalfuseError(f"{slices} slices is past the limit of {MAX_SLICES:,} slices a volume")


def chosen_frame(frame: int | None, volumes: int) -> int:
    """Which of a file's volumes to read. A 3D file has only one to give."""
    if volumes == 1:
        return 0
    if frame is None or frame >= volumes:
        raise CalfuseError(
            f"is 4D, with {volumes} volumes; name one from 0 to {volumes - 1} with --frame or a frame column"
        )
    return frame


def luma(colour: np.ndarray) -> np.ndarray:
    """Grey from (..., 3) RGB with Pillow's weights. 8-bit data stays 8-bit."""
    grey: Any = sum(colour[..., k] * weight for k, weight in enumerate(np.array([0.299, 0.587, 0.114])))
    return grey.round().astype(np.uint8) if colour.dtype == np.uint8 else grey


def to_8_bit(values: np.ndarray) -> np.ndarray:
    """8-bit data as it is; deeper data from its minimum to its maximum, with NaN and infinity as background."""
    if values.dtype == np.uint8:
        return values
    finite = np.isfinite(values)
    if not finite.any():
        return np.zeros(values.shape, np.uint8)
    low, high = float(values[finite].min()), float(values[finite].max())
    above = np.subtract(values, low, out=np.zeros(values.shape), where=finite, dtype=np.float64)
    above *= 255 / ((high - low) or 1)
    return above.round(out=above).astype(np.uint8)
