"""Each patient's studies against each other, for changes.csv and tracks.csv."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from calfuse.catalog.given_masks import OWN
from calfuse.catalog.listing import STUDIES
from calfuse.catalog.studies import Study
from calfuse.catalog.visits import as_date, in_order
from calfuse.measuring.change import (
    LEAST_CHANGE_ML,
    PROGRESSION,
    RESPONSE,
    UNCERTAIN,
    direction,
    new_lesions,
    share_shown,
)
from calfuse.report.changes import Change, FollowUp
from calfuse.results.rows import Rows
from calfuse.workflows.tracking import track_lesions
from calfuse.workflows.visits import Visit

# With less of a tumor in both scans, its change was not seen.
_SHOWN = 0.95


@dataclass(frozen=True)
class Margins:
    """By what share two volumes of an unchanged tumor may differ: as the model measured it, and as the user set it."""

    own: float | None
    given: float | None = None

    def of(self, visit: Visit) -> float | None:
        return self.own if self.given is None and _tool(visit) == OWN else self.given


@dataclass(frozen=True)
class _Difference:
    """The volumes are of what both scans show. `doubts` make the change uncertain, and `remarks` do not."""

    before: float
    after: float
    doubts: list[str]
    remarks: list[str]
    margin: float | None
    aligned: bool

    @property
    def percent(self) -> float | None:
        return round(100 * (self.after / self.before - 1), 1) if self.before and self.aligned else None

    @property
    def change(self) -> str:
        if self.doubts:
            return UNCERTAIN
        return "" if self.margin is None else direction(self.before, self.after, self.margin)

    def passes(self, percent: float) -> bool:
        """Whether it surely goes as far as this, up or down."""
        beyond = np.sign(percent) * (self.after - self.before * (1 + percent / 100)) >= 0
        noise = self.change == "within_noise" or abs(self.after - self.before) < LEAST_CHANGE_ML
        return bool(beyond) and not (self.doubts or noise)


def follow_up(rows: Rows, studies: Sequence[Study], margins: Margins, folder: Path) -> FollowUp:
    """Of a study's several verdicts, the first counts."""
    known = {(study.key, str(one.entry.path), one.name): one for study in studies for one in study.acquisitions}
    patients: dict[str, dict[str, Visit]] = defaultdict(dict)
    for row in rows.scans:
        if row.get("patient") and row.get("volume_ml") is not None:
            acquisition = known.get((row["study"], row["path"], row["series"]))
            patients[row["patient"]].setdefault(row["study"], Visit(row, acquisition, folder))
    lesions = {(row["study"], row["path"], row["series"], row["lesion"]): row for row in rows.lesions}
    found = FollowUp([], [], [])
    while patients:  # One patient's heads are in memory at a time.
        patient = next(iter(patients))
        for run in _runs(patient, list(patients.pop(patient).values()), found.notes):
            found.changes.extend(_change(run[:count], later, margins) for count, later in enumerate(run[1:], 1))
            found.tracks.extend(track_lesions(run, lesions))
    return found


def _runs(patient: str, visits: list[Visit], notes: list[str]) -> list[list[Visit]]:
    """The visits in order, cut wherever only a name says that two unlike heads are one person's."""
    if len(visits) < 2:
        return []
    order = in_order([visit.row["date"] for visit in visits], [visit.label for visit in visits])
    if order is None:
        notes.append(
            f"The {len(visits)} studies of {patient} are not compared, as nothing gives their order. "
            f"Give each a date, year first, in {STUDIES}, and pass that table as --dataset_dir."
        )
        return []
    runs = [[visits[order[0]]]]
    for visit in (visits[place] for place in order[1:]):
        last = runs[-1][-1]
        if (visit.row.get("_guessed") or last.row.get("_guessed")) and not visit.from_earlier(last).same_head:
            runs.append([])
            notes.append(
                f"Two studies of {patient} are not compared: only their names say that they show one person, and "
                f"the heads do not match. If they do show one, remove `patient` from `guessed` in {STUDIES}."
            )
        runs[-1].append(visit)
    return [run for run in runs if len(run) > 1]


def _change(before: list[Visit], later: Visit, margins: Margins) -> Change:
    earlier = before[-1]
    column = _column([*before, later])
    # A flagged scan may be the smallest only because it is wrong.
    nadir = min(before, key=lambda visit: (visit.is_flagged, _volume(visit, column)))
    last, first, smallest = (_difference(one, later, margins) for one in (earlier, before[0], nadir))
    motion = later.from_earlier(earlier).motion
    crossed = [f"{PROGRESSION}% above the smallest"] if smallest.passes(PROGRESSION) else []
    crossed += [f"{-RESPONSE}% below the first"] if first.passes(RESPONSE) else []
    start, end = as_date(earlier.row["date"]), as_date(later.row["date"])
    return Change(
        patient=later.row["patient"],
        earlier=earlier.name,
        later=later.name,
        days=(end - start).days if start and end else None,
        earlier_ml=last.before,
        later_ml=last.after,
        change_percent=last.percent,
        new_lesions=None if motion is None else len(new_lesions(earlier.seen, later.seen, motion)),
        change=last.change,
        earlier_study=earlier.row["study"],
        later_study=later.row["study"],
        reason="; ".join([*last.doubts, *last.remarks]),
        baseline_change_percent=first.percent,
        baseline_change=first.change,
        nadir_change_percent=smallest.percent,
        nadir_change=smallest.change,
        crossed="; ".join(crossed),
        margin=last.margin,
        motion=np.eye(4) if motion is None else motion,
    )


def _difference(earlier: Visit, later: Visit, margins: Margins) -> _Difference:
    column, aligned, margin = _column([earlier, later]), later.from_earlier(earlier), margins.of(later)
    before, after = _volume(earlier, column), _volume(later, column)
    doubts = [f"the {name} scan is flagged" for name, one in (("earlier", earlier), ("later", later)) if one.is_flagged]
    remarks = ["whole lesions are compared, as not every lesion has a core"] if column == "whole_ml" else []
    if _tool(earlier) != _tool(later):
        doubts.append("the two outlines are of different tools")
    if aligned.motion is None:
        doubts.append(f"the visits could not be aligned: {aligned.problem}")
    else:
        doubts += [] if aligned.same_head else ["the heads do not match"]
        places = [one.seen.whole if column == "whole_ml" else one.seen.outline for one in (earlier, later)]
        shares = (
            share_shown(places[0], aligned.motion, later.seen),
            share_shown(places[1], np.linalg.inv(aligned.motion), earlier.seen),
        )
        if min(shares) < _SHOWN:
            before, after = round(before * shares[0], 2), round(after * shares[1], 2)
            doubts.append(f"one scan lacks {1 - min(shares):.0%} of the other's tumor, so only the rest is compared")
    if margin is None and _tool(later) == OWN:
        remarks.append("this model's own noise was never measured; `calfuse calibrate` on whole volumes does that")
    elif margin is None:
        remarks.append("these masks' noise is unknown; give it as --change_margin")
    return _Difference(before, after, doubts, remarks, margin, aligned.motion is not None)


def _column(visits: Sequence[Visit]) -> str:
    """A core and a whole lesion cannot be compared."""
    measured = {visit.row.get("measured") for visit in visits} - {"", None}
    return "whole_ml" if len(measured) > 1 or "mixed" in measured else "volume_ml"


def _volume(visit: Visit, column: str) -> float:
    return visit.row["volume_ml"] if visit.row.get(column) is None else visit.row[column]


def _tool(visit: Visit) -> str:
    return visit.row.get("outlined_by", OWN)
