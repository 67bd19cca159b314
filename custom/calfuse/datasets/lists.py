"""Images named in a table or a Decathlon-style JSON list."""

import functools
import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from calfuse.datasets.entries import SPLITS, Entry
from calfuse.datasets.folders import files_in
from calfuse.datasets.tables import MAX_TABLE_BYTES, read_table
from calfuse.errors import CalfuseError
from calfuse.reading.reader import file_format

Row = Mapping[str, str]
_OPTIONAL = ["label", "patient", "slice", "split", "mask"]


def listed_files(source: Path, labelled: bool) -> list[Entry]:
    """The entries of a table or list. Relative paths start at its folder."""
    if source.suffix.lower() == ".json":
        rows = _decathlon_rows(source)
    else:
        table = read_table(source, ["path", "label"] if labelled else ["path"], _OPTIONAL)
        rows = {f"line {line}": dict(row) for line, row in table.iterrows()}
    list_folder = functools.cache(files_in)
    entries = []
    for place, row in rows.items():
        try:
            entries += _entries(row, source.parent, labelled, list_folder)
        except CalfuseError as error:
            raise CalfuseError(f"{source}, {place}: {error}") from None
    return entries


def locate(text: str, base: Path) -> Path:
    """A table's path on this machine. One from a Windows drive is sought by its ever shorter tails under `base`."""
    if "\0" in text or len(text) > 4096:
        raise CalfuseError("the path cell does not hold a path.")
    if not os.path.exists(base / text):
        text = os.path.expanduser(text.replace("\\", "/"))
    if os.name != "nt" and re.match(r"[A-Za-z]:/|//", text):
        parts = text.split("/")[1:]
        # A bare file name could be another image's, unless the path had no folder to begin with.
        tails = (base.joinpath(*parts[start:]) for start in range(len(parts) - (len(parts) > 1)))
        beside = base / parts[-1] if len(parts) > 1 and parts[-2].casefold() == base.name.casefold() else Path(text)
        return next((tail for tail in tails if os.path.exists(tail)), beside)
    return Path(os.path.abspath(base / text))


def _entries(row: Row, base: Path, labelled: bool, list_folder: Callable[[Path], list[Entry]]) -> list[Entry]:
    if not row["path"]:
        raise CalfuseError("the path is empty.")
    if labelled and not row.get("label"):
        raise CalfuseError("the label is empty. Fill it in or remove the row.")
    split, index = row.get("split", "").casefold(), _slice_number(row.get("slice", ""))
    if split and split not in SPLITS:
        raise CalfuseError(f"split is {split!r}; expected train, validation or test.")
    entry = Entry(locate(row["path"], base), row.get("label", ""), row.get("patient", ""), SPLITS.get(split, ""), index)
    if row.get("mask"):
        entry = replace(entry, mask=locate(row["mask"], base))
    if os.path.isdir(entry.path):
        return _folder_entries(entry, list_folder(entry.path))
    if index is not None and file_format(entry.path) == "dicom":
        # Our own tables name a slice of a series by both its file and its number.
        return [replace(entry, slice=None)] if _is_slice_of_series(entry, list_folder(entry.path.parent)) else [entry]
    return [entry]


def _slice_number(text: str) -> int | None:
    """14, 14.0 or 1.4e+01. Three decimals could be thousands, so 1,000 is refused."""
    if not text:
        return None
    number = text.replace(",", ".")
    if not re.fullmatch(r"\d{1,9}(\.0{1,2})?|\d(\.\d+)?[eE]\+?0?\d", number) or not float(number).is_integer():
        raise CalfuseError(f"slice is {text!r}; expected a whole number, counting from 0.")
    return int(float(number))


def _is_slice_of_series(entry: Entry, siblings: list[Entry]) -> bool:
    return any(sibling.path == entry.path and sibling.slice == entry.slice for sibling in siblings)


def _folder_entries(entry: Entry, files: list[Entry]) -> list[Entry]:
    if entry.slice is None:
        return [replace(entry, path=file.path, slice=file.slice, series=file.series) for file in files] or [entry]
    series = {file.series for file in files} - {""}
    matches = [file for file in files if (file.slice if series else 0) == entry.slice]
    if len(series) > 1 or len(matches) != 1:
        raise CalfuseError(f"{entry.path} does not hold one DICOM series with a slice {entry.slice}. Name the file.")
    return [replace(entry, path=matches[0].path, slice=None)]


def _decathlon_rows(source: Path) -> dict[str, Row]:
    if source.stat().st_size > MAX_TABLE_BYTES:
        raise CalfuseError(f"{source} is past the limit of {MAX_TABLE_BYTES // 10**6} MB a list. Split it.")
    try:
        content = json.loads(source.read_bytes())
    except ValueError as error:
        raise CalfuseError(f"{source} is not valid JSON: {error}.") from error
    sections = content if isinstance(content, dict) else {"": content}
    names = sections.get("labels") or {}
    names = {str(key): str(name) for key, name in (names.items() if isinstance(names, dict) else enumerate(names))}
    rows: dict[str, Row] = {}
    for section, items in sections.items():
        if isinstance(items, list) and section.casefold() in ("", *SPLITS):
            for position, item in enumerate(items, 1):
                fields = item if isinstance(item, dict) else {"image": item}
                row = {key: str(value).strip() for key, value in fields.items() if value is not None}
                row |= {"path": row.get("image", row.get("path", "")), "split": section or row.get("split", "")}
                if file_format(source.parent / row.get("label", "")):  # In a segmentation task, the label is a mask.
                    row["mask"] = row.pop("label")
                row["label"] = names.get(row.get("label", ""), row.get("label", ""))
                rows[f"{section} item {position}".strip()] = row
    if not rows:
        raise CalfuseError(f'{source} lists no images. Expected {{"training": [{{"image": ..., "label": ...}}]}}.')
    return rows
