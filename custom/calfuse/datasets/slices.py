"""The image table with its decoded pixels, after the integrity check."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from calfuse.datasets.cache import decode
from calfuse.datasets.decoding import Decoded, Request
from calfuse.datasets.entries import Entry
from calfuse.datasets.public import public_patient
from calfuse.errors import CalfuseError
from calfuse.reading.reader import file_format
from calfuse.transforms.pipeline import Pipeline

logger = logging.getLogger(__name__)

_COLUMNS = ["path", "slice", "label", "patient", "split", "volume", "digest", "record", "mask"]
# A slice of a volume that fills less of the head's box shows air, or a cap of scalp.
_LEAST_HEAD = 0.05
_PICTURES = ("picture", "tiff")


@dataclass(frozen=True)
class SliceSet:
    """`table` has a row for each slice, in the input's order; `unreadable` has path, label and problem.

    Beside path, slice, label, patient and split, the table has the slice's `volume` if it lies in one, its file's
    SHA-256 `digest`, its `record` in the store, and its `mask` file if that was read.
    """

    table: pd.DataFrame
    unreadable: pd.DataFrame
    store: np.ndarray

    def __len__(self) -> int:
        return len(self.table)

    def field(self, name: str, rows: Sequence[int] | np.ndarray | slice = slice(None)) -> np.ndarray:
        """One part of the rows' records."""
        return np.array(self.store[name][self.table["record"].to_numpy()[rows]])

    def pixels(self, rows: Sequence[int] | np.ndarray) -> np.ndarray:
        """Slices (N, size, size) as they are stored."""
        return self.field("pixels", rows)

    def grey(self, rows: Sequence[int] | np.ndarray) -> Tensor:
        """Slices (N, 1, size, size) as the preprocessing gave them."""
        return as_float(torch.from_numpy(self.pixels(rows))[:, None])

    def thumbnails(self) -> np.ndarray:
        return self.field("thumbnail")

    def shows_head(self) -> np.ndarray:
        return self.field("head") >= _LEAST_HEAD

    def rows(self) -> pd.DataFrame:
        """The table, with the reason why a slice is `left_out` of its scan's verdict."""
        return self.table.assign(left_out=np.where(self.shows_head(), "", "no head"))

    def where(self, mask: pd.Series | np.ndarray) -> "SliceSet":
        return replace(self, table=self.table[mask].reset_index(drop=True))


def as_float(stored: Tensor) -> Tensor:
    return stored / 255 if stored.dtype == torch.uint8 else stored


def load_slices(
    entries: Sequence[Entry],
    size: int | Pipeline,
    cache_dir: Path | None = None,
    whole_volumes: bool = False,
    *,
    masks: bool = False,
    absent: str | None = None,
) -> SliceSet:
    """Decode every entry, stretched to `size` or through a pipeline. Unreadable files are listed and left out.

    A volume needs `whole_volumes` or a slice, unless each of its slices' classes is known: it is of the class `absent`,
    or it has a mask, outside which it is.
    """
    by_file: dict[Path, list[Entry]] = defaultdict(list)
    for entry in entries:
        by_file[entry.path].append(entry)
    requests = [_request(same, masks, absent) for same in by_file.values()]
    files, store = decode(requests, size if isinstance(size, Pipeline) else Pipeline.stretch(size), cache_dir)
    starts = accumulate((len(file.numbers) for file in files), initial=0)
    by_path = dict(zip(by_file, zip(requests, files, starts, strict=False), strict=True))

    rows, problems = [], []
    for entry in entries:
        request, file, start = by_path[entry.path]
        whole = bool(entry.series) or (file.depth > 1 and entry.slice is None)
        if whole and not (whole_volumes or entry.label == absent or (absent and request.mask)):
            raise _labelled_volume(entry.path.parent if entry.series else entry.path)
        found = _rows(entry, file, start, request.mask)
        if absent and request.mask and (whole or entry.label_from_mask):
            found = [row if store["area"][row["record"]] else row | {"label": absent} for row in found]
        rows += found
        if not found:
            problem = file.problem or f"has no slice {entry.slice}; its slices are numbered 0 to {file.depth - 1}"
            problems.append((str(entry.path), entry.label, problem))
    if problems and not rows:
        raise CalfuseError(f"No image could be read ({len(problems)} tried): {problems[0][0]} {problems[0][2]}.")
    for path, _, problem in problems:
        logger.warning("Left out: %s %s.", path, problem)
    logger.info("Read %d slices. Unreadable files: %d.", len(rows), len(problems))
    table = pd.DataFrame(rows, columns=_COLUMNS).astype({"slice": "Int64"})
    return SliceSet(table, pd.DataFrame(problems, columns=["path", "label", "problem"]), store)


def _request(entries: list[Entry], masks: bool, absent: str | None) -> Request:
    """What the entries that name one file need of it."""
    first, numbers = entries[0], {None if entry.series else entry.slice for entry in entries}
    named = {entry.mask for entry in entries if entry.mask}
    if len(named) > 1:
        raise CalfuseError(f"{first.path} is given {len(named)} different masks. Join them into one file.")
    may_be_volume = named and None in numbers and file_format(first.path) not in _PICTURES
    mask = named.pop() if named and (masks or (absent and (may_be_volume or first.label_from_mask))) else None
    kept = None if None in numbers else sorted(number for number in numbers if number is not None)
    return Request(first.path, kept, mask, first.series)


def _rows(entry: Entry, file: Decoded, start: int, mask: Path | None) -> list[dict[str, Any]]:
    shared = {
        "path": str(entry.path),
        "label": entry.label,
        "patient": entry.patient or file.patient or public_patient(file.digest),
        "split": entry.split,
        "volume": str(entry.path) if file.depth > 1 else entry.series,
        "digest": file.digest,
        "mask": str(mask or ""),
    }
    return [
        shared | {"slice": number if file.depth > 1 else entry.slice if entry.series else None, "record": record}
        for record, number in enumerate(file.numbers, start)
        if entry.series or entry.slice in (None, number)
    ]


def _labelled_volume(path: Path) -> CalfuseError:
    return CalfuseError(
        f"{path} is a volume with one label, but most slices of a volume do not show its tumor. Give it a mask, or "
        "give a table with the columns path, label and slice, one row for each slice that the label is true of."
    )
