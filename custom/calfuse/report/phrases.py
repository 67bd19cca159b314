"""Numbers and verdicts as text."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from calfuse.catalog.given_masks import OWN
from calfuse.catalog.masks import OUTLINED
from calfuse.inference.description import Description
from calfuse.inference.finding import POSSIBLE, SEEN

FLAGS = ("disputed", "defer", "unfamiliar")
_SHARES = ("accuracy", "precision", "recall", "f1", "share")
_SMALL = dict(enumerate(["two", "three", "four", "five", "six"], 2))
_DECIMALS = {"tenths": 1, "short": 2, "thousandths": 3}


def show(metric: str, value: float | None) -> str:
    if value is None or pd.isna(value):
        return "–"
    return f"{value:.1%}" if metric in _SHARES else f"{value:z.{_DECIMALS.get(metric, 4)}f}"


def span(metric: str, interval: Sequence[float] | None) -> str:
    return f"{show(metric, interval[0])} to {show(metric, interval[1])}" if interval else "–"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def suggestion(name: str, types: int, confidence: float | None = None) -> str:
    """A lesion may be of a type that the model has no name for, so it can only say which of its own comes nearest."""
    if types == 1:
        return f"most like {name}, the only type that it knows"
    share = "" if confidence is None else f" ({confidence:.0%})"
    return f"most like {name}{share}, of the {_SMALL.get(types, types)} types that it knows"


def verdict(row: Mapping[str, Any], model: Description) -> str:
    """A scan's presence, and then its type."""
    tumor = f"tumor {row['tumor_probability']:.1%}"
    if row.get("agreement") is not None:
        return _of_given_mask(row, model)
    if row["presence"] != SEEN:
        return f"possible {tumor}" if row["presence"] == POSSIBLE else f"none seen ({tumor})"
    typed = suggestion(row["prediction"], len(model.types), row["type_confidence"])
    parts = [tumor] if model.absent in model.classes else []
    return ", ".join(parts if model.types == [OUTLINED] else [*parts, typed])


def _of_given_mask(row: Mapping[str, Any], model: Description) -> str:
    """The mask says whether there is a tumor, and the model what it makes of that."""
    likely = f"the model gives a tumor {row['tumor_probability']:.1%}"
    if row["presence"] != SEEN:
        seen = "possible tumor" if row["presence"] == POSSIBLE else "none seen"
        return f"{seen}; the mask is empty, and {likely}"
    typed = (
        ""
        if model.types == [OUTLINED]
        else f", {suggestion(row['prediction'], len(model.types), row['type_confidence'])}"
    )
    return f"tumor by the mask; {likely}{typed}; agreement {row['agreement']:.2f}"


def size_of(row: Mapping[str, Any]) -> str:
    """A scan's or a lesion's millilitres, and what they are of."""
    if row.get("volume_ml") is None:
        return ""
    size, whole = f"{row['volume_ml']:.1f} ml", f"{row.get('whole_ml') or 0:.1f} ml in all"
    if row.get("outlined_by", OWN) != OWN:
        part = {"": "", "whole": " of whole lesion", "enhancing": " enhancing"}.get(
            row["measured"], f" of {row['measured']}"
        )
        return size + part + (f" ({whole})" if row.get("whole_ml") else "")
    what = {"core": f" of core ({whole})", "whole": " with no core", "mixed": f", partly with no core ({whole})"}
    return size + what.get(row.get("measured", ""), "")


def literal(name: str) -> str:
    """Matplotlib would read a pair of dollar signs as mathematics."""
    return (name if len(name) <= 28 else name[:27] + "…").replace("$", r"\$")
