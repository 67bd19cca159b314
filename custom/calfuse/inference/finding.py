"""What `judge` says of a scan."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from calfuse.inference.infer import Inference
from calfuse.measuring.extent import Extent
from calfuse.reading.grid import Grid
from calfuse.reading.masks import Part

# The values of `presence`. Only the last clears a scan.
SEEN, POSSIBLE, NONE_SEEN = "tumor", "possible", "none_seen"


@dataclass(frozen=True)
class Lesion:
    """`number` is its value in the mask. `presence` is the probability that it is a tumor of any type.

    `confidence` is that of its `prediction`. `mni` is its centre in the template's millimetres. A lone picture's lesion
    has no size or place, nor has that of a scan which states no spacing.

    From a model with two maps, `measured` says whether the mask holds its `core` or, as it has none, the `whole` of it.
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
    whole_ml: float | None = None
    measured: str = ""

    @property
    def type_confidence(self) -> float:
        return self.confidence / self.presence


@dataclass(frozen=True)
class Candidate:
    """A place that is too weak to outline and too strong to clear. Its `number` follows those of the lesions.

    `voxel` is its strongest point's index on the scan's grid. A model that draws no map gives the slice alone.
    """

    number: int
    presence: float
    key_slice: int
    voxel: tuple[int, ...] = ()
    side: str = ""
    region: str = ""
    mni: tuple[float, ...] = ()


@dataclass(frozen=True, eq=False)
class SecondOpinion:
    """On a mask that was given. `agreement` is its Dice with the model's outline, which is `own`."""

    outlined_by: str
    agreement: float
    disputed: bool
    parts: list[Part]
    own: np.ndarray | None = field(repr=False)


@dataclass(frozen=True, eq=False)
class Finding:
    """`presence` is tumor, possible or none_seen, and `tumor_probability` the probability of a tumor of any type.

    `lesions` are largest first. The one at `leading` gives the scan its type and its confidence. `candidates` are
    likeliest first. `reasons` explain the flags. `whole` is the mask of the whole lesions, from a model with two maps.

    `mask` holds each lesion's number, on `grid`, which is the scan's. A model that draws no map has no mask and no
    lesions. `slices` has the answer for each slice, as in predictions.csv, and `inference` what the network saw.
    """

    presence: str
    tumor_probability: float
    prediction: str
    probabilities: dict[str, float]
    # The probability that the type is right, if there is a tumor.
    type_confidence: float | None
    defer: bool
    unfamiliar: bool
    reasons: tuple[str, ...]
    key_slice: int
    lesions: list[Lesion]
    leading: int
    candidates: list[Candidate]
    mask: np.ndarray | None = field(repr=False)
    whole: np.ndarray | None = field(repr=False)
    grid: Grid = field(repr=False)
    slices: pd.DataFrame = field(repr=False)
    inference: Inference = field(repr=False)
    # Where the outline is another tool's.
    opinion: SecondOpinion | None = None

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
    def measured(self) -> str:
        """What `volume_ml` and the mask are of: core, whole, or mixed where the lesions differ."""
        each = {lesion.measured for lesion in self.lesions}
        return "mixed" if len(each) > 1 else "".join(each)

    @property
    def whole_ml(self) -> float | None:
        if self.whole is None or self.volume_ml is None:
            return None
        return np.count_nonzero(self.whole) * self.grid.voxel_ml

    @property
    def volume_ml(self) -> float | None:
        if self.mask is None or self.grid.depth == 1 or not self.grid.sized:
            return None
        return sum(lesion.volume_ml or 0 for lesion in self.lesions)
