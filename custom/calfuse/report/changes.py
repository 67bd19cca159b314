"""Changes between visits, as changes.csv, tracks.csv and the report show them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from calfuse.measuring.change import LARGER, LEAST_CHANGE_ML, PROGRESSION, RESPONSE, SMALLER
from calfuse.report.page import Section
from calfuse.report.phrases import count
from calfuse.report.tracks import MOST_PATIENTS, track_plots
from calfuse.results.rows import Row

_TRACKS = "patient track study date lesion volume_ml longest_diameter_mm measured flagged reason"


@dataclass(frozen=True, eq=False)
class Change:
    """`motion` leads from the earlier scan's millimetres to the later one's. The rest are the table's columns."""

    patient: str
    earlier: str
    later: str
    days: int | None
    earlier_ml: float
    later_ml: float
    change_percent: float | None
    new_lesions: int | None
    change: str
    earlier_study: str
    later_study: str
    reason: str
    baseline_change_percent: float | None
    baseline_change: str
    nadir_change_percent: float | None
    nadir_change: str
    crossed: str
    margin: float | None
    motion: np.ndarray

    @property
    def summary(self) -> str:
        parts = [f"{self.earlier_ml:.1f} to {self.later_ml:.1f} ml", _worded(self.change, self.change_percent)]
        if self.baseline_change in (LARGER, SMALLER) and self.baseline_change_percent != self.change_percent:
            parts.append(f"{_worded(self.baseline_change, self.baseline_change_percent)} than at first")
        parts += [f"at least {self.crossed}"] if self.crossed else []
        return ", ".join(filter(None, [*parts, count(self.new_lesions, "new lesion") if self.new_lesions else ""]))


@dataclass(frozen=True)
class FollowUp:
    """`notes` say what was not compared."""

    changes: list[Change]
    tracks: list[Row]
    notes: list[str]

    def changes_table(self) -> pd.DataFrame | None:
        if not self.changes:
            return None
        table = pd.DataFrame([vars(change) for change in self.changes]).drop(columns="motion")
        return table.astype({"days": "Int64", "new_lesions": "Int64"})

    def tracks_table(self) -> pd.DataFrame | None:
        return pd.DataFrame(self.tracks, columns=_TRACKS.split()).astype({"lesion": "Int64"}) if self.tracks else None


def changes_section(followed: FollowUp, named: bool) -> Section | None:
    if not followed.changes:
        return None
    rows = [
        ({"Patient": one.patient, "Earlier": one.earlier, "Later": one.later} if named else {"Row of changes.csv": row})
        | {"Days": one.days, "Earlier, ml": one.earlier_ml, "Later, ml": one.later_ml}
        | {"From the last": _worded(one.change, one.change_percent)}
        | {"From the first": _worded(one.baseline_change, one.baseline_change_percent)}
        | {"From the smallest": _worded(one.nadir_change, one.nadir_change_percent)}
        | {"Threshold passed": one.crossed, "New lesions": one.new_lesions, "Note": one.reason}
        for row, one in enumerate(followed.changes, 1)
    ]
    text = (
        f"{_margins(followed.changes)} The thresholds are RANO 2.0's for volume: {PROGRESSION}% above the smallest so "
        f"far, and {-RESPONSE}% below the first. Size alone is no response category."
    )
    if len({one.patient for one in followed.changes}) > MOST_PATIENTS:
        text += f" The first {MOST_PATIENTS} patients are plotted, and tracks.csv has them all."
    crossed = {one.later_study: one.crossed for one in followed.changes}
    table = pd.DataFrame(rows, dtype=object).fillna("–")
    return Section("Between visits", text, [table], track_plots(followed.tracks_table(), crossed, named))


def _margins(changes: Sequence[Change]) -> str:
    if not (margins := sorted({one.margin for one in changes if one.margin is not None})):
        return "The noise of these outlines is unknown, so no change is called real."
    return (
        f"A change counts if one volume exceeds the other by over {' or '.join(f'{one:.0%}' for one in margins)} and "
        f"{LEAST_CHANGE_ML} ml. A model's own margin comes from moved copies of scans, which differ less than real "
        "rescans do."
    )


def _worded(change: str, percent: float | None) -> str:
    words = change.replace("_", " ")
    if percent is None:
        return words
    return f"{words} ({percent:+.0f}%)" if words else f"{percent:+.0f}%"
