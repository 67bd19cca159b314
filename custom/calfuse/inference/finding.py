"""What `judge` says of a scan."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from calfuse.inference.infer import Inference
from calfuse.measuring.extent import Extent
from calfuse.reading.grid import Grid


@dataclass(frozen=True)
class Lesion:
    """`number` is its value in the mask. `presence` is the probability that it is a tumor of any type.

    `confidence` is that of its `prediction`. `mni` is its centre in the template's millimetres. A lone picture's lesion
    has no size or place, nor has that of a scan which states no spacing.
    """

    number: int
    prediction: str
    confidence: float
    presence: float
    key_slice: int
    volume_ml: float | None = None
    longest_diameter_mm: float | None = None
    perpendicular_diameter_mm: float | None = None
    side: str = ""
    region: str = ""
    mni: tuple[float, ...] = ()


@dataclass(frozen=True, eq=False)
class Finding:
    """`lesions` are largest first, and the first gives the scan its type. `reasons` explain the flags.

    `mask` holds each lesion's number, on `grid`, which is the scan's. A model that draws no map has no mask and no
    lesions. `slices` has the answer for each slice, as in predictions.csv, and `inference` what the network saw.
    """

    prediction: str
    probabilities: dict[str, float]
    defer: bool
    unfamiliar: bool
    reasons: tuple[str, ...]
    key_slice: int
    lesions: list[Lesion]
    mask: np.ndarray | None = field(repr=False)
    grid: Grid = field(repr=False)
    slices: pd.DataFrame = field(repr=False)
    inference: Inference = field(repr=False)

    @property
    def extent(self) -> Extent:
        return self.inference.extent

    @property
    def coverage(self) -> float | None:
        """The share of the brain that the scan shows."""
        return self.extent.coverage

    @property
    def confidence(self) -> float:
        return self.probabilities[self.prediction]

    @property
    def volume_ml(self) -> float | None:
        if self.mask is None or self.grid.depth == 1 or not self.grid.sized:
            return None
        return sum(lesion.volume_ml or 0 for lesion in self.lesions)
