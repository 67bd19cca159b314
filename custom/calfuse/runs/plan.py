"""Everything that a training run settles before its first step."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from calfuse.data.slices import SliceSet
from calfuse.runs.description import Description


@dataclass(frozen=True)
class Plan:
    """`resumed` is the content of `last.pt`, if training continues from it."""

    folder: Path
    slices: SliceSet
    description: Description
    resumed: dict[str, Any] | None

    @property
    def classes(self) -> list[str]:
        return self.description.classes

    def part(self, split: str) -> SliceSet:
        return self.slices.where(self.slices.table["split"] == split)
