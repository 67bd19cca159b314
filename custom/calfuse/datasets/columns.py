"""Keeping a user's own columns apart from calfuse's."""

from collections.abc import Collection, Mapping

import pandas as pd

# What calfuse writes for a slice, and so drops when it reads one of its own tables as a list of images.
ANSWERS = "prediction confidence link defer unfamiliar group nearest similarity distance set reason peak_in_mask"
ANSWERS += " left_out estimated"
# The image table's columns that no file shows.
WORKING = ["volume", "digest", "record", "kind", "whole", "entry", "patient_from"]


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
        cells.append((given(name) if is_answer(name) or name in WORKING else name, text))
    return tuple(cells)


def given(name: str) -> str:
    return f"given_{name}"


def column_named(name: str, table: pd.DataFrame | Collection[str]) -> str:
    """The column that holds what the user called `name`."""
    return given(name) if given(name) in table else name
