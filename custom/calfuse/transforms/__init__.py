"""Preprocessing, augmentation and simulated shift."""

from calfuse.transforms.pipeline import CropToHeadd, LoadSliced, Normalised, ReadSliced, ScaleToUnitd, Stretchd, Windowd
