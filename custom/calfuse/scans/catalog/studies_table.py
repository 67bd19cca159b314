"""studies.csv: what calfuse made of the headers, as a table that a user corrects and gives back."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from calfuse.errors import CalfuseError
from calfuse.scans.catalog.entries import Entry
from calfuse.scans.catalog.series_selection import TABLE_SAYS_SO, select_series
from calfuse.scans.catalog.studies import Acquisition, Study
from calfuse.scans.sequences import CONTRAST_T1, sequence_from_name

STUDIES = "studies.csv"
COLUMNS = ["path", "patient", "study", "date", "sequence", "judged", "guessed", "reason", "session", "series"]
# These say which scan of its file or folder a row is.
SELECTORS = ["first_file", "slice", "frame"]
# How the reasons for calfuse's own choices start. A `judged` cell that no longer fits its reason is the user's.
_OWN_CHOICE = {True: "chosen: ", False: "not chosen: "}
_TRUTH = dict.fromkeys(["true", "yes", "1"], True) | dict.fromkeys(["false", "no", "0"], False)


def listed_rows(study: Study, wanted: str, known: Collection[str] | None = None) -> list[dict[str, Any]]:
    reasons = select_series(study.acquisitions, wanted, known).passed_over
    return [_row(one, study, reasons.get(one, "")) for one in study.acquisitions]


def _row(one: Acquisition, study: Study, passed_over: str) -> dict[str, Any]:
    entry, identity = one.entry, one.identity
    facts = {
        "patient": identity.patient,
        "date": identity.date,
        "sequence": identity.sequence,
        "session": identity.visit,
    }
    guessed = [name for name, fact in facts.items() if fact.guessed]
    guessed += ["study"] if identity.study.guessed and len(study.acquisitions) > 1 else []
    why = passed_over or _why_judged(one)
    return dict(entry.extra) | {
        "path": str(entry.path),
        "study": study.key,
        **{name: fact.value for name, fact in facts.items()},
        "judged": not passed_over,
        "guessed": " ".join(guessed),
        "reason": entry.exclusion or (TABLE_SAYS_SO if entry.forced else _OWN_CHOICE[not passed_over] + why),
        "series": one.name,
        "first_file": os.path.relpath(entry.files[0], entry.path) if entry.series else None,
        "slice": entry.slice,
        "frame": entry.frame,
    }


def _why_judged(one: Acquisition) -> str:
    if one.problem:
        return f"it {one.problem}"
    if one.sequence == CONTRAST_T1:
        return "it is a contrast T1"
    return f"it is {one.sequence}, and its study has no better series" if one.sequence else "it may be a contrast T1"


def with_listed_cells(entry: Entry, row: Mapping[str, str]) -> Entry:
    """An entry with what a row of studies.csv adds."""
    text, sequence = row["judged"].casefold(), row.get("sequence", "")
    if text and text not in _TRUTH:
        raise CalfuseError(f"judged is {row['judged']!r}; expected true, false, or nothing to let calfuse choose.")
    if sequence and not sequence_from_name(sequence):
        raise CalfuseError(f"sequence is {sequence!r}; expected one such as contrast T1, T1, T2, FLAIR or mask.")
    judged, reason = _TRUTH.get(text), row.get("reason", "")
    guessed = tuple(row.get("guessed", "").split())
    entry = replace(entry, stated=replace(entry.stated, study=row.get("study", ""), judged=judged, guessed=guessed))
    if judged is None or reason.startswith(_OWN_CHOICE[judged]):
        return entry
    own_words = "" if reason.startswith(_OWN_CHOICE[True]) else reason
    return replace(entry, forced=judged, exclusion="" if judged else own_words or TABLE_SAYS_SO)


def studies_table(rows: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    if not rows:
        return pd.DataFrame()
    table = pd.DataFrame(rows).astype({"slice": "Int64", "frame": "Int64"})
    first = [*COLUMNS, *(name for name in SELECTORS if table[name].notna().any())]
    return table[[*first, *(name for name in table if name not in (*COLUMNS, *SELECTORS))]]
