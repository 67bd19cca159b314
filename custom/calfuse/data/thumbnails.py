"""A 64 x 64 picture of the head alone, which padding, scale and contrast barely change."""

import numpy as np
from PIL import Image

THUMBNAIL_SIZE = 64
_WORKING_SIZE = 256


def thumbnail(grey: np.ndarray) -> np.ndarray:
    """Crop an 8-bit slice to the head and resize it."""
    picture = Image.fromarray(_without_bright_frame(grey))
    small = np.asarray(picture.resize((_WORKING_SIZE, _WORKING_SIZE), Image.Resampling.BILINEAR), dtype=np.float32)
    height = small - np.percentile(small[::4, ::4], 5)
    if height.max() < 1:
        return np.zeros((THUMBNAIL_SIZE, THUMBNAIL_SIZE), np.uint8)
    # The head's own mean sets the threshold, so the amount of background does not.
    threshold = 0.0
    for _ in range(4):
        threshold = 0.4 * height[height > threshold].mean()
    inside = np.clip(2 * height / threshold - 1.5, 0, 1)
    (left, right), (top, bottom) = _extent(inside.sum(0)), _extent(inside.sum(1))
    box = (left * picture.width, top * picture.height, right * picture.width, bottom * picture.height)
    return np.asarray(picture.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BILINEAR, box=box))


def _extent(profile: np.ndarray) -> tuple[float, float]:
    """Where a profile's mass lies, as fractions of its length. Quantiles give sub-pixel edges and ignore specks."""
    mass = np.concatenate([[0], np.cumsum(profile)]) / profile.sum()
    low, high = np.interp([0.001, 0.999], mass, np.linspace(0, 1, len(mass)))
    return float(low), float(high)


def _without_bright_frame(grey: np.ndarray) -> np.ndarray:
    """Drop white or grey padding, which would pass for part of the head."""
    for _ in range(2):
        sample = grey[:, :: max(1, grey.shape[1] // 64)].astype(np.float32)
        frame = (sample.std(1) < 8) & (sample.mean(1) > np.percentile(sample, 2) + 30)
        kept = np.flatnonzero(~frame)
        if len(kept) > 16 and (frame[0] or frame[-1]):
            # Resampling and compression smear the frame's edge inwards.
            grey = grey[kept[0] + 2 * frame[0] : kept[-1] + 1 - 2 * frame[-1]]
        grey = grey.T
    return np.ascontiguousarray(grey)
