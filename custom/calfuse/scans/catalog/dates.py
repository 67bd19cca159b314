"""Dates as tables write them, and the order of a patient's visits."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import date, datetime
from typing import Any

# How spreadsheets rewrite a date. Only with slashes or hyphens may the month come first.
_FORMATS = ("%d/%m/", "%m/%d/", "%d-%m-", "%m-%d-", "%d.%m.", "%d-%b-", "%d %b ", "%d %B ", "%b %d, ", "%B %d, ")


def as_date(text: str) -> date | None:
    """Only with the year first, since 01/02/2024 is two different days."""
    found = re.match(r"(\d{4})[-/.]?(\d\d)[-/.]?(\d\d)(?:$|[ T])", text)
    try:
        return date(*map(int, found.groups())) if found else None
    except ValueError:
        return None


def readings(cells: Collection[str]) -> list[dict[str, str]]:
    """Each way to read all of a column's dates that have the year last, as YYYY-MM-DD. 2/14/2020 allows only one."""
    texts = {cell: re.sub(r"[ T]\d\d?:.*", "", cell) for cell in cells if not as_date(cell) and re.search(r"\d", cell)}
    found: list[dict[str, str]] = []
    for pattern in (start + year for start in _FORMATS for year in ("%Y", "%y")):
        with suppress(ValueError):
            reading = {cell: str(datetime.strptime(text, pattern).date()) for cell, text in texts.items()}
            found += [] if reading in found else [reading]
    return found


def in_order(dates: Sequence[str], labels: Sequence[str]) -> list[int] | None:
    """The visits' positions, earliest first: by their dates, by the one number in which their labels differ, or both.

    None if neither tells every two apart.
    """
    days, numbers = [as_date(text) for text in dates], _differing_numbers(labels)
    known: list[Any] = [keys for keys in (days, numbers) if keys and None not in keys]
    keys = list(zip(*known, strict=True))
    return sorted(range(len(keys)), key=keys.__getitem__) if len(set(keys)) == len(dates) else None


def _differing_numbers(labels: Sequence[str]) -> list[int] | None:
    if len(labels) > 1 and (
        baselines := [k for k, label in enumerate(labels) if label.casefold() in ("baseline", "bl")]
    ):
        later = [label for k, label in enumerate(labels) if k not in baselines]
        numbers = [0] if len(later) == 1 and re.fullmatch(r"\D*[1-9]\d*", later[0]) else _differing_numbers(later)
        return [*numbers[: baselines[0]], -1, *numbers[baselines[0] :]] if numbers and len(baselines) == 1 else None
    if len({re.sub(r"\d+", "0", label.casefold()) for label in labels}) > 1:
        return None
    places = zip(*(map(int, re.findall(r"\d+", label)) for label in labels), strict=True)
    differing = [list(numbers) for numbers in places if len(set(numbers)) > 1]
    return differing[0] if len(differing) == 1 else None
