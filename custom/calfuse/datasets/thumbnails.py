"""Two 64 x 64 views of a slice, from which the audit recognises its copies."""

import numpy as np
from PIL import Image

THUMBNAIL_SHAPE = (2, 64, 64)
_WORKING_SIZE = 256
# A head that fills less of the frame is too small in the second view to tell from another.
_LEAST_AREA = 0.3


def thumbnail(grey: np.ndarray) -> np.ndarray:
    """The head alone, which padding does not move; and the whole frame, which a change of contrast does not."""
    views = np.zeros(THUMBNAIL_SHAPE, np.uint8)
    picture = Image.fromarray(_without_bright_frame(grey))
    small = np.asarray(picture.resize((_WORKING_SIZE, _WORKING_SIZE), Image.Resampling.BILINEAR), dtype=np.float32)
    height = small - np.percentile(small[::4, ::4], 5)
    if height.max() < 1:
        return views
    # The head's own mean sets the threshold, so the amount of background does not.
    threshold = 0.0
    for _ in range(4):
        threshold = 0.4 * height[height > threshold].mean()
    inside = np.clip(2 * height / threshold - 1.5, 0, 1)
    (left, right), (top, bottom) = _extent(inside.sum(0)), _extent(inside.sum(1))
    box = (left * picture.width, top * picture.height, right * picture.width, bottom * picture.height)
    views[0] = np.asarray(picture.resize(THUMBNAIL_SHAPE[1:], Image.Resampling.BILINEAR, box=box))
    if (right - left) * (bottom - top) >= _LEAST_AREA:
        views[1] = np.asarray(picture.resize(THUMBNAIL_SHAPE[1:], Image.Resampling.BILINEAR))
    return views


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
