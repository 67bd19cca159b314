"""Where the head lies in a slice or a volume, and how bright it is."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

# Top, left, bottom and right, in pixels.
Box = tuple[float, float, float, float]

_WORKING_SIZE = 256
_MAX_SLICES = 16
_MIN_HEAD = 0.05


@dataclass(frozen=True)
class Survey:
    """Measured once for a whole volume, so that all its slices share one crop and one window."""

    slices: list[np.ndarray] = field(repr=False)
    every_pixel: bool = False
    _windows: dict[float, tuple[float, float]] = field(default_factory=dict, init=False)

    def __deepcopy__(self, memo: object) -> "Survey":
        """Servers copy each request, and this never changes."""
        return self

    @cached_property
    def _step(self) -> int:
        return 1 if self.every_pixel else max(1, min(self.slices[0].shape) // _WORKING_SIZE)

    @cached_property
    def sample(self) -> np.ndarray:
        every = -(-len(self.slices) // _MAX_SLICES)
        chosen = [values[:: self._step, :: self._step] for values in self.slices[every // 2 :: every]]
        return finite(np.stack(chosen))

    @cached_property
    def frame(self) -> tuple[int, int, int, int]:
        """The picture inside any plain margins, black, grey or white."""
        sample, (height, width) = self.sample, self.slices[0].shape
        for _ in range(2):  # White margins widen the range, which the second pass no longer sees.
            plain = 0.02 * float(np.ptp(sample))
            rows, columns = (np.flatnonzero(self.sample.std(axes) > plain) for axes in ((0, 2), (0, 1)))
            if min(len(rows), len(columns)) < 8:
                return 0, 0, height, width
            top, bottom, left, right = rows[0], rows[-1] + 1, columns[0], columns[-1] + 1
            sample = self.sample[:, top:bottom, left:right]
        # Resampling and compression smear a bright margin's edge inwards.
        if self.sample[:, 0, 0].mean() > np.percentile(sample, 10) + 5 * plain and min(sample.shape[1:]) > 32:
            top, bottom, left, right = top + 2, bottom - 2, left + 2, right - 2
        step = self._step
        return int(top * step), int(left * step), int(min(bottom * step, height)), int(min(right * step, width))

    @cached_property
    def _inside(self) -> np.ndarray:
        top, left, bottom, right = (edge // self._step for edge in self.frame)
        return self.sample[:, top:bottom, left:right]

    @cached_property
    def _threshold(self) -> tuple[float, float]:
        return head_levels(self._inside)

    @cached_property
    def box(self) -> Box:
        head = (self._inside > self._threshold[1]).mean(0)
        if not head.any():
            return self.frame
        (top, bottom), (left, right) = extent(head.sum(1)), extent(head.sum(0))
        y, x, step = *self.frame[:2], self._step
        return y + top * step, x + left * step, y + bottom * step, x + right * step

    def window(self, percentile: float) -> tuple[float, float]:
        """From the background to a percentile of the head's pixels."""
        if percentile not in self._windows:
            background, threshold = self._threshold
            head = self._inside[self._inside > threshold]
            top = float(np.percentile(head, percentile)) if len(head) else background + 1
            self._windows[percentile] = background, top
        return self._windows[percentile]

    def shows_head(self, values: np.ndarray) -> bool:
        """A slice of a volume that fills little of the head's box shows air, or a cap of scalp."""
        if len(self.slices) == 1:
            return True
        top, left, bottom, right = map(round, self.box)
        inside = values[top : bottom + 1 : self._step, left : right + 1 : self._step]
        return bool((inside > self._threshold[1]).mean() >= _MIN_HEAD)


def head_levels(values: np.ndarray) -> tuple[float, float]:
    """The background's level, and the level above which a pixel is head. The amount of air moves neither."""
    background = float(np.percentile(values, 2))
    height, threshold = values - background, 0.0
    for _ in range(4):
        threshold = 0.4 * float(height[height > threshold].mean()) if height.max() > 0 else 0.0
    return background, background + threshold


def sharpness(voxels: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Along each axis, the mean curvature over about 2 mm, as a share of that over 6 mm. Blur lowers it."""
    middle = finite(voxels[tuple(slice(side // 4, -(side // 4)) for side in voxels.shape)])
    shares = []
    for axis, step in enumerate(steps):
        lags = max(1, round(1 / step)) * np.array([1, 3])
        fine, coarse = (np.abs(np.diff(np.moveaxis(middle, axis, 0)[::lag], 2, 0)).mean() for lag in lags)
        shares.append(fine / max(coarse, 1e-9))
    return np.array(shares)


def finite(values: np.ndarray) -> np.ndarray:
    """As float32, with NaN and infinity at the lowest other value."""
    values = values.astype(np.float32)
    if (sound := np.isfinite(values)).all():
        return values
    return np.where(sound, values, values[sound].min() if sound.any() else 0)


def extent(profile: np.ndarray, tail: float = 0.004) -> tuple[float, float]:
    """Quantiles of the mass give sub-pixel edges, and ignore specks and lettering."""
    mass = np.concatenate([[0], np.cumsum(profile)]) / profile.sum()
    low, high = np.interp([tail, 1 - tail], mass, np.arange(len(mass)))
    return float(low), float(high)
