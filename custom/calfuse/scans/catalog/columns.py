"""Keeping a user's own columns apart from calfuse's."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import pandas as pd

from calfuse.errors import CalfuseError
from calfuse.scans.catalog.classes import whole_number

# What calfuse writes for a slice, and so drops when it reads one of its own tables as a list of images.
ANSWERS = "prediction confidence link defer unfamiliar group nearest similarity distance set reason peak_in_mask"
ANSWERS += " left_out estimated"
# The image table's columns that no file shows.
WORKING = ["volume", "digest", "record", "_sequence", "whole", "entry", "patient_from"]
# The values of the column `link`.
LINKS = ("copy", "same_patient", "similar", "none", "unknown")
# Of a column by which a report is split.
MAX_VALUES = 30


def is_answer(column: str) -> bool:
    return column in ANSWERS.split() or column[:2].lower() in ("p_", "p ")


def own_cells(row: Mapping[str, str], used: Collection[str]) -> tuple[tuple[str, str], ...]:
    """The cells other than `used`. One whose name calfuse needs is kept as given_NAME, unless calfuse wrote it."""
    ours = {"prediction", "confidence"} <= row.keys()
    cells = []
    for name, text in row.items():
        numbered_group = name == "group" and text.isdigit() and (ours or "split" in row)
        if name in used or numbered_group or (ours and is_answer(name) and name != "group"):
            continue
        cells.append((users_column(name) if is_answer(name) or name in WORKING else name, text))
    return tuple(cells)


def patient_column(cells: pd.Series, table: Path) -> pd.Series:
    """Refuse the blanks that merged cells leave in a CSV file, where each would pass for a patient of its own."""
    named = cells != ""
    followed = named & ~named.shift(-1, fill_value=True)
    if named.iloc[0] and cells[named].is_unique and followed.sum() >= max(2, named.sum() / 2):
        raise CalfuseError(
            f"{table}, line {(~named).idxmax()}: the patient is empty, as under a merged cell. "
            "Fill each patient down their rows, or give the workbook itself."
        )
    return cells.map(whole_number)


def users_column(name: str) -> str:
    return f"given_{name}"


def column_named(name: str, table: pd.DataFrame | Collection[str]) -> str:
    """The column that holds what the user called `name`."""
    return users_column(name) if users_column(name) in table else name


def check_column(by: str | None, own: Iterable[Mapping[str, str]]) -> None:
    """Before any work, from the user's own cells of each row."""
    if not by:
        return
    table = pd.DataFrame(own)
    if (count := table[own_column("by", by, table)].nunique()) > MAX_VALUES:
        raise CalfuseError(f"{by} has {count} values, and a report takes {MAX_VALUES}. Group them in a new column.")


def own_column(setting: str, name: str, columns: pd.DataFrame | Collection[str]) -> str:
    if (column := column_named(name, columns)) not in columns:
        raise CalfuseError(f"{setting} names the column {name!r}; the table's own are: {', '.join(columns) or 'none'}.")
    return column
