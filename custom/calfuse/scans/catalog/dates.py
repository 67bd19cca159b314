"""In which order a patient's studies came."""

import re
from collections.abc import Sequence
from datetime import date
from typing import Any


def as_date(text: str) -> date | None:
    """Only with the year first, since 01/02/2024 is two different days."""
    found = re.match(r"(\d{4})[-/.]?(\d\d)[-/.]?(\d\d)(?:$|[ T])", text)
    try:
        return date(*map(int, found.groups())) if found else None
    except ValueError:
        return None


def in_order(dates: Sequence[str], labels: Sequence[str]) -> list[int] | None:
    """The visits' positions, earliest first: by their dates, by the one number in which their labels differ, or both.

    None if neither tells every two apart.
    """
    days, numbers = [as_date(text) for text in dates], _differing_numbers(labels)
    known: list[Any] = [keys for keys in (days, numbers) if keys and None not in keys]
    keys = list(zip(*known, strict=True))
    return sorted(range(len(keys)), key=keys.__getitem__) if len(set(keys)) == len(dates) else None


def _differing_numbers(labels: Sequence[str]) -> list[int] | None:
    if len({re.sub(r"\d+", "0", label.casefold()) for label in labels}) > 1:
        return None
    places = zip(*(map(int, re.findall(r"\d+", label)) for label in labels), strict=True)
    differing = [list(numbers) for numbers in places if len(set(numbers)) > 1]
    return differing[0] if len(differing) == 1 else None
