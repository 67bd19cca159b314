"""One patient's visits, aligned with each other."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from calfuse.catalog.sources import find_unlabelled
from calfuse.catalog.studies import Acquisition, find_studies
from calfuse.errors import CalfuseError, anonymous
from calfuse.inference.studies import read
from calfuse.measuring.change import Seen
from calfuse.measuring.registration import is_same_head, to_other_visit
from calfuse.reading.reader import read_scan
from calfuse.results.rows import Row


@dataclass(frozen=True)
class Aligned:
    """`motion` leads from the earlier visit's places to the later one's. Without one, `problem` says why."""

    motion: np.ndarray | None = None
    same_head: bool = False
    problem: str = ""


@dataclass(frozen=True, eq=False)
class Visit:
    """It has no `acquisition` if it was judged by an earlier run into the same `folder`."""

    row: Row
    acquisition: Acquisition | None
    folder: Path
    _aligned: dict["Visit", Aligned] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return self.row.get("_visit", "")

    @property
    def name(self) -> str:
        return self.row["date"] or self.label

    @property
    def is_flagged(self) -> bool:
        return bool(self.row["defer"] or self.row["unfamiliar"])

    @cached_property
    def seen(self) -> Seen:
        scan, name = read(self.acquisition or self._find_again()), self.row["mask"]
        mask, around = read_scan(self.folder / name).voxels, self.folder / f"whole_{name}"
        if mask.shape != scan.grid.shape:
            raise CalfuseError("an earlier run's scan has changed")
        return Seen.of(scan.voxels, scan.grid, mask, read_scan(around).voxels if around.exists() else mask)

    def from_earlier(self, earlier: "Visit") -> Aligned:
        if earlier not in self._aligned:
            try:
                motion = to_other_visit(earlier.seen.head, self.seen.head)
                self._aligned[earlier] = Aligned(motion, is_same_head(earlier.seen.head, self.seen.head, motion))
            except CalfuseError as error:
                self._aligned[earlier] = Aligned(problem=anonymous(str(error)))
        return self._aligned[earlier]

    def _find_again(self) -> Acquisition:
        path = Path(self.row["path"])
        studies = find_studies(find_unlabelled(path, frame=self.row.get("frame"))) if path.exists() else []
        for one in (one for study in studies for one in study.acquisitions if one.name == self.row["series"]):
            return one
        raise CalfuseError("an earlier run's scan is gone")
