"""Augmentations of a whole batch of grey slices (B, 1, H, W) in 0..1, each slice with its own random draw."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


def _spread(grey: Tensor, limit: float) -> Tensor:
    """One value in -limit..limit for each slice, shaped (B, 1, 1, 1)."""
    return (torch.rand(len(grey), 1, 1, 1, device=grey.device) * 2 - 1) * limit


def _sometimes(prob: float, changed: Tensor, grey: Tensor) -> Tensor:
    return torch.where(torch.rand(len(grey), 1, 1, 1, device=grey.device) < prob, changed, grey)


@dataclass(frozen=True)
class Mirror:
    prob: float

    def __call__(self, grey: Tensor) -> Tensor:
        return _sometimes(self.prob, grey.flip(3), grey)


@dataclass(frozen=True)
class Affine:
    """Rotation, zoom and shift in one resampling. `scale` and `shift` are fractions of the slice's size."""

    degrees: float
    scale: float
    shift: float

    def __call__(self, grey: Tensor) -> Tensor:
        angle, zoom = _spread(grey, math.radians(self.degrees)), 1 + _spread(grey, self.scale)
        cos, sin = angle.cos() / zoom, angle.sin() / zoom
        x, y = _spread(grey, 2 * self.shift), _spread(grey, 2 * self.shift)  # The grid spans -1..1.
        theta = torch.cat([cos, -sin, x, sin, cos, y], 1).view(-1, 2, 3)
        return F.grid_sample(grey, F.affine_grid(theta, list(grey.shape), align_corners=False), align_corners=False)


@dataclass(frozen=True)
class Jitter:
    brightness: float
    contrast: float

    def __call__(self, grey: Tensor) -> Tensor:
        grey = (grey * (1 + _spread(grey, self.brightness))).clamp(0, 1)
        mean = grey.mean((2, 3), keepdim=True)
        return (mean + (grey - mean) * (1 + _spread(grey, self.contrast))).clamp(0, 1)
