"""Each patient's studies against each other, for changes.csv."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from calfuse.datasets.studies import Study, Volume
from calfuse.datasets.visits import as_date, in_order
from calfuse.errors import CalfuseError
from calfuse.inference.tables import Row
from calfuse.measuring.change import direction, new_lesions
from calfuse.measuring.coarse import Coarse
from calfuse.measuring.registration import to_other_visit
from calfuse.reading.reader import read_scan
from calfuse.reading.scan import Scan
from calfuse.report.changes import Change

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Visit:
    row: Row
    volume: Volume

    @property
    def name(self) -> str:
        return self.row["date"] or self.volume.visit

    def read(self, folder: Path) -> tuple[Coarse, Scan]:
        """The head, and its lesions' numbers on the scan's grid."""
        scan, mask = self.volume.read(), read_scan(folder / self.row["mask"]).voxels
        return Coarse.of(scan.voxels, scan.grid), Scan.of_volume(mask, scan.grid, scan.about)


def follow_up(scans: Sequence[Row], studies: Sequence[Study], margin: float | None, folder: Path) -> list[Change]:
    """Each visit against the one before. Of a study with several verdicts, the first stands for it."""
    volumes = {(one.key, str(v.entry.path), v.series.about.series): v for one in studies for v in one.volumes}
    patients: dict[str, dict[str, _Visit]] = defaultdict(dict)
    for row in scans:
        if row.get("patient") and row.get("volume_ml") is not None:
            patients[row["patient"]].setdefault(
                row["study"], _Visit(row, volumes[row["study"], row["path"], row["series"]])
            )
    changes = []
    for patient, visits in ((name, list(own.values())) for name, own in patients.items() if len(own) > 1):
        if (order := in_order([(visit.row["date"], visit.volume.visit) for visit in visits])) is None:
            logger.warning(
                "Warning: %s has %d studies, and no dates (year first) or sessions to order them by.",
                patient,
                len(visits),
            )
            continue
        changes += [_compare(visits[first], visits[second], margin, folder) for first, second in pairwise(order)]
    return changes


def _compare(earlier: _Visit, later: _Visit, margin: float | None, folder: Path) -> Change:
    before, after = earlier.row["volume_ml"], later.row["volume_ml"]
    new, motion = later.row["lesions"], None
    reasons = [
        f"the {name} scan is flagged" for name, one in (("earlier", earlier), ("later", later)) if _is_flagged(one.row)
    ]
    try:
        (first, first_mask), (second, second_mask) = earlier.read(folder), later.read(folder)
        motion = to_other_visit(first, second)
        new = len(new_lesions(first_mask, second_mask, motion)) if before and after else new
    except CalfuseError as error:
        if before and after:
            new, reasons = None, [*reasons, f"lesions were not matched, as the visits could not be aligned: {error}"]
    if margin is None:
        reasons.append("this model's own noise was never measured; `calfuse calibrate` on whole volumes does that")
    start, end = as_date(earlier.row["date"]), as_date(later.row["date"])
    return Change(
        patient=later.row["patient"],
        earlier=earlier.name,
        later=later.name,
        days=(end - start).days if start and end else None,
        earlier_ml=before,
        later_ml=after,
        change_percent=round(100 * (after / before - 1), 1) if before else None,
        new_lesions=new,
        change="" if margin is None else direction(before, after, margin),
        earlier_study=earlier.row["study"],
        later_study=later.row["study"],
        reason="; ".join(reasons),
        motion=np.eye(4) if motion is None else motion,
    )


def _is_flagged(row: Row) -> bool:
    return bool(row["defer"] or row["unfamiliar"])
