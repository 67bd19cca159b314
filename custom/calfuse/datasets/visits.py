"""When a study took place, and in which order a patient's studies came."""

import functools
import logging
import re
from collections.abc import Sequence
from datetime import date
from pathlib import Path

from calfuse.datasets.tables import read_table
from calfuse.errors import CalfuseError
from calfuse.reading.kinds import WORDS

logger = logging.getLogger(__name__)


def as_date(text: str) -> date | None:
    """Only with the year first, since 01/02/2024 is two different days."""
    found = re.match(r"(\d{4})[-/.]?(\d\d)[-/.]?(\d\d)(?:$|[ T])", text)
    try:
        return date(*map(int, found.groups())) if found else None
    except ValueError:
        return None


def session_date(path: Path, subject: str, session: str) -> str:
    """From the sessions.tsv in a BIDS subject's folder."""
    tables = [folder / f"{subject}_sessions.tsv" for folder in path.parents if folder.name == subject]
    if not session or not tables or not tables[0].is_file():
        return ""
    return str(as_date(_session_times(tables[0], tables[0].stat().st_mtime_ns).get(f"ses-{session}", "")) or "")


@functools.lru_cache(1)
def _session_times(table: Path, version: int) -> dict[str, str]:
    try:
        rows = read_table(table, ["session_id"], ["acq_time"])
    except CalfuseError as error:
        logger.warning("Warning: %s", error)
        return {}
    times = dict(zip(rows["session_id"], rows.get("acq_time", []), strict=False))
    if unread := [text for text in times.values() if text not in ("", "n/a") and not as_date(text)]:
        logger.warning("Warning: %s has the acq_time %r, which is left out. Write it as 2024-01-31.", table, unread[0])
    return times


def in_order(visits: Sequence[tuple[str, str]]) -> list[int] | None:
    """The positions of these pairs of date and session, earliest first. None if nothing says which came first."""
    dates = [as_date(when) for when, _ in visits]
    ranks = [_rank(session) for _, session in visits]
    for keys in (dates, ranks):
        if None not in keys and len(set(keys)) == len(keys):
            return sorted(range(len(keys)), key=keys.__getitem__)  # type: ignore[arg-type]
    if None not in dates and None not in ranks and len(set(zip(dates, ranks, strict=True))) == len(visits):
        return sorted(range(len(visits)), key=lambda k: (dates[k], ranks[k]))
    return None


def _rank(session: str) -> tuple[int, ...] | None:
    """A baseline comes first. Other sessions go by their numbers, and so do follow-ups."""
    numbers, word = tuple(map(int, re.findall(r"\d+", session))), re.sub(r"[\W\d_]", "", session).lower()
    if re.fullmatch(WORDS["visits"][0], word):
        return 0, *numbers
    unit = {"day": 1, "d": 1, "week": 7, "wk": 7, "w": 7, "month": 30, "mo": 30, "m": 30, "year": 365, "y": 365}
    if numbers:
        return 1, numbers[0] * unit.get(word.removesuffix("s"), 1), *numbers[1:]
    return (1,) if re.fullmatch(WORDS["visits"][1], word) else None
