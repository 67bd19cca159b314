"""The image table with its decoded pixels."""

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

from calfuse.datasets.decoding import DecodedScan, Decoder, Request, decode
from calfuse.errors import CalfuseError
from calfuse.scans.catalog.classes import absent_among
from calfuse.scans.catalog.entries import Entry
from calfuse.scans.catalog.identity import Fact, patient_of
from calfuse.scans.catalog.sources import check_some_read, log_unreadable
from calfuse.scans.catalog.studies import Study
from calfuse.scans.formats.reader import PICTURES, file_format
from calfuse.scans.preprocessing.pipeline import Pipeline
from calfuse.scans.scan import Metadata
from calfuse.scans.sequences import sequence_from_name

logger = logging.getLogger(__name__)

_COLUMNS = ["path", "slice", "label", "patient", "split", "volume", "digest", "record", "mask", "frame", "_sequence"]
_COLUMNS += ["whole", "entry", "patient_from"]


@dataclass(frozen=True)
class SliceSet:
    """`table` has a row for each slice, in the input's order; `unreadable` has path, label and problem.

    Beside path, slice, label, patient and split, the table has the slice's `volume` if it lies in one, its file's
    SHA-256 `digest`, its `record` in the store, its `mask` file if that was read, its `_sequence`, and the position of
    the `entry` that named it. The user's own columns follow, named in `extra`.
    """

    table: pd.DataFrame
    unreadable: pd.DataFrame
    store: np.ndarray
    extra: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.table)

    def field(self, name: str, rows: Sequence[int] | np.ndarray | slice = slice(None)) -> np.ndarray:
        """One part of the rows' records."""
        return np.array(self.store[name][self.table["record"].to_numpy(int)[rows]])

    def pixels(self, rows: Sequence[int] | np.ndarray) -> np.ndarray:
        """Slices (N, size, size) as they are stored."""
        return self.field("pixels", rows)

    def grey(self, rows: Sequence[int] | np.ndarray) -> Tensor:
        """Slices (N, 1, size, size) as the preprocessing gave them."""
        return as_float(torch.from_numpy(self.pixels(rows))[:, None])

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
    two_maps: bool = False,
    absent: str | None = None,
) -> SliceSet:
    """Decode every entry, stretched to `size` or through a pipeline. Unreadable files are listed and left out.

    A volume needs `whole_volumes` or a slice, unless each of its slices' classes is known: it is of the class `absent`,
    or it has a mask, outside which it is. It is an error that none can be read.
    """
    absent = absent and absent_among({entry.label for entry in entries}, absent)
    by_scan: dict[object, list[Entry]] = defaultdict(list)
    for entry in entries:
        by_scan[entry.files, entry.frame].append(entry)
    requests = [_request(same, masks, absent) for same in by_scan.values()]
    pipeline = size if isinstance(size, Pipeline) else Pipeline.stretch(size)
    files, store = decode(requests, Decoder(pipeline, any(one.masks for one in requests), two_maps), cache_dir)
    starts = accumulate((len(file.numbers) for file in files), initial=0)
    decoded = dict(zip(by_scan, zip(requests, files, starts, strict=False), strict=True))

    rows, problems = [], []
    for position, entry in enumerate(entries):
        request, file, start = decoded[entry.files, entry.frame]
        whole = file.depth > 1 and entry.slice is None
        if whole and not whole_volumes:
            check_labelled_volume(entry, absent)
        found = _rows(entry, file, start, request, {"whole": whole, "entry": position})
        if absent and request.masks and (whole or entry.label_from_mask):
            found = [row if store["area"][row["record"]] else row | {"label": absent} for row in found]
        rows += found
        lacking = {str(entry.path): f"has no slice {entry.slice}; its slices are numbered 0 to {file.depth - 1}"}
        problems += [(path, entry.label, why) for path, why in (file.problems or ({} if found else lacking)).items()]
    unreadable = pd.DataFrame(problems, columns=["path", "label", "problem"])
    if not rows:
        check_some_read(dict(unreadable[["path", "problem"]].to_numpy()))
    extra = list(dict.fromkeys(name for entry in entries for name, _ in entry.extra))
    table = pd.DataFrame(rows, columns=_COLUMNS + extra).astype({"slice": "Int64", "frame": "Int64", "whole": bool})
    _log(table, unreadable, {one.entry.path: file.warning for one, file in zip(requests, files, strict=True)})
    return SliceSet(table, unreadable, store, extra)


def for_fitting(slices: SliceSet) -> SliceSet:
    """Without the air of whole volumes."""
    return slices.where(slices.field("shows_head") | ~slices.table["whole"])


def check_labelled_volume(entry: Entry, absent: str | None) -> None:
    if not absent or (entry.label != absent and not entry.masks):
        raise CalfuseError(
            f"{entry.path} is a volume with one label, but most slices of a volume do not show its tumor. Give it a "
            "mask, or give a table with the columns path, label and slice, one row for each slice that the label is "
            "true of."
        )


def check_labelled(studies: Sequence[Study], absent: str | None) -> None:
    for one in (one for study in studies for one in study.acquisitions if one.series and not one.is_slice):
        check_labelled_volume(one.entry, absent)


def _log(table: pd.DataFrame, unreadable: pd.DataFrame, warnings: dict[Path, str]) -> None:
    log_unreadable(dict(unreadable[["path", "problem"]].to_numpy()))
    logger.info("Read %d slices. Unreadable files: %d.", len(table), len(unreadable))
    for path, warning in warnings.items():
        if warning:
            logger.warning("Warning: %s %s.", path, warning)
    if set(sources := table["patient_from"]) - {Fact().source}:
        counted = ", ".join(f"{count:,} from {source}" for source, count in sources.value_counts().items())
        logger.info("The slices' patients: %s.", counted)


def _request(entries: list[Entry], masks: bool, absent: str | None) -> Request:
    """What the entries that name one scan need of it."""
    first, numbers = entries[0], {entry.slice for entry in entries}
    named = {entry.masks for entry in entries if entry.masks}
    if len(named) > 1:
        raise CalfuseError(f"{first.path} is given {len(named)} different masks. Join them into one file.")
    may_be_volume = named and None in numbers and file_format(first.path) not in PICTURES
    needed = named and (masks or (absent and (may_be_volume or first.label_from_mask)))
    kept = None if None in numbers else sorted(number for number in numbers if number is not None)
    stated = absent and kept is None and first.label != absent and not first.label_from_mask
    return Request(first, kept, named.pop() if needed else (), first.label if stated else "")


def _rows(entry: Entry, file: DecodedScan, start: int, request: Request, more: dict[str, Any]) -> list[dict[str, Any]]:
    shared = dict(entry.extra) | more | {name: getattr(entry, name) for name in ("label", "split", "frame")}
    sequence = sequence_from_name(entry.stated.sequence) or sequence_from_name(entry.channel) or file.sequence
    shared |= {"volume": entry.volume if file.depth > 1 else "", "_sequence": sequence}
    rows = []
    for record, (number, digest) in enumerate(zip(file.numbers, file.digests, strict=True), start):
        if entry.slice in (None, number):
            patient = patient_of(entry, Metadata(file.patient, file.study), digest)
            mask = request.masks[number if len(request.masks) > 1 else 0] if request.masks else None
            row = {"path": str(entry.files[number] if entry.series else entry.path), "mask": str(mask or "")}
            row |= {"patient": patient.value, "patient_from": patient.source, "digest": digest}
            rows.append(shared | row | {"slice": number if file.depth > 1 else None, "record": record})
    return rows
