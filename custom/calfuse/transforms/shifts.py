"""Simulated changes of acquisition, each at three rising strengths."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from monai.transforms import (
    AdjustContrast,
    GibbsNoise,
    RandBiasField,
    Randomizable,
    RandRicianNoise,
    RandSimulateLowResolution,
)
from nibabel.affines import from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation
from torch import Tensor

from calfuse.scans.preprocessing.head import finite
from calfuse.scans.scan import Scan

_CHANGES: dict[str, tuple[Callable[[float], Any], tuple[float, ...]]] = {
    "bias field": (lambda limit: RandBiasField(degree=3, coeff_range=(-limit, limit), prob=1), (0.1, 0.3, 0.5)),
    "Rician noise": (lambda std: RandRicianNoise(prob=1, std=std, sample_std=False), (0.02, 0.05, 0.1)),
    "Gibbs ringing": (GibbsNoise, (0.5, 0.7, 0.8)),
    "low resolution": (lambda zoom: RandSimulateLowResolution(1, "area", "bilinear", (zoom, zoom)), (0.75, 0.5, 0.3)),
    "contrast": (AdjustContrast, (1.25, 1.6, 2.0)),
}


def simulated_changes() -> Iterator[tuple[str, int, Callable[[Tensor], Tensor]]]:
    """Each change's name, its strength from 1 to 3, and a seeded function of one grey slice (1, H, W) in 0..1."""
    for name, (make, levels) in _CHANGES.items():
        for strength, level in enumerate(levels, 1):
            transform = make(level)
            if isinstance(transform, Randomizable):
                transform.set_random_state(0)
            yield name, strength, partial(_apply, transform)


def _apply(transform: Callable[[Tensor], Tensor], grey: Tensor) -> Tensor:
    return transform(grey.clone()).as_subclass(Tensor).float().clamp(0, 1)


def moved(scan: Scan, seed: int, degrees: float = 7, millimetres: float = 3) -> Scan:
    """The same head, as if it had lain turned and shifted by up to so much in the same field of view."""
    random, grid = np.random.default_rng(seed), scan.grid
    axis, direction = (vector / np.linalg.norm(vector) for vector in random.normal(size=(2, 3)))
    turn, centre = (
        Rotation.from_rotvec(axis * random.uniform(0, degrees), degrees=True).as_matrix(),
        grid.corners.mean(0),
    )
    motion = from_matvec(turn, centre - turn @ centre + direction * random.uniform(0, millimetres))
    values, matrix = finite(scan.voxels), np.linalg.inv(grid.affine) @ motion @ grid.affine
    return replace(scan, voxels=ndimage.affine_transform(values, matrix, order=1, mode="nearest"))
