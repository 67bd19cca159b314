"""The rule that sorts a scan's regions into lesions and candidates. The checkpoint holds its numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
from scipy import special

from calfuse.calibration.scans import MIN_CONFIDENCE
from calfuse.errors import unknown_name_error
from calfuse.inference.description import Description
from calfuse.inference.predictor import Predictor
from calfuse.scans.grid import Grid
from calfuse.studies.measuring.atlas import Atlas
from calfuse.studies.verdicts.regions import Region

_OF_A_SLICE = {"span": 0, "level": 0.5, "weights": {"bias": 0, "peak": 1}}
FEATURES = ("bias", "peak", "other_planes", "thick", "thick_peak", "thick_size", "gland")


def features(region: Region) -> dict[str, float]:
    """What the logistic model weighs. In a thick scan, the region's size stands in for the other planes."""
    own = {"bias": 1, "peak": region.peak, "gland": region.may_be_gland}
    if region.thick:
        return own | {"thick": 1, "thick_peak": region.peak, "thick_size": np.log(region.volume_ml)}
    return own | {"other_planes": np.mean(region.other_planes or region.peak) - region.peak}


def probability(region: Region, weights: Mapping[str, float]) -> float:
    return float(special.expit(sum(weights.get(name, 0) * value for name, value in features(region).items())))


def at_best(region: Region, weights: Mapping[str, float]) -> float:
    """The probability in the view that shows the region best, wherever it lies."""
    best = replace(region, peak=max(region.views), may_be_gland=False)
    return max(probability(region, weights), probability(best, weights))


def sort_regions(regions: Sequence[Region], rule: "Rule") -> tuple[list[Region], list[Region], list[Region]]:
    """All regions with their `presence`, the likeliest first. Then the lesions among them, and the candidates."""
    weighed = [replace(one, presence=probability(one, rule.weights)) for one in regions]
    weighed.sort(key=lambda one: -one.presence)
    likely = [one for one in weighed if one.presence >= 0.5 and min(one.views) >= 0]
    # A guess may not add to another lesion's volume, nor outline what thick slices show of the normal sella.
    first = [one for one in likely[:1] if not (one.thick and one.at_sella)]
    lesions = [one for one in likely if one in first or one.presence >= MIN_CONFIDENCE]
    candidates = [one for one in weighed if one not in lesions and at_best(one, rule.weights) >= rule.possible_above]
    return weighed, lesions, candidates


@dataclass(frozen=True)
class Rule:
    """The defaults suit a network that classifies slices, and draws no map."""

    # Millimetres between the slices that are read. With 0, every slice is read as it was acquired, in one view.
    step: float = 0.0
    # Whether to remove noisy air, shoulders and shading first. An outline then follows the image's edges.
    clean: bool = False
    # Whether a scan with thin slices is also read in the other two planes, where the first shows something.
    other_planes: bool = False
    # The calibration of slices under which the rule was fitted. With None, it is the checkpoint's.
    temperature: float | None = None
    class_shifts: Sequence[float] = ()

    # Whether a region's peak is the map's. Otherwise it is the slices' answer that holds through over half of `span`
    # millimetres, and that `core_ml` of the region reaches.
    by_peak: bool = False
    span: float = 10.0
    core_ml: float = 0.0
    # By feature. `calibrate` fits those that are named here.
    weights: Mapping[str, float] = field(default_factory=lambda: {"bias": -1.0, "peak": 1.0})
    possible_above: float = 0.1

    # The share of a map's peak probability that the mask follows, and the share for the whole lesion.
    level: float = 0.2
    whole_level: float = 0.5
    # How far the types' probabilities hold at other hospitals. The share `type_doubt` is spread evenly over them.
    type_temperature: float = 1.0
    type_doubt: float = 0.0
    # With None, `defer_below` covers the type too.
    type_defer_below: float | None = None
    # With None, the slices' own threshold defers a scan, and most of its slices make it unfamiliar.
    defer_below: float | None = None
    unfamiliar_above: float | None = None
    # The share by which two volumes of an unchanged tumor may differ, if that was measured.
    change_margin: float | None = None
    # How many whole volumes the numbers were fitted on.
    fitted_on: int = 0

    @classmethod
    def of(cls, numbers: Mapping[str, Any]) -> "Rule":
        for names, known in ((numbers, cls.__dataclass_fields__), (numbers.get("weights", ()), FEATURES)):
            if unknown := [name for name in names if name not in known]:
                raise unknown_name_error("part of scan_rule", unknown[0], known)
        return cls(**numbers)

    @property
    def threshold(self) -> float:
        """The peak that has even odds, all else aside."""
        return -self.weights.get("bias", 0) / (self.weights.get("peak") or 1)


def with_own_rule(description: Description) -> Description:
    """With a rule that no later calibration of slices moves."""
    rule = Rule.of(description.rule)
    if rule.temperature is None:
        rule = replace(rule, temperature=description.temperature, class_shifts=description.class_shifts)
    return replace(description, rule=asdict(replace(rule, defer_below=rule.defer_below or description.defer_below)))


@dataclass(frozen=True)
class ScanPredictor(Predictor):
    """With no `atlas`, lesions get no place."""

    atlas: Atlas | None = Atlas()

    def rule_for(self, grid: Grid) -> Rule:
        """A lone picture's verdict is that of its one slice."""
        return Rule.of(self.description.rule if grid.depth > 1 else _OF_A_SLICE | self.description.slice_rule)
