"""Numbers as text."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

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


def literal(name: str) -> str:
    """Matplotlib would read a pair of dollar signs as mathematics."""
    return (name if len(name) <= 28 else name[:27] + "…").replace("$", r"\$")


def sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def interval_note(has_intervals: object) -> str:
    """What a table's brackets hold, to follow another sentence."""
    if has_intervals:
        return " Brackets hold 95% intervals, which resample patients, or groups of slices that have no patient number."
    return " The patients are too few for intervals."


def bracket(style: str, figure: Mapping[str, Any]) -> str:
    """A figure's interval, to follow its value in a sentence."""
    return f" (95% interval {format_interval(style, figure['interval'])})" if figure["interval"] else ""


def count_groups(summary: Mapping[str, Any]) -> str:
    """Slices with no patient number are grouped by their pixels, and such a group is not known to be a patient."""
    if summary["groups_are_patients"]:
        return count(summary["groups"], "patient")
    return f"{count(summary['groups'], 'group')} of slices"
