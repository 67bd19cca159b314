"""Augmentations of a whole batch of grey slices (B, 1, H, W) in 0..1, each slice with its own random draw.

One that moves pixels or changes labels has `on_batch`, which takes the masks and labels along.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from monai.transforms import Compose, LazyTrait, MapTransform
from torch import Tensor

from calfuse.errors import CalfuseError


@dataclass(frozen=True)
class Batch:
    """`mask` has `grey`'s shape, and is empty where a slice has none."""

    grey: Tensor
    mask: Tensor
    label: Tensor

    def chance(self, prob: float, label: int) -> Tensor:
        """Which slices of this class are drawn."""
        return chance(self.grey, prob) & (self.label == label).view(-1, 1, 1, 1)

    def where(self, chosen: Tensor, grey: Tensor, mask: Tensor, label: Tensor | int) -> "Batch":
        """With these in the `chosen` slices' place."""
        grey, mask = torch.where(chosen, grey, self.grey), torch.where(chosen, mask, self.mask)
        return Batch(grey, mask, torch.where(chosen.flatten(), label, self.label))


def by_slice_and_batch(augmentations: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """MONAI's dictionary transforms, which the loader runs on each slice, and the rest, which take a whole batch."""
    by_slice = [one for one in augmentations if isinstance(one, MapTransform | Compose)]
    by_batch = [one for one in augmentations if not isinstance(one, MapTransform | Compose)]
    for one in by_batch:
        if isinstance(one, LazyTrait):  # MONAI's spatial transforms would take the batch for a volume.
            name = type(one).__name__
            raise CalfuseError(f"{name} cannot augment a batch. Use its dictionary form, {name}d, with the key image.")
    return by_slice, by_batch


def augmented(batch: Batch, augmentations: Sequence[Any]) -> Batch:
    """Augmentations work in 0..1. A slice that the preprocessing left outside that is brought in, and back."""
    low = batch.grey.amin((1, 2, 3), keepdim=True).clamp(max=0)
    width = batch.grey.amax((1, 2, 3), keepdim=True).clamp(min=1) - low
    batch = replace(batch, grey=(batch.grey - low) / width)
    for augment in augmentations:
        whole = hasattr(augment, "on_batch")
        batch = augment.on_batch(batch) if whole else replace(batch, grey=augment(batch.grey))
    return replace(batch, grey=batch.grey * width + low)


def uniform(grey: Tensor, low: float, high: float) -> Tensor:
    """One value for each slice, shaped (B, 1, 1, 1)."""
    return low + (high - low) * torch.rand(len(grey), 1, 1, 1, device=grey.device)


def chance(grey: Tensor, prob: float) -> Tensor:
    return uniform(grey, 0, 1) < prob


def blur(grey: Tensor, deviation: Tensor | float) -> Tensor:
    """A Gaussian whose deviation is a share of the square slice's side."""
    weights = _gaussian_weights(grey, deviation)
    return weights @ grey @ weights.mT


def _gaussian_weights(grey: Tensor, deviation: Tensor | float) -> Tensor:
    places = torch.linspace(0, 1, grey.shape[3], device=grey.device)
    distance = 0.5 * ((places[:, None] - places) / deviation) ** 2
    return (-distance.clamp(max=30)).softmax(-1)  # Smaller weights would be denormal, which is slow on a CPU.


def brain_level(grey: Tensor) -> Tensor:
    """The median of the middle of a slice that is cropped to the head."""
    quarter = grey.shape[3] // 4
    return grey[..., quarter:-quarter:2, quarter:-quarter:2].flatten(1).median(1).values.view(-1, 1, 1, 1)


def smooth_noise(grey: Tensor, knots: int) -> Tensor:
    return F.interpolate(torch.randn(len(grey), 1, knots, knots, device=grey.device), grey.shape[2:], mode="bicubic")


def _spread(grey: Tensor, limit: float) -> Tensor:
    return uniform(grey, -1, 1) * limit


def _sometimes(prob: float, changed: Tensor, grey: Tensor) -> Tensor:
    return torch.where(chance(grey, prob), changed, grey)


class _Geometric:
    __call__: Callable[..., Tensor]

    def on_batch(self, batch: Batch) -> Batch:
        grey, mask = self(torch.cat([batch.grey, batch.mask], 1)).split(1, 1)
        return Batch(grey, mask, batch.label)


@dataclass(frozen=True)
class Mirror(_Geometric):
    prob: float

    def __call__(self, grey: Tensor) -> Tensor:
        return _sometimes(self.prob, grey.flip(3), grey)


@dataclass(frozen=True)
class Affine(_Geometric):
    """Rotation, zoom and shift in one resampling. `scale` and `shift` are fractions of the slice's size.

    A network that trains only on resampled, and so blurred, slices misreads the sharp ones that it is tested on. So
    the resampling is bicubic, and `prob` should stay under 1.
    """

    prob: float
    degrees: float
    scale: float
    shift: float

    def __call__(self, grey: Tensor) -> Tensor:
        angle, zoom = _spread(grey, math.radians(self.degrees)), 1 + _spread(grey, self.scale)
        cos, sin = angle.cos() / zoom, angle.sin() / zoom
        x, y = _spread(grey, 2 * self.shift), _spread(grey, 2 * self.shift)  # The grid spans -1..1.
        theta = torch.cat([cos, -sin, x, sin, cos, y], 1).view(-1, 2, 3)
        grid = F.affine_grid(theta, list(grey.shape), align_corners=False)
        return _sometimes(self.prob, F.grid_sample(grey, grid, "bicubic", align_corners=False).clamp(0, 1), grey)


@dataclass(frozen=True)
class Jitter:
    brightness: float
    contrast: float

    def __call__(self, grey: Tensor) -> Tensor:
        grey = (grey * (1 + _spread(grey, self.brightness))).clamp(0, 1)
        mean = grey.mean((2, 3), keepdim=True)
        return (mean + (grey - mean) * (1 + _spread(grey, self.contrast))).clamp(0, 1)


@dataclass(frozen=True)
class BiasField:
    """A coil's uneven sensitivity: a smooth gain between exp(-strength) and exp(strength)."""

    prob: float
    strength: float

    def __call__(self, grey: Tensor) -> Tensor:
        knots = (torch.rand(len(grey), 1, 3, 3, device=grey.device) * 2 - 1) * self.strength
        gain = F.interpolate(knots, grey.shape[2:], mode="bilinear", align_corners=True).exp()
        return _sometimes(self.prob, (grey * gain).clamp(0, 1), grey)


@dataclass(frozen=True)
class Gamma:
    """Another display window: a power between 1 / limit and limit."""

    prob: float
    limit: float

    def __call__(self, grey: Tensor) -> Tensor:
        return _sometimes(self.prob, grey ** (self.limit ** _spread(grey, 1)), grey)


@dataclass(frozen=True)
class IntensityCurve:
    """Another sequence's contrast: a piecewise linear curve that keeps air dark, and often inverts the tissues.

    It takes the grey levels 0 and 20 to 0 and 15, and 60, 100, 150 and 255 each to a random level from 30 to 255.
    """

    prob: float

    def __call__(self, grey: Tensor) -> Tensor:
        knots = [level / 255 for level in (0, 20, 60, 100, 150, 255)]
        levels: list[Any] = [0.0, 15 / 255, *(uniform(grey, 30 / 255, 1) for _ in knots[2:])]
        curved = torch.zeros_like(grey)
        for (start, end), (low, high) in zip(pairwise(knots), pairwise(levels), strict=True):
            curved += ((grey - start) / (end - start)).clamp(0, 1) * (high - low)
        return _sometimes(self.prob, curved, grey)


@dataclass(frozen=True)
class Blur:
    """A coarser acquisition: a Gaussian whose deviation is up to `width` of the square slice's side."""

    prob: float
    width: float

    def __call__(self, grey: Tensor) -> Tensor:
        return _sometimes(self.prob, blur(grey, _spread(grey, self.width).abs() + 1e-6).clamp(0, 1), grey)


@dataclass(frozen=True)
class AxisBlur:
    """A slice that was resampled from thick slices of another plane: `Blur` along the rows or the columns alone."""

    prob: float
    width: float

    def __call__(self, grey: Tensor) -> Tensor:
        weights = _gaussian_weights(grey, uniform(grey, 0.3, 1) * self.width)
        blurred = torch.where(chance(grey, 0.5), weights @ grey, grey @ weights.mT)
        return _sometimes(self.prob, blurred.clamp(0, 1), grey)


@dataclass(frozen=True)
class Motion:
    """A head that moved during the scan: up to `share` of the lines of k-space are shifted by up to `pixels`."""

    prob: float
    share: float
    pixels: float

    def __call__(self, grey: Tensor) -> Tensor:
        along_rows = chance(grey, 0.5)
        turned = torch.where(along_rows, grey, grey.mT)
        frequencies = torch.fft.fftfreq(grey.shape[3], device=grey.device)
        draws = torch.rand(2, len(grey), 1, 1, grey.shape[3], device=grey.device)
        # The centre of k-space stays, so that the head does too, and its mask still fits.
        moved = (draws[0] < uniform(grey, 0, self.share)) & (frequencies.abs() > 0.04)
        phase = 2 * math.pi * frequencies * moved * (2 * draws[1] - 1) * self.pixels
        ghosted = torch.fft.ifft(torch.fft.fft(turned) * torch.polar(torch.ones_like(phase), phase)).abs()
        return _sometimes(self.prob, torch.where(along_rows, ghosted, ghosted.mT).clamp(0, 1), grey)


@dataclass(frozen=True)
class RicianNoise:
    """The noise of a magnitude image, with a deviation of up to `deviation`."""

    prob: float
    deviation: float

    def __call__(self, grey: Tensor) -> Tensor:
        real, imaginary = _spread(grey, self.deviation) * torch.randn(2, *grey.shape, device=grey.device)
        return _sometimes(self.prob, torch.hypot(grey + real, imaginary).clamp(0, 1), grey)


def pixel_places(grey: Tensor) -> Tensor:
    """Each pixel's x and y from -1 to 1: (B, H, W, 2)."""
    return F.affine_grid(torch.eye(2, 3, device=grey.device).expand(len(grey), 2, 3), list(grey.shape), False)
