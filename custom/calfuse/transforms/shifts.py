"""Simulated changes of acquisition, each at three rising strengths."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from monai import transforms as monai
from nibabel.affines import from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation
from torch import Tensor

from calfuse.scans.preprocessing.head import finite
from calfuse.scans.scan import Scan

_CHANGES: dict[str, tuple[Callable[[float], Any], tuple[float, ...]]] = {
    "bias field": (lambda limit: monai.RandBiasField(degree=3, coeff_range=(-limit, limit), prob=1), (0.1, 0.3, 0.5)),
    "Rician noise": (lambda std: monai.RandRicianNoise(prob=1, std=std, sample_std=False), (0.02, 0.05, 0.1)),
    "Gibbs ringing": (monai.GibbsNoise, (0.5, 0.7, 0.8)),
    "low resolution": (lambda to: monai.RandSimulateLowResolution(1, "area", "bilinear", (to, to)), (0.75, 0.5, 0.3)),
    "contrast": (monai.AdjustContrast, (1.25, 1.6, 2.0)),
}


def simulated_changes() -> Iterator[tuple[str, int, Callable[[np.ndarray], np.ndarray]]]:
    """Each change's name, its strength from 1 to 3, and a seeded function of one grey slice (H, W) in 0..1."""
    for name, (make, levels) in _CHANGES.items():
        for strength, level in enumerate(levels, 1):
            transform = make(level)
            if isinstance(transform, monai.Randomizable):
                transform.set_random_state(0)
            yield name, strength, partial(_apply, transform)


def _apply(transform: Callable[[Tensor], Tensor], grey: np.ndarray) -> np.ndarray:
    return np.asarray(transform(torch.tensor(grey)[None])[0], np.float32).clip(0, 1)


def moved(scan: Scan, seed: int, degrees: float = 7, millimetres: float = 3) -> Scan:
    """The same head, as if it had lain turned and shifted by up to so much in the same field of view."""
    random, grid = np.random.default_rng(seed), scan.grid
    axis, direction = (vector / np.linalg.norm(vector) for vector in random.normal(size=(2, 3)))
    turn = Rotation.from_rotvec(axis * random.uniform(0, degrees), degrees=True).as_matrix()
    centre = grid.corners.mean(0)
    motion = from_matvec(turn, centre - turn @ centre + direction * random.uniform(0, millimetres))
    values, matrix = finite(scan.voxels), np.linalg.inv(grid.affine) @ motion @ grid.affine
    return replace(scan, voxels=ndimage.affine_transform(values, matrix, order=1, mode="nearest"))
