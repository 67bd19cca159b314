"""The rule that turns a network's outputs on slices into a verdict on their scan. The checkpoint holds it."""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from scipy import special

from calfuse.calibration.temperature import soften_types
from calfuse.errors import unknown_name_error
from calfuse.inference.description import Description

# Checkpoints and configs list all the numbers side by side, and these two under other names.
_STORED_AS = {"threshold": "even_at", "thick_threshold": "thick_even_at"}


@dataclass(frozen=True)
class Sampling:
    """Which slices the network reads."""

    # Millimetres between the slices that are read first. With 0, every slice is read as it was acquired.
    step: float = 0.0
    # Whether to remove noisy air, shoulders and shading first.
    clean: bool = False
    # Whether a scan with thin slices is also read in the other two planes, where the first shows something.
    other_planes: bool = False
    # The calibration of slices under which the rule was fitted. With None, it is the checkpoint's.
    temperature: float | None = None
    class_shifts: tuple[float, ...] = ()


@dataclass(frozen=True)
class Scoring:
    """How a region of the map gets its score."""

    # Score by the peak of the map. In a thick scan, `size_weight` times the log of the volume in ml is added.
    by_peak: bool = False
    size_weight: float = 0.0
    # Otherwise score by the slices' answers, which must hold through over half of this many millimetres.
    span: float = 10.0
    # The score is then the logit that this much of the region reaches, or with 0 its highest.
    core_ml: float = 0.0


@dataclass(frozen=True)
class Detection:
    """A region is a tumor with the probability sigmoid((score - threshold) / spread)."""

    threshold: float = 1.0
    spread: float = 1.0
    # The same for a scan that was read in one plane. With None, the two above hold there too.
    thick_threshold: float | None = None
    thick_spread: float | None = None
    # A region between this probability and 50% is a candidate.
    possible_above: float = 0.1

    def probability(self, score: float, voted: bool) -> float:
        threshold, spread = self.sigmoid(voted)
        return float(special.expit((score - threshold) / spread))

    def sigmoid(self, voted: bool) -> tuple[float, float]:
        """The threshold and the spread, for a scan that was read in three planes or in one."""
        if voted or self.thick_threshold is None:
            return self.threshold, self.spread
        return self.thick_threshold, self.thick_spread or self.spread


@dataclass(frozen=True)
class Outlining:
    """The share of a map's peak probability that the mask follows, and the share for the whole lesion."""

    level: float = 0.2
    whole_level: float = 0.5


@dataclass(frozen=True)
class Typing:
    """How far the network's probabilities of the tumor types hold on lesions from other hospitals."""

    type_temperature: float = 1.0
    # This share of the probability is spread evenly over the types.
    type_doubt: float = 0.0
    # With None, `Flagging.defer_below` covers the type too.
    type_defer_below: float | None = None

    def calibrated(self, shares: np.ndarray) -> np.ndarray:
        return soften_types(shares, self.type_temperature, self.type_doubt)

    def is_uncertain(self, shares: np.ndarray) -> np.ndarray:
        return self.calibrated(shares).max(-1) < (self.type_defer_below or 0) - 1e-6


@dataclass(frozen=True)
class Flagging:
    """With None, the slices' own threshold defers a scan, and most of its slices make it unfamiliar."""

    defer_below: float | None = None
    unfamiliar_above: float | None = None


@dataclass(frozen=True)
class Rule:
    """The defaults suit a network that classifies slices, and draws no map."""

    sampling: Sampling = Sampling()
    scoring: Scoring = Scoring()
    detection: Detection = Detection()
    outlining: Outlining = Outlining()
    typing: Typing = Typing()
    flagging: Flagging = Flagging()
    # The share by which two volumes of an unchanged tumor may differ, if that was measured.
    change_margin: float | None = None
    # How many whole volumes the numbers were fitted on.
    fitted_on: int = 0

    @classmethod
    def of(cls, **numbers: Any) -> "Rule":
        return cls().updated(**numbers)

    def updated(self, **numbers: Any) -> "Rule":
        """With some numbers changed, each in the step that holds it."""
        names = {stored: name for name, stored in _STORED_AS.items()}
        rule = self
        for name, value in numbers.items():
            name, value = names.get(name, name), tuple(value) if isinstance(value, list) else value
            if name in ("change_margin", "fitted_on"):
                rule = replace(rule, **{name: value})  # type: ignore[arg-type]
                continue
            step = next((step for step, part in rule._steps().items() if name in vars(part)), None)
            if step is None:
                raise unknown_name_error("part of scan_rule", name, self.as_stored())
            rule = replace(rule, **{step: replace(getattr(rule, step), **{name: value})})
        return rule

    def as_stored(self) -> dict[str, Any]:
        numbers = {name: value for part in self._steps().values() for name, value in vars(part).items()}
        numbers |= {"change_margin": self.change_margin, "fitted_on": self.fitted_on}
        return {_STORED_AS.get(name, name): value for name, value in numbers.items()}

    def _steps(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)[:-2]}


# For a lone picture, whose verdict is that of its one slice.
ONE_SLICE = Rule.of(span=0, threshold=0, level=0.5)


def scan_rule(description: Description) -> Rule:
    return Rule.of(**description.rule)


def slice_rule(description: Description) -> Rule:
    return ONE_SLICE.updated(**description.slice_rule)


def with_own_rule(description: Description) -> Description:
    """With a rule that no later calibration of slices moves."""
    rule = scan_rule(description)
    if rule.sampling.temperature is None:
        rule = rule.updated(temperature=description.temperature, class_shifts=description.class_shifts)
    rule = rule.updated(defer_below=rule.flagging.defer_below or description.defer_below)
    return replace(description, rule=rule.as_stored())
