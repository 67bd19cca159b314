"""Augmentations that change what a slice shows, so that the look of its source says nothing about its class."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from calfuse.transforms.augment import Batch, blur, brain_level, chance, pixel_places, smooth_noise, uniform


@dataclass(frozen=True)
class HealthyHalf:
    """Where a tumor lies well to one side, mirror the other half over it, and label the slice `absent`.

    A quarter as many slices get the tumor's half mirrored instead, or symmetry itself would mean health.
    """

    prob: float
    absent: int
    # The least gap between the tumor and the midline, as a share of the slice's side.
    gap: float = 0.04

    def on_batch(self, batch: Batch) -> Batch:
        side = batch.grey.shape[3]
        places = (torch.arange(side, device=batch.grey.device) + 0.5) / side - 0.5
        tumor = batch.mask.amax(2, keepdim=True) > 0.1
        on_left, on_right = ((tumor & (sign * places < self.gap)).any(3, keepdim=True) for sign in (1, -1))
        draw = uniform(batch.grey, 0, 1)
        healed = (on_left != on_right) & (draw < self.prob)
        doubled = (on_left != on_right) & (draw > 1 - self.prob / 4) & ~healed
        tumors_half = (places < 0) == on_left
        covered = (healed & tumors_half) | (doubled & ~tumors_half)
        grey, mask = (torch.where(covered, values.flip(3), values) for values in (batch.grey, batch.mask))
        return Batch(grey, mask, torch.where(healed.flatten(), self.absent, batch.label))


@dataclass(frozen=True)
class FadeEnhancement:
    """Dim the bright parts of a tumor of class `label` to below the brain's level, as if it took up no contrast."""

    prob: float
    label: int

    def on_batch(self, batch: Batch) -> Batch:
        grey = batch.grey
        region = (3 * blur(batch.mask, uniform(grey, 0.01, 0.02))).clamp(0, 1)
        ceiling = brain_level(grey) * uniform(grey, 0.6, 0.9)
        faded = torch.minimum(grey, ceiling + 0.1 * (grey - ceiling))
        return replace(batch, grey=torch.lerp(grey, faded, region * batch.chance(self.prob, self.label)))


@dataclass(frozen=True)
class DarkLesion:
    """Draw a dim, swollen patch with few sulci into the brain of an `absent` slice, and call it `label`.

    Public gliomas nearly all enhance. Lower-grade ones often look like this instead. For a network with `two_maps`,
    the patch is a lesion with no core.
    """

    prob: float
    absent: int
    label: int
    two_maps: bool = False

    def on_batch(self, batch: Batch) -> Batch:
        grey, level = batch.grey, brain_level(batch.grey)
        brain, grid = _brain(grey), pixel_places(grey)
        centre, room = _place_in(brain, grid)
        offset, radius = grid - centre[:, None, None], uniform(grey, 0.12, 0.36)
        apart = offset.norm(dim=3)[:, None] / radius * (0.3 * smooth_noise(grey, 7)).exp()

        swelling = uniform(grey, 0, 0.35) * (-((apart / 1.2) ** 2)).exp()
        swollen = F.grid_sample(grey, grid - offset * (swelling * brain)[:, 0, ..., None], "bicubic", "border", False)
        tissue = (4 * (blur(((swollen - level).abs() < 0.45 * level).float(), 0.02) - 0.55)).clamp(0, 1)
        region = ((1 - apart) / uniform(grey, 0.05, 0.2)).sigmoid() * tissue
        depth = (0.12 + 0.6 * uniform(grey, 0, 1) ** 2) * (1 + 0.3 * smooth_noise(grey, 16))
        around = (swollen * region).sum((2, 3), keepdim=True) / region.sum((2, 3), keepdim=True).clamp(min=1)
        lesion = torch.lerp(around, swollen, uniform(grey, 0.1, 0.8)) * (1 - depth)

        chosen = batch.chance(self.prob, self.absent) & room & (region.mean((2, 3), keepdim=True) > 0.008)
        mask = (region > 0.4) * (0.5 if self.two_maps else 1.0)
        return batch.where(chosen, torch.lerp(swollen, lesion, region).clamp(0, 1), mask, self.label)


@dataclass(frozen=True)
class PasteTumor:
    """Paste a tumor of class `label`, with the tissue around it, into the brain of an `absent` slice.

    `donors` is a `SliceDataset` with masks. The same heads are then seen with a tumor and without.
    """

    prob: float
    absent: int
    label: int
    donors: Any

    def on_batch(self, batch: Batch) -> Batch:
        rows = self.donors.outlined(self.label)
        if not rows:
            return batch
        grey, level, grid = batch.grey, brain_level(batch.grey), pixel_places(batch.grey)
        donor = _draw_donors(self.donors, rows, grey)
        middle = _centre_of(donor[:, 1], grid)
        centre, room = _place_in(_brain(grey), grid)
        source = (grid - centre[:, None, None]) * uniform(grey, 0.9, 1.3) + middle[:, None, None]
        tumor, mask = F.grid_sample(donor, source, "bicubic", align_corners=False).clamp(0, 1).split(1, 1)

        # The gain matches the tissue just outside the tumor, so that no seam shows.
        near = (2.5 * blur(mask, uniform(grey, 0.008, 0.025))).clamp(0, 1)
        rim = near * (1 - near) + 1e-9
        gain = (grey * rim).sum((2, 3), keepdim=True) / (tumor * rim).sum((2, 3), keepdim=True).clamp(min=1e-6)
        tissue = (4 * (blur(((grey - level).abs() < 0.45 * level).float(), 0.02) - 0.45)).clamp(0, 1)
        fits = (mask * tissue).sum((2, 3), keepdim=True) > 0.85 * mask.sum((2, 3), keepdim=True)
        chosen = batch.chance(self.prob, self.absent) & room & fits
        pasted = torch.lerp(grey, tumor * gain.clamp(0.7, 1.4), torch.maximum(near * tissue, mask)).clamp(0, 1)
        return batch.where(chosen, pasted, mask, self.label)


@dataclass(frozen=True)
class PasteSmallTumor:
    """Shrink an enhancing tumor, paste it into the brain of an `absent` slice, and call the slice `label`.

    `donors` is a `SliceDataset` with masks, of which the classes `donor_labels` give the tumors. `diameters` is the
    range of the core's, as shares of the slice's side.
    """

    prob: float
    absent: int
    label: int
    donors: Any
    donor_labels: Sequence[int]
    diameters: Sequence[float] = (0.03, 0.095)

    def on_batch(self, batch: Batch) -> Batch:
        rows = [row for label in self.donor_labels for row in self.donors.outlined(label)]
        if not rows:
            return batch
        grey, level, grid = batch.grey, brain_level(batch.grey), pixel_places(batch.grey)
        donor = _draw_donors(self.donors, rows, grey)
        donor_core = (donor[:, 1:] > 0.75).float()
        diameter = uniform(grey, math.log(self.diameters[0]), math.log(self.diameters[1])).exp()
        shrink = (2 * (donor_core.mean((2, 3), keepdim=True) / math.pi).sqrt() / diameter).clamp(min=1)
        relative = donor[:, :1] / brain_level(donor[:, :1]).clamp(min=0.05)
        # Without the blur, the small copy would be sharper than any scanner's.
        smoothed = blur(torch.cat([relative, donor_core], 1), shrink * uniform(grey, 0.002, 0.004))
        centre, room = _place_in(_brain(grey), grid, reach=0.8)
        source = (grid - centre[:, None, None]) * shrink + _centre_of(donor_core[:, 0], grid)[:, None, None]
        tumor, core = F.grid_sample(smoothed, source, align_corners=False).split(1, 1)

        tumor = tumor + (tumor - 1).relu() * uniform(grey, 0, 1.5)  # Small metastases often enhance strongly.
        # A thick slice holds brain as well as tumor, which lowers the contrast.
        pasted = torch.lerp(grey, tumor * level, (1.5 * core).clamp(max=1) * uniform(grey, 0.7, 1)).clamp(0, 1)
        mask = (core > 0.5).float()
        area = mask.sum((2, 3), keepdim=True)
        enhancing = (mask * (pasted > grey + 0.25 * level)).sum((2, 3), keepdim=True) > 0.4 * area
        return batch.where(batch.chance(self.prob, self.absent) & room & enhancing, pasted, mask, self.label)


@dataclass(frozen=True)
class Highlights:
    """More contrast agent, or brighter fat: what is well above the brain's level rises up to `gain` times as far.

    Most tumor-free slices have had no contrast, so without this bright vessels and sinuses would mean a tumor.
    """

    prob: float
    gain: float

    def __call__(self, grey: Tensor) -> Tensor:
        above = (grey - brain_level(grey) * uniform(grey, 1.05, 1.3)).relu()
        return (grey + above * uniform(grey, 0, self.gain - 1) * chance(grey, self.prob)).clamp(0, 1)


def _draw_donors(donors: Any, rows: Sequence[int], grey: Tensor) -> Tensor:
    """For each slice of the batch, one of these rows of a data set, as its image and its mask: (B, 2, H, W)."""
    drawn = [donors[rows[row]] for row in torch.randint(len(rows), (len(grey),)).tolist()]
    donor = torch.stack([torch.cat([one["image"], one["mask"]]) for one in drawn]).to(grey.device)
    return donor / 255 if donor.dtype == torch.uint8 else donor


def _centre_of(mask: Tensor, grid: Tensor) -> Tensor:
    return (mask[..., None] * grid).sum((1, 2)) / mask.sum((1, 2)).clamp(min=1)[:, None]


def _brain(grey: Tensor) -> Tensor:
    """Brain is smooth and near its own level. The face and the neck are not."""
    level = brain_level(grey)
    return blur(((grey - level).abs() < 0.3 * level).float(), 0.04)


def _place_in(brain: Tensor, grid: Tensor, reach: float = 0.65) -> tuple[Tensor, Tensor]:
    """A random point (B, 2) well inside each brain, and whether the slice shows enough brain to hold a tumor."""
    odds = ((brain > 0.75) & (grid.norm(dim=3)[:, None] < reach)).flatten(1).float()
    centre = grid.flatten(1, 2)[range(len(brain)), torch.multinomial(odds + 1e-12, 1)[:, 0]]
    return centre, (odds.mean(1) > 0.12).view(-1, 1, 1, 1)
