"""How a model's answers for slices become an answer for their scan. The checkpoint holds it."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import special

from calfuse.calibration.types import soften


@dataclass(frozen=True)
class Rule:
    """The defaults are the rule of checkpoint formats 1 and 2. docs/serving.md has each number in plain words."""

    # Looking. Millimetres between the slices that are read first; 0 reads every slice, as it was acquired.
    step: float = 0.0
    # Whether to remove noise for air, shoulders and shading first.
    clean: bool = False
    # Whether a scan with thin slices is also read in the other two planes, where there is something to see.
    other_planes: bool = False
    # The slices' calibration under which this rule holds. None: that of the checkpoint.
    temperature: float | None = None
    class_shifts: tuple[float, ...] = ()

    # Scoring. By the peak of the network's map, plus this many times its log millilitres if there was no vote.
    by_peak: bool = False
    size_weight: float = 0.0
    # Or else by the slices' answers, which must hold through over half of this many millimetres, and two slices.
    span: float = 10.0
    # Such a region's score is the logit that this much of it reaches; with 0, its peak.
    core_ml: float = 0.0

    # Deciding. A region is a tumor with the probability sigmoid((score - even_at) / spread).
    even_at: float = 1.0
    spread: float = 1.0
    # The same where the planes could not vote. None: the two above.
    thick_even_at: float | None = None
    thick_spread: float | None = None
    # Under even odds, a region is `possible` from this probability on.
    possible_above: float = 0.1

    # Outlining. The mask follows this share of its map's peak probability, and the whole lesion the second.
    level: float = 0.2
    whole_level: float = 0.5

    # Typing. The types' logits are divided by this, and then the second share is spread evenly over them.
    type_temperature: float = 1.0
    type_doubt: float = 0.0
    # With None, `defer_below` covers the type too.
    type_defer_below: float | None = None

    # Flagging. None: the slices' own threshold, and a vote among the slices.
    defer_below: float | None = None
    unfamiliar_above: float | None = None
    # By what share two volumes of an unchanged tumor may differ. None: never measured.
    change_margin: float | None = None
    # How many whole volumes these numbers were fitted on.
    fitted_on: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "class_shifts", tuple(self.class_shifts))

    def probability(self, score: float, voted: bool) -> float:
        even_at, spread = self.odds(voted)
        return float(special.expit((score - even_at) / spread))

    def odds(self, voted: bool) -> tuple[float, float]:
        if voted or self.thick_even_at is None:
            return self.even_at, self.spread
        return self.thick_even_at, self.thick_spread or self.spread

    def trusted(self, shares: np.ndarray) -> np.ndarray:
        """The network's shares of the types, as far as they hold on lesions from elsewhere."""
        return soften(shares, self.type_temperature, self.type_doubt)

    def doubts_type(self, shares: np.ndarray) -> np.ndarray:
        return self.trusted(shares).max(-1) < (self.type_defer_below or 0) - 1e-6

    def without_types(self) -> Self:
        return replace(self, type_temperature=1.0, type_doubt=0.0, type_defer_below=None)

    def for_new_weights(self) -> Self:
        """Without what was measured of one network and says nothing of another."""
        return replace(self.without_types(), temperature=None, class_shifts=(), change_margin=None, fitted_on=0)


# For a lone picture, whose answer is that of its one slice.
ONE_SLICE = Rule(span=0, even_at=0, level=0.5)
