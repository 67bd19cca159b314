"""The image table with its decoded pixels, after the integrity check."""

import dataclasses
import logging
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from calfuse.datasets.cache import decode
from calfuse.datasets.decoding import Decoded, Decoder, Request
from calfuse.datasets.entries import Entry
from calfuse.datasets.patients import UNKNOWN, identify
from calfuse.datasets.tables import encoding_hint
from calfuse.errors import CalfuseError
from calfuse.reading.grid import Grid
from calfuse.reading.kinds import kind_from_name
from calfuse.reading.reader import PICTURES, file_format
from calfuse.transforms.pipeline import Pipeline

logger = logging.getLogger(__name__)

_COLUMNS = ["path", "slice", "label", "patient", "split", "volume", "digest", "record"]
_COLUMNS += ["mask", "frame", "study", "series", "kind", "warning", "plane", "whole", "scan_label", "patient_from"]
# A slice of a volume that fills less of the head's box shows air, or a cap of scalp.
_LEAST_HEAD = 0.05


@dataclass(frozen=True)
class SliceSet:
    """`table` has a row for each slice, in the input's order; `unreadable` has path, label and problem.

    Beside path, slice, label, patient and split, the table has the slice's `volume` if it lies in one, its file's
    SHA-256 `digest`, its `record` in the store, its `mask` file if that was read, and what its file says about itself.
    A volume that was given `whole` has its `scan_label`. The user's own columns follow, named in `extra`.
    """

    table: pd.DataFrame
    unreadable: pd.DataFrame
    store: np.ndarray
    extra: Sequence[str] = ()
    # By volume, for all but DICOM.
    grids: Mapping[str, Grid] = dataclasses.field(default_factory=dict)
    # Holds the volumes' pictures for a report, and is removed with the last set that refers to it.
    scratch: tempfile.TemporaryDirectory[str] | None = None

    @property
    def previews(self) -> Path | None:
        return Path(self.scratch.name) if self.scratch else None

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

    def with_stated_kinds(self) -> "SliceSet":
        """For fitting a model, a table's `sequence` column outranks what a file says of itself."""
        stated = self.table.get("sequence", pd.Series("", self.table.index)).fillna("").map(kind_from_name)
        return replace(self, table=self.table.assign(kind=stated.where(stated != "", self.table["kind"])))

    def with_heads(self) -> "SliceSet":
        """A slice that was named is used whatever it shows. Of a whole volume, those with no head are not."""
        return self.where(self.shows_head() | ~self.table["whole"])

    def rows(self) -> pd.DataFrame:
        """The table, with the reason why a slice is `left_out` of its scan's verdict."""
        return self.table.assign(left_out=np.where(self.shows_head() | ~self.table["whole"], "", "no head"))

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
    thumbnails: bool = True,
    previews: bool = False,
) -> SliceSet:
    """Decode every entry, stretched to `size` or through a pipeline. Unreadable files are listed and left out.

    A volume needs `whole_volumes` or a slice, unless each of its slices' classes is known: it is of the class `absent`,
    or it has a mask, outside which it is.
    """
    by_file: dict[tuple[Path, int | None], list[Entry]] = defaultdict(list)
    for entry in entries:
        by_file[entry.path, entry.frame].append(entry)
    requests = [_request(same, masks, absent) for same in by_file.values()]
    pipeline = size if isinstance(size, Pipeline) else Pipeline.stretch(size)
    scratch = tempfile.TemporaryDirectory(prefix="calfuse-") if previews else None
    decoder = Decoder(
        pipeline, any(request.mask for request in requests), thumbnails, Path(scratch.name) if scratch else None
    )
    files, store = decode(requests, decoder, cache_dir)
    starts = accumulate((len(file.numbers) for file in files), initial=0)
    by_path = dict(zip(by_file, zip(requests, files, starts, strict=False), strict=True))

    rows, problems, grids = [], [], {}
    for entry in entries:
        request, file, start = by_path[entry.path, entry.frame]
        whole = bool(entry.series) or (file.depth > 1 and entry.slice is None)
        if whole and not (whole_volumes or entry.label == absent or (absent and request.mask)):
            raise _labelled_volume(entry.path.parent if entry.series else entry.path)
        found = _rows(entry, file, start, request.mask, whole)
        if absent and request.mask and (whole or entry.label_from_mask):
            found = [row if store["area"][row["record"]] else row | {"label": absent} for row in found]
        rows += found
        if file.grid:
            grids[_volume(entry, file)] = Grid(tuple(file.grid[0]), np.array(file.grid[1]), file.grid[2])
        if not found:
            problem = file.problem or f"has no slice {entry.slice}; its slices are numbered 0 to {file.depth - 1}"
            problems.append((str(entry.path), entry.label, problem, _volume(entry, file)))
    if problems and not rows:
        raise CalfuseError(
            f"No image could be read ({len(problems)} tried): {problems[0][0]} {problems[0][2]}.{_hint(problems[0])}"
        )
    for lost in problems:
        logger.warning("Left out: %s %s.%s", lost[0], lost[2], _hint(lost))
    logger.info("Read %d slices. Unreadable files: %d.", len(rows), len(problems))
    extra = list(dict.fromkeys(name for entry in entries for name, _ in entry.extra if name not in _COLUMNS))
    table = pd.DataFrame(rows, columns=_COLUMNS + extra).astype({"slice": "Int64", "frame": "Int64"})
    _log_sources(table)
    return SliceSet(
        table, pd.DataFrame(problems, columns=["path", "label", "problem", "volume"]), store, extra, grids, scratch
    )


def _log_sources(table: pd.DataFrame) -> None:
    for path, warning in table[table["warning"] != ""][["path", "warning"]].drop_duplicates().itertuples(index=False):
        logger.warning("Warning: %s %s.", path, warning)
    if set(sources := table["patient_from"]) - {UNKNOWN}:
        counted = ", ".join(f"{count:,} from {source}" for source, count in sources.value_counts().items())
        logger.info("The slices' patients: %s.", counted)


def _hint(problem: tuple[str, ...]) -> str:
    return encoding_hint(problem[0]) if problem[2] == "does not exist" else ""


def _volume(entry: Entry, file: Decoded) -> str:
    return (
        str(entry.path) + ("" if entry.frame is None else f" frame {entry.frame}") if file.depth > 1 else entry.series
    )


def _request(entries: list[Entry], masks: bool, absent: str | None) -> Request:
    """What the entries that name one file need of it."""
    first, numbers = entries[0], {None if entry.series else entry.slice for entry in entries}
    named = {entry.mask for entry in entries if entry.mask}
    if len(named) > 1:
        raise CalfuseError(f"{first.path} is given {len(named)} different masks. Join them into one file.")
    may_be_volume = named and None in numbers and file_format(first.path) not in PICTURES
    mask = named.pop() if named and (masks or (absent and (may_be_volume or first.label_from_mask))) else None
    kept = None if None in numbers else sorted(number for number in numbers if number is not None)
    return Request(first.path, kept, mask, first.series, first.frame)


def _rows(entry: Entry, file: Decoded, start: int, mask: Path | None, whole: bool) -> list[dict[str, Any]]:
    patient, source = identify(entry.patient, file.patient, file.digest, entry.patient_folder, file.study)
    shared: dict[str, Any] = dict(entry.extra) | {
        name: getattr(file, name) for name in ("digest", "study", "series", "kind", "warning", "plane")
    }
    shared |= {name: getattr(entry, name) for name in ("label", "split", "frame")}
    shared |= {"path": str(entry.path), "volume": _volume(entry, file), "mask": str(mask or "")}
    shared |= {"patient": patient, "patient_from": source, "whole": whole, "scan_label": entry.label * whole}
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
