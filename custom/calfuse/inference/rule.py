"""How a model's answers for slices become an answer for their scan. The checkpoint holds it."""

from dataclasses import dataclass

from scipy import special


@dataclass(frozen=True)
class Rule:
    """The defaults are the rule of checkpoint formats 1 and 2. docs/serving.md has each number in plain words."""

    # Looking. Millimetres between the slices that are read first; 0 reads every slice, as it was acquired.
    step: float = 0.0
    # Whether to remove noise for air, shoulders and shading first.
    clean: bool = False
    # Whether a scan with thin slices is also read in the other two planes, where there is something to see.
    other_planes: bool = False
    # Deciding. Evidence must hold through over half of this many millimetres, and two slices; 0 asks for neither.
    span: float = 10.0
    # A region's score is the logit that this much of it reaches; with 0, its peak.
    core_ml: float = 0.0
    # A region is a tumor with the probability sigmoid((score - even_at) / spread).
    even_at: float = 1.0
    spread: float = 1.0
    # The outline follows this share of the region's peak probability.
    level: float = 0.2
    # Flagging. None: the slices' own threshold, and a vote among the slices.
    defer_below: float | None = None
    unfamiliar_above: float | None = None
    # By what share two volumes of an unchanged tumor may differ. None: never measured.
    change_margin: float | None = None
    # How many whole volumes these numbers were fitted on.
    fitted_on: int = 0

    @property
    def edge(self) -> float:
        """The logit at which a region ends."""
        return max(self.even_at, 0) - 1 if self.span else float(special.logit(self.level))

    def probability(self, score: float) -> float:
        return float(special.expit((score - self.even_at) / self.spread))


# For a lone picture, whose answer is that of its one slice.
ONE_SLICE = Rule(span=0, even_at=0, level=0.5)
