"""What every file reader returns, and the limits that they all keep."""

from dataclasses import dataclass

import numpy as np

from calfuse.errors import CalfuseError

MAX_PIXELS = 100_000_000
MAX_VOXELS = 2_000_000_000
MAX_SLICES = 10_000


@dataclass(frozen=True)
class Scan:
    """One file's slices by number. Each is upright and two-dimensional, and higher values are brighter.

    `spacing` is the distance between a slice's rows and between its columns, in millimetres.
    """

    slices: dict[int, np.ndarray]
    patient: str = ""
    spacing: tuple[float, float] = (1.0, 1.0)


def check_size(height: int, width: int, slices: int = 1) -> None:
    """Refuse an oversized file from its header alone."""
    if height * width > MAX_PIXELS:
        raise CalfuseError(f"{width} x {height} pixels is past the limit of {MAX_PIXELS // 10**6} megapixels a slice")
    if height * width * slices > MAX_VOXELS:
        raise CalfuseError(f"{width} x {height} x {slices} is past the limit of {MAX_VOXELS // 10**9} billion voxels")
    if slices > MAX_SLICES:
        raise CalfuseError(f"{slices} slices is past the limit of {MAX_SLICES:,} slices a volume")


def luma(colour: np.ndarray) -> np.ndarray:
    """Grey from (..., 3) RGB with Pillow's weights. 8-bit data stays 8-bit."""
    grey = colour[..., :3] @ np.array([0.299, 0.587, 0.114])
    return grey.round().astype(np.uint8) if colour.dtype == np.uint8 else grey


def to_8_bit(values: np.ndarray) -> np.ndarray:
    """8-bit data as it is; deeper data from its minimum to its maximum, with NaN and infinity as background."""
    if values.dtype == np.uint8:
        return values
    finite = np.isfinite(values)
    if not finite.any():
        return np.zeros(values.shape, np.uint8)
    low, high = float(values[finite].min()), float(values[finite].max())
    above = np.where(finite, values.astype(np.float64) - low, 0)
    return (above * (255 / ((high - low) or 1))).round().astype(np.uint8)
