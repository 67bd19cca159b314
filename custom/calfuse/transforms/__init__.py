"""Preprocessing, augmentation and simulated shift."""

from calfuse.transforms.pipeline import LoadSliced
from calfuse.transforms.steps import CropToHeadd, Normalised, ReadSliced, ScaleToUnitd, Stretchd, Windowd

__all__ = ["CropToHeadd", "LoadSliced", "Normalised", "ReadSliced", "ScaleToUnitd", "Stretchd", "Windowd"]
