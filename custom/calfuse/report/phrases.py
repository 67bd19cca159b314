"""Numbers and verdicts as text."""

from collections.abc import Mapping, Sequence
from typing import Any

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


def with_interval(metric: str, figure: Mapping[str, Any] | None) -> str:
    """`figure` has a `value` and an `interval`."""
    if not figure:
        return "–"
    interval = f" ({format_interval(metric, figure['interval'])})" if figure["interval"] else ""
    return format_value(metric, figure["value"]) + interval


def format_headline(metric: str, summary: Mapping[str, Any]) -> str:
    """One of a summary's main metrics, with its interval."""
    return with_interval(metric, {"value": summary[metric], "interval": summary["intervals"].get(metric)})


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def describe_verdict(verdict: Verdict, model: Description) -> str:
    """A scan's presence, and then its type."""
    probability = f"{verdict.tumor_probability:.1%}"
    typed = [] if verdict.prediction == UNTYPED_TUMOR else [describe_type(verdict.prediction, verdict.type_confidence)]
    if verdict.opinion and verdict.presence == TUMOR_SEEN:
        agreement = [f"Dice with the model's outline {verdict.opinion.agreement:.2f}"] if typed else []
        return ", ".join(["tumor in the mask", *typed, *agreement])
    if verdict.presence == TUMOR_SEEN:
        return ", ".join([f"tumor ({probability})", *typed] if model.absent in model.classes else typed)
    seen = (
        f"possible tumor ({probability})"
        if verdict.presence == POSSIBLE
        else f"no tumor seen (probability of one {probability})"
    )
    return f"the mask is empty; {seen}" if verdict.opinion else seen


def describe_size(sized: Verdict | Lesion, is_external: bool) -> str:
    """A scan's or a lesion's millilitres, and what they are of."""
    if sized.volume_ml is None:
        return ""
    size = format_ml(sized.volume_ml)
    whole = f", {'whole lesion' if is_external else 'with edema'} {format_ml(sized.whole_ml)}" if sized.whole_ml else ""
    if sized.measured == "whole":
        return f"whole lesion {size}" + ("" if is_external else ", with no core")
    if sized.measured in ("core", "enhancing"):
        return f"{sized.measured} {size}{whole}"
    return size + {"": "", "mixed": ", partly with no core"}.get(sized.measured, f" of {sized.measured}") + whole


def format_ml(volume_ml: float) -> str:
    return f"{volume_ml:.{2 if volume_ml < 10 else 1}f} ml"


def describe_place(spot: Lesion | Candidate) -> str:
    return f"{spot.side} {spot.region}".strip()


def literal(name: str) -> str:
    """Matplotlib would read a pair of dollar signs as mathematics."""
    return (name if len(name) <= 28 else name[:27] + "…").replace("$", r"\$")


def sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def interval_note(has_intervals: object) -> str:
    """What a table's brackets hold, to follow another sentence."""
    return " Brackets hold 95% intervals, by patient." if has_intervals else " The patients are too few for intervals."
