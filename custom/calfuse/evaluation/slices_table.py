"""The columns of predictions.csv, in their order and with their types."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from calfuse.inference.predictor import answer_columns
from calfuse.scans.catalog.columns import is_answer

# The columns of predictions.csv before the probabilities, and after them.
FIRST = ("path", "slice", "label")
LAST = (
    *("patient", "link", "defer", "unfamiliar", "group", "nearest", "similarity", "distance", "set", "reason"),
    *("peak_in_mask", "left_out", "frame", "estimated"),
)
_TYPES = {"slice": "Int64", "frame": "Int64", "peak_in_mask": "boolean"}


def is_ours(column: str) -> bool:
    return column in (*FIRST, *LAST) or is_answer(column)


def with_answers(
    rows: pd.DataFrame, probabilities: np.ndarray, classes: Sequence[str], extra: Sequence[str] = ()
) -> pd.DataFrame:
    """Join probabilities to what is known of each row, and the user's `extra` columns, less empty ones."""
    rows = rows.reset_index(drop=True)
    first = filled_columns(rows, FIRST)
    last = filled_columns(rows, [*LAST, *(name for name in extra if not is_ours(name))])
    return pd.concat([rows[first], answer_columns(probabilities, classes), rows[last]], axis=1)


def slices_table(rows: pd.DataFrame, classes: Sequence[str], extra: Sequence[str] = ()) -> pd.DataFrame:
    """From rows that hold their own probabilities."""
    numbers = rows.reindex(columns=[f"p_{name}" for name in classes]).to_numpy(float)
    rows = rows.astype({name: kind for name, kind in _TYPES.items() if name in rows})
    for name in {"unfamiliar", "estimated"} & set(rows):
        rows[name] = rows[name].eq(True)
    for name in {"patient", "reason", "left_out", *(name for name in extra if not is_ours(name))} & set(rows):
        rows[name] = rows[name].fillna("")
    if "estimated" in rows and not rows["estimated"].any():
        rows = rows.drop(columns="estimated")
    return with_answers(rows, numbers, classes, extra)


def filled_columns(table: pd.DataFrame, names: Sequence[str]) -> list[str]:
    return [name for name in names if name in table and (table[name].astype("string").fillna("") != "").any()]
