"""A network that judges whole scans."""

from dataclasses import dataclass
from functools import cached_property

from calfuse.inference.predictor import Predictor
from calfuse.scans.grid import Grid
from calfuse.studies.measuring.atlas import Atlas
from calfuse.studies.verdicts.rule import Rule, scan_rule, slice_rule


@dataclass(frozen=True)
class ScanPredictor(Predictor):
    """With no `atlas`, lesions get no place."""

    atlas: Atlas | None = Atlas()

    @cached_property
    def rule(self) -> Rule:
        return scan_rule(self.description)

    @cached_property
    def slice_rule(self) -> Rule:
        return slice_rule(self.description)

    def rule_for(self, grid: Grid) -> Rule:
        return self.rule if grid.depth > 1 else self.slice_rule
