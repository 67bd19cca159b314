"""The image table with its decoded pixels, after the integrity check."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

import numpy as np
import pandas as pd

from calfuse.data.cache import Decoded, decode
from calfuse.data.entries import Entry
from calfuse.data.public import public_patient
from calfuse.errors import CalfuseError

logger = logging.getLogger(__name__)

_COLUMNS = ["path", "slice", "label", "patient", "split", "volume", "digest", "record"]


@dataclass(frozen=True)
class SliceSet:
    """`table` has a row for each slice, in the input's order; `unreadable` has path, label and problem.

    Beside path, slice, label, patient and split, the table has the slice's `volume` if it lies in one, its file's
    SHA-256 `digest`, and its `record` in the store.
    """

    table: pd.DataFrame
    unreadable: pd.DataFrame
    store: np.ndarray

    def __len__(self) -> int:
        return len(self.table)

    def pixels(self, rows: Sequence[int] | np.ndarray) -> np.ndarray:
        """8-bit slices (N, size, size)."""
        return np.array(self.store["pixels"][self.table["record"].to_numpy()[rows]])

    def thumbnails(self) -> np.ndarray:
        return np.array(self.store["thumbnail"][self.table["record"].to_numpy()])

    def where(self, mask: pd.Series | np.ndarray) -> "SliceSet":
        return replace(self, table=self.table[mask].reset_index(drop=True))


def load_slices(
    entries: Sequence[Entry], size: int, cache_dir: Path | None = None, whole_volumes: bool = False
) -> SliceSet:
    """Decode every entry. Unreadable files are listed and left out; a volume needs `whole_volumes` or a slice."""
    asked: dict[Path, set[int | None]] = defaultdict(set)
    for entry in entries:
        if entry.series and not whole_volumes:
            raise _labelled_volume(entry.path.parent)
        asked[entry.path].add(None if entry.series else entry.slice)
    wanted = {
        path: None if None in found else sorted(n for n in found if n is not None) for path, found in asked.items()
    }
    files, store = decode(wanted, size, cache_dir)
    starts = accumulate((len(file.numbers) for file in files), initial=0)
    by_path = dict(zip(wanted, zip(files, starts, strict=False), strict=True))

    rows, problems = [], []
    for entry in entries:
        file, start = by_path[entry.path]
        if file.depth > 1 and entry.slice is None and not whole_volumes:
            raise _labelled_volume(entry.path)
        if found := _rows(entry, file, start):
            rows += found
        else:
            problem = file.problem or f"has no slice {entry.slice}; its slices are numbered 0 to {file.depth - 1}"
            problems.append((str(entry.path), entry.label, problem))
    if problems and not rows:
        raise CalfuseError(f"No image could be read ({len(problems)} tried): {problems[0][0]} {problems[0][2]}.")
    for path, _, problem in problems:
        logger.warning("Left out: %s %s.", path, problem)
    logger.info("Read %d slices. Unreadable files: %d.", len(rows), len(problems))
    table = pd.DataFrame(rows, columns=_COLUMNS).astype({"slice": "Int64"})
    return SliceSet(table, pd.DataFrame(problems, columns=["path", "label", "problem"]), store)


def _rows(entry: Entry, file: Decoded, start: int) -> list[tuple[object, ...]]:
    patient = entry.patient or file.patient or public_patient(file.digest)
    volume = str(entry.path) if file.depth > 1 else entry.series
    return [
        (
            str(entry.path),
            number if file.depth > 1 else entry.slice if entry.series else None,
            *(entry.label, patient, entry.split, volume, file.digest, start + offset),
        )
        for offset, number in enumerate(file.numbers)
        if entry.series or entry.slice in (None, number)
    ]


def _labelled_volume(path: Path) -> CalfuseError:
    return CalfuseError(
        f"{path} is a volume with one label, but most slices of a volume do not show its tumor. "
        "Give a table with the columns path, label and slice, one row for each slice that the label is true of."
    )
