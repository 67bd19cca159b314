"""Telling the user about files that could not be read."""

import logging
from collections.abc import Mapping, Sequence

from calfuse.errors import CalfuseError
from calfuse.tables import encoding_hint

logger = logging.getLogger(__name__)


def check_some_read(unreadable: Sequence[Mapping[str, str]]) -> None:
    """For a set of which nothing could be read. Each row has a `path` and a `problem`."""
    if unreadable:
        path, problem = unreadable[0]["path"], unreadable[0]["problem"]
        raise CalfuseError(f"No image could be read ({len(unreadable)} tried): {path} {problem}.{_hint(path, problem)}")


def log_unreadable(unreadable: Sequence[Mapping[str, str]]) -> None:
    for row in unreadable:
        path = row["path"].encode(errors="backslashreplace").decode()  # A name that is not UTF-8 cannot be logged.
        logger.warning("Left out: %s %s.%s", path, row["problem"], _hint(row["path"], row["problem"]))


def _hint(path: str, problem: str) -> str:
    return encoding_hint(path) if problem == "does not exist" else ""
