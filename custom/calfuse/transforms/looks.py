"""Augmentations that give a slice another source's look, and keep its class."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from calfuse.transforms.augment import Batch, blur, brain_level, chance, pixel_places, smooth_noise, uniform


def inside_head(grey: Tensor) -> Tensor:
    """1 where there is tissue to both sides, above and below, which takes in the dark skull and the ventricles."""
    tissue = (blur(grey, 0.005) > 0.4 * brain_level(grey)).float()
    inside = torch.ones_like(tissue)
    for axis in (2, 3):
        inside = inside * (tissue.cumsum(axis) > 0) * (tissue.flip(axis).cumsum(axis).flip(axis) > 0)
    return inside


@dataclass(frozen=True)
class StripScalp:
    """Cut the outer part of the head away, as skull stripping does, but never the tumor. Class `keep` is left alone.

    Stripping takes a pituitary tumor's surroundings with it, and the public stripped brains have no tumor.
    """

    prob: float
    keep: int | None = None

    def on_batch(self, batch: Batch) -> Batch:
        grey = batch.grey
        depth = blur(F.pad(inside_head(grey), [16] * 4), uniform(grey, 0.032, 0.048))[..., 16:-16, 16:-16]
        brain = (depth + 0.012 * smooth_noise(grey, 20) > 0.94) | (batch.mask > 0.3)
        chosen = chance(grey, self.prob) & (brain.float().mean((2, 3), keepdim=True) > 0.1)
        if self.keep is not None:
            chosen &= (batch.label != self.keep).view(-1, 1, 1, 1)
        # The crop follows the head, so a stripped brain fills as much of the square as a whole head does.
        both = torch.cat([grey * blur(brain.float(), 0.002), batch.mask], 1)
        grid = pixel_places(grey) * uniform(grey, 0.85, 1)
        zoomed, mask = F.grid_sample(both, grid, "bicubic", align_corners=False).clamp(0, 1).split(1, 1)
        return batch.where(chosen, zoomed, mask, batch.label)


@dataclass(frozen=True)
class BrightVessels:
    """Draw thin bright curves and dots into the head, mostly where it is dark, like vessels with contrast."""

    prob: float

    def on_batch(self, batch: Batch) -> Batch:
        grey, level = batch.grey, brain_level(batch.grey)
        curves = (-((smooth_noise(grey, 14) / uniform(grey, 0.03, 0.09)) ** 2).clamp(max=30)).exp()
        curves = curves * (4 * (smooth_noise(grey, 18) - 0.7)).clamp(0, 1)
        dots = (3 * (smooth_noise(grey, 40) - uniform(grey, 1.5, 2.2))).clamp(0, 1)
        dark = ((level - blur(grey, 0.006)) / (0.3 * level + 1e-6)).clamp(0.1, 1)
        drawn = blur(torch.maximum(curves, dots) * dark, 0.002) * inside_head(grey) * (1 - batch.mask)
        bright = torch.maximum(grey, level * uniform(grey, 1.5, 2.8))
        return replace(batch, grey=torch.lerp(grey, bright, drawn * chance(grey, self.prob)).clamp(0, 1))


class AsT2:
    """A T1 slice with a T2's contrast: inside the skull fluid turns bright, and white matter darker than grey."""

    def __call__(self, grey: Tensor) -> Tensor:
        level = brain_level(grey).clamp(min=0.05)
        depth = blur(F.pad(inside_head(grey), [16] * 4), uniform(grey, 0.025, 0.04))[..., 16:-16, 16:-16]
        inside, relative = blur((depth > 0.93).float(), 0.004), grey / level
        fluid = uniform(grey, 1, 2.2) * ((0.85 - relative) / 0.55).clamp(0, 1)
        tissue = (1 - uniform(grey, 0.6, 1.4) * (relative.clamp(min=0.85) - 1)).clamp(min=0.4)
        return torch.lerp(grey * uniform(grey, 0.6, 1.1), level * (tissue + fluid), inside).clamp(0, 1)
