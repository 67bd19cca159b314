"""Numbers and verdicts as text."""

from collections.abc import Sequence

import pandas as pd

from calfuse.inference.description import Description
from calfuse.inference.finding import POSSIBLE, TUMOR_SEEN, Candidate, Verdict, describe_type
from calfuse.measuring.lesions import Lesion
from calfuse.scans.masks.pairing import UNTYPED_TUMOR

_SHARES = ("accuracy", "precision", "recall", "f1", "share")
_DECIMALS = {"tenths": 1, "short": 2, "thousandths": 3}


def format_value(metric: str, value: float | None) -> str:
    if value is None or pd.isna(value):
        return "–"
    return f"{value:.1%}" if metric in _SHARES else f"{value:z.{_DECIMALS.get(metric, 4)}f}"


def format_interval(metric: str, interval: Sequence[float] | None) -> str:
    return f"{format_value(metric, interval[0])} to {format_value(metric, interval[1])}" if interval else "–"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def describe_verdict(verdict: Verdict, model: Description) -> str:
    """A scan's presence, and then its type."""
    tumor = f"tumor {verdict.tumor_probability:.1%}"
    typed = (
        []
        if model.types == [UNTYPED_TUMOR]
        else [describe_type(verdict.prediction, len(model.types), verdict.type_confidence)]
    )
    if verdict.opinion:
        likely = f"the model gives a {tumor}"
        if verdict.presence == TUMOR_SEEN:
            return f"tumor by the mask; {', '.join([likely, *typed])}; agreement {verdict.opinion.agreement:.2f}"
        return f"{'possible tumor' if verdict.presence == POSSIBLE else 'none seen'}; the mask is empty, and {likely}"
    if verdict.presence != TUMOR_SEEN:
        return f"possible {tumor}" if verdict.presence == POSSIBLE else f"none seen ({tumor})"
    return ", ".join([tumor, *typed] if model.absent in model.classes else typed)


def describe_size(sized: Verdict | Lesion, is_external: bool) -> str:
    """A scan's or a lesion's millilitres, and what they are of."""
    if sized.volume_ml is None:
        return ""
    size, whole = f"{sized.volume_ml:.1f} ml", f"{sized.whole_ml or 0:.1f} ml in all"
    if is_external:
        part = {"": "", "whole": " of whole lesion", "enhancing": " enhancing"}.get(
            sized.measured, f" of {sized.measured}"
        )
        return size + part + (f" ({whole})" if sized.whole_ml else "")
    what = {"core": f" of core ({whole})", "whole": " with no core", "mixed": f", partly with no core ({whole})"}
    return size + what.get(sized.measured, "")


def describe_place(spot: Lesion | Candidate) -> str:
    return f"{spot.side} {spot.region}".strip()


def literal(name: str) -> str:
    """Matplotlib would read a pair of dollar signs as mathematics."""
    return (name if len(name) <= 28 else name[:27] + "…").replace("$", r"\$")


def flags_of(verdict: Verdict) -> str:
    flags = {
        "disputed": verdict.opinion and verdict.opinion.disputed,
        "defer": verdict.defer,
        "unfamiliar": verdict.unfamiliar,
    }
    return ", ".join(name for name, is_set in flags.items() if is_set)
