"""What `judge` says of a scan, as records and in words."""

from dataclasses import dataclass, field, fields, replace
from typing import Self

import nibabel
import numpy as np
import pandas as pd

from calfuse.scans.grid import Grid
from calfuse.scans.masks.mask import MaskLabel
from calfuse.scans.masks.pairing import UNTYPED_TUMOR
from calfuse.studies.measuring.lesions import Lesion
from calfuse.studies.verdicts.infer import Inference

# The values of `presence`. Only the last can be a negative result.
TUMOR_SEEN, POSSIBLE, NONE_SEEN = "tumor", "possible", "none_seen"
# The `presence` from a model that has no class for nothing found. It gives only its classes.
UNSTATED = ""
# The `prediction` of a scan with a possible tumor.
INDETERMINATE = "indeterminate"


@dataclass(frozen=True)
class Candidate:
    """A place that is too weak to outline and too strong to ignore. Its `number` follows those of the lesions.

    `voxel` is its strongest point's index on the scan's grid. A model that draws no map gives the slice alone.
    `probably` is the suggested type, or the normal structure that it may be.
    """

    number: int
    presence: float
    key_slice: int
    voxel: tuple[int, ...] = ()
    side: str = ""
    region: str = ""
    mni: tuple[float, ...] = ()
    probably: str = ""


@dataclass(frozen=True, eq=False)
class SecondOpinion:
    """The model's view of an external mask. `agreement` is its Dice with the model's outline, which is `own`.

    The mask is `disputed` if the model has evidence against it, and `confirmed` if the model sees each of its lesions.
    """

    outlined_by: str
    agreement: float
    disputed: bool
    parts: list[MaskLabel]
    own: np.ndarray | None = field(default=None, repr=False)
    confirmed: bool | None = None


@dataclass(frozen=True)
class Doubt:
    """A reason to review a scan. One that `affects_size` also makes a change in volume uncertain."""

    text: str
    affects_size: bool = True

    def __post_init__(self) -> None:
        assert self.text, "A flag needs its reason."


@dataclass(frozen=True, eq=False, kw_only=True)
class Verdict:
    """What calfuse says of a scan, without its arrays.

    `presence` is tumor, possible or none_seen, and `tumor_probability` is that of a tumor of any type. `lesions` are
    largest first, and the one at `leading` gives the scan its type. `candidates` are likeliest first.
    """

    presence: str
    tumor_probability: float
    prediction: str
    probabilities: dict[str, float]
    # The probability that the type is right, if there is a tumor.
    type_confidence: float | None
    key_slice: int
    lesions: list[Lesion]
    leading: int
    candidates: list[Candidate]
    # The two flags follow from these. `notes` raise no flag.
    doubts: tuple[Doubt, ...] = ()
    unfamiliar_reason: str = ""
    notes: tuple[str, ...] = ()
    # False for a model that draws no map.
    outlined: bool = False
    volume_ml: float | None = None
    whole_ml: float | None = None
    # The share of the brain that the scan shows.
    coverage: float | None = None
    # Set if the outline is an external mask.
    opinion: SecondOpinion | None = None

    def __post_init__(self) -> None:
        if self.presence == POSSIBLE:
            object.__setattr__(self, "prediction", INDETERMINATE)

    @property
    def all_doubts(self) -> tuple[Doubt, ...]:
        """A possible tumor is a doubt in itself."""
        if self.presence != POSSIBLE:
            return self.doubts
        text = f"it may show a tumor, with a probability of {self.tumor_probability:.1%}"
        for first in self.candidates[:1]:
            is_picture = self.coverage is None and not first.key_slice
            place = ["" if is_picture else f"slice {first.key_slice}", describe_place(first)]
            text += f" ({', '.join(filter(None, place))})" if any(place) else ""
        return Doubt(text, affects_size=not self.opinion), *self.doubts

    @property
    def defer(self) -> bool:
        return bool(self.all_doubts)

    @property
    def unfamiliar(self) -> bool:
        return bool(self.unfamiliar_reason)

    @property
    def flags(self) -> list[str]:
        """Those that are raised, in words."""
        raised = {
            "disputed": self.opinion and self.opinion.disputed,
            "needs review": self.defer,
            "unlike the training data": self.unfamiliar,
        }
        return [name for name, is_raised in raised.items() if is_raised]

    @property
    def reasons(self) -> tuple[str, ...]:
        texts = [self.unfamiliar_reason, *(doubt.text for doubt in self.all_doubts), *self.notes]
        return tuple(dict.fromkeys(filter(None, texts)))

    @property
    def confidence(self) -> float:
        """The probability of the `prediction`. An indeterminate scan has none, and gives NaN."""
        if self.prediction in self.probabilities:
            return self.probabilities[self.prediction]
        if self.presence == POSSIBLE:
            return np.nan
        return self.lesions[self.leading].presence if self.lesions else self.tumor_probability

    @property
    def lacks_outline(self) -> bool:
        """A possible tumor has none, and so no volume, unless a mask was given."""
        return self.presence == POSSIBLE and not self.opinion

    @property
    def measured(self) -> str:
        """What `volume_ml` and the mask are of: core, whole, or mixed where the lesions differ."""
        each = {lesion.measured for lesion in self.lesions}
        return "mixed" if len(each) > 1 else "".join(each)

    def with_doubts(self, *doubts: Doubt) -> Self:
        return replace(self, doubts=(*self.doubts, *doubts))

    def with_note(self, note: str) -> Self:
        return replace(self, notes=(*self.notes, note)) if note else self


@dataclass(frozen=True, eq=False, kw_only=True)
class Finding(Verdict):
    """A verdict with its masks, which lie on the scan's `grid`.

    `mask` holds each lesion's number. `whole` is the same with the edema, from a model with two maps. `slices` has
    the answer for each slice, as in predictions.csv, and `inference` has the network's maps.
    """

    mask: np.ndarray | None = field(repr=False)
    whole: np.ndarray | None = field(repr=False)
    grid: Grid = field(repr=False)
    slices: pd.DataFrame = field(repr=False)
    inference: Inference = field(repr=False)

    @property
    def mask_image(self) -> nibabel.Nifti1Image | None:
        """The mask with its scan's geometry, ready for `nibabel.save`."""
        return None if self.mask is None else nibabel.Nifti1Image(self.mask, self.grid.affine, dtype=self.mask.dtype)

    def with_volumes(self) -> Self:
        """With the totals that follow from its masks."""
        finding = replace(self, outlined=self.mask is not None, coverage=self.inference.extent.coverage)
        if self.mask is None or self.grid.depth == 1 or not self.grid.sized or self.lacks_outline:
            return replace(finding, volume_ml=None, whole_ml=None)
        whole_ml = None if self.whole is None else float(np.count_nonzero(self.whole) * self.grid.voxel_ml)
        return replace(finding, volume_ml=sum(lesion.volume_ml or 0 for lesion in self.lesions), whole_ml=whole_ml)

    def without_arrays(self) -> Verdict:
        verdict = Verdict(**{part.name: getattr(self, part.name) for part in fields(Verdict)})
        return replace(verdict, opinion=self.opinion and replace(self.opinion, own=None))


def describe_type(name: str, confidence: float | None = None) -> str:
    """A type is only suggested, since a lesion may be of one that the model does not know."""
    if name == UNTYPED_TUMOR:
        return "no type suggested"
    return f"suggested type: {name}" + ("" if confidence is None else f" ({confidence:.0%})")


def describe_place(spot: Lesion | Candidate) -> str:
    return f"{spot.side} {spot.region}".strip()
