"""Each patient's studies against each other, for changes.csv."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from calfuse.catalog.listing import STUDIES
from calfuse.catalog.sources import find_unlabelled
from calfuse.catalog.studies import Acquisition, Study, find_studies
from calfuse.catalog.visits import as_date, in_order
from calfuse.errors import CalfuseError
from calfuse.inference.studies import read
from calfuse.measuring.change import direction, new_lesions
from calfuse.measuring.coarse import Coarse
from calfuse.measuring.registration import is_same_head, to_other_visit
from calfuse.reading.reader import read_scan
from calfuse.reading.scan import Scan
from calfuse.report.changes import Change
from calfuse.results.rows import Row


class _Strangers(CalfuseError):
    """Two heads that only their names gave to one patient do not match."""


@dataclass(frozen=True)
class _Visit:
    """It has no `acquisition` if it was judged by an earlier run into the same folder."""

    row: Row
    acquisition: Acquisition | None

    @property
    def label(self) -> str:
        return self.row.get("_visit", "")

    @property
    def name(self) -> str:
        return self.row["date"] or self.label

    def read(self, folder: Path) -> tuple[Coarse, Scan]:
        """The head, and its lesions' numbers on the scan's grid."""
        studies = (
            []
            if self.acquisition
            else find_studies(find_unlabelled(Path(self.row["path"]), frame=self.row.get("frame")))
        )
        found = (one for study in studies for one in study.acquisitions if one.name == self.row["series"])
        if not (acquisition := self.acquisition or next(found, None)):
            raise CalfuseError("an earlier run's scan is gone")
        scan, mask = read(acquisition), read_scan(folder / self.row["mask"]).voxels
        return Coarse.of(scan.voxels, scan.grid), Scan.of_volume(mask, scan.grid, scan.metadata)


def follow_up(
    scans: Sequence[Row], studies: Sequence[Study], margin: float | None, folder: Path
) -> tuple[list[Change], list[str]]:
    """Each visit against the one before, and why others were not. Of a study's several verdicts, the first counts."""
    known = {(study.key, str(one.entry.path), one.name): one for study in studies for one in study.acquisitions}
    patients: dict[str, dict[str, _Visit]] = defaultdict(dict)
    for row in scans:
        if row.get("patient") and row.get("volume_ml") is not None:
            patients[row["patient"]].setdefault(
                row["study"], _Visit(row, known.get((row["study"], row["path"], row["series"])))
            )
    changes, notes = [], []
    for patient, visits in ((name, list(own.values())) for name, own in patients.items() if len(own) > 1):
        order = in_order([visit.row["date"] for visit in visits], [visit.label for visit in visits])
        if order is None:
            notes.append(
                f"The {len(visits)} studies of {patient} are not compared, as nothing gives their order. "
                f"Give each a date, year first, in {STUDIES}, and pass that table as --dataset_dir."
            )
        for first, second in pairwise(order or ()):
            try:
                changes.append(_compare(visits[first], visits[second], margin, folder))
            except _Strangers:
                notes.append(
                    f"Two studies of {patient} are not compared: only their names say that they show one person, and "
                    f"the heads do not match. If they do show one, remove `patient` from `guessed` in {STUDIES}."
                )
    return changes, notes


def _compare(earlier: _Visit, later: _Visit, margin: float | None, folder: Path) -> Change:
    measured = {one.row.get("measured") for one in (earlier, later)} - {"", None}
    # A core and a whole lesion cannot be compared.
    column = "whole_ml" if len(measured) > 1 or "mixed" in measured else "volume_ml"
    before, after = earlier.row[column], later.row[column]
    new, motion, alike = later.row["lesions"], None, False
    reasons = [
        f"the {name} scan is flagged" for name, one in (("earlier", earlier), ("later", later)) if _is_flagged(one.row)
    ]
    reasons += ["whole lesions are compared, as not every lesion has a core"] if column == "whole_ml" else []
    try:
        (first, first_mask), (second, second_mask) = earlier.read(folder), later.read(folder)
        motion = to_other_visit(first, second)
        alike = is_same_head(first, second, motion)
        new = len(new_lesions(first_mask, second_mask, motion)) if before and after else new
    except CalfuseError as error:
        if before and after:
            new, reasons = None, [*reasons, f"lesions were not matched, as the visits could not be aligned: {error}"]
    if not alike and (earlier.row.get("_guessed") or later.row.get("_guessed")):
        raise _Strangers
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
