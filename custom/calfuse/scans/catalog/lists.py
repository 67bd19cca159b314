"""Images named in a table or a Decathlon-style JSON list."""

import functools
import json
import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from calfuse.errors import CalfuseError, explained
from calfuse.scans.catalog.classes import whole_number
from calfuse.scans.catalog.columns import own_cells, patient_column
from calfuse.scans.catalog.dates import as_date, readings
from calfuse.scans.catalog.entries import SPLITS, Entry, TableCells, split_named
from calfuse.scans.catalog.folders import files_in
from calfuse.scans.catalog.studies_table import COLUMNS, SELECTORS, with_listed_cells
from calfuse.scans.formats.dicom_series import GAP, is_damaged
from calfuse.scans.formats.reader import file_format
from calfuse.scans.formats.sidecars import stem
from calfuse.scans.masks.labels import MEANINGS, Labels
from calfuse.scans.scan import Series
from calfuse.scans.tables import check_bytes, column_key, read_table

logger = logging.getLogger(__name__)

Line = Mapping[str, str]
_OPTIONAL = ["label", "patient", "slice", "split", "mask", "mask_labels", "frame"]
_LISTED = [*COLUMNS, *SELECTORS]
_LISTED_BY_KEY = {column_key(name): name for name in _LISTED}
# A user's own columns that also say something of the study, by the names that they go by.
_STATING = {"date": ("date", "studydate", "scandate"), "session": ("session",), "sequence": ("sequence",)}
IN_CONFIG = "The data set's `data`"


def listed_files(source: Path, labelled: bool, encoding: str | None = None) -> list[Entry]:
    """The entries of a table or list. Relative paths start at its folder."""
    if source.suffix.lower() == ".json":
        rows = _decathlon_rows(source)
    else:
        table = read_table(source, ["path", "label"] if labelled else ["path"], _OPTIONAL, encoding)
        if "judged" in map(column_key, table):
            table = table.rename(columns=lambda name: _LISTED_BY_KEY.get(column_key(name), name))
        elif "patient" in table:
            table["patient"] = patient_column(table["patient"], source)
        rows = {f"line {line}": row for line, row in table.to_dict("index").items()}
    return _from_rows(rows, source, source.parent, labelled)


def listed_items(sections: Mapping[str, object], base: Path) -> list[Entry]:
    """The entries of MONAI data lists that a config holds, by split. Relative paths start at `base`."""
    if not all(isinstance(items, list) for items in sections.values()):
        raise CalfuseError('A data set\'s `data` must be a list, such as [{"image": "a.png", "label": "glioma"}].')
    return _from_rows(_item_rows(sections, IN_CONFIG, base), IN_CONFIG, base, False)


def _from_rows(rows: Mapping[str, Line], source: Path | str, base: Path, labelled: bool) -> list[Entry]:
    list_folder = functools.cache(_Folder)
    entries = []
    for place, row in rows.items():
        with explained(f"{source}, {place}:"):
            entries += _entries(row, base, labelled, list_folder)
    return _with_dates(entries, source)


def _with_dates(entries: list[Entry], source: Path | str) -> list[Entry]:
    """A column's dates are read together, since one such as 2/14/2020 shows how to read the others."""
    cells = {entry.stated.date for entry in entries}
    if len(found := readings(cells)) == 1:
        dates = (found[0].get(entry.stated.date, entry.stated.date) for entry in entries)
        return [replace(one, stated=replace(one.stated, date=date)) for one, date in zip(entries, dates, strict=True)]
    example = min(cell for cell in cells if re.search(r"\d", cell) and not as_date(cell))
    cause = "may start with the day or with the month" if found else "is not written as the others are, or is no date"
    problem = f"{source} has the date {example!r}, which {cause}."
    if any(entry.stated.judged is not None for entry in entries):
        raise CalfuseError(f"{problem} Write dates as 2024-01-31.")
    logger.warning("Warning: %s Visits are ordered only by dates such as 2024-01-31.", problem)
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


def _entries(row: Line, base: Path, labelled: bool, list_folder: Callable[[Path], "_Folder"]) -> list[Entry]:
    if not row["path"]:
        raise CalfuseError("the path is empty.")
    if labelled and not row.get("label"):
        raise CalfuseError("the label is empty. Fill it in or remove the row.")
    split, index = row.get("split", ""), _number(row, "slice")
    if split and not split_named(split):
        raise CalfuseError(f"split is {split!r}; expected train, validation or test.")
    path = locate(row["path"], base)
    if path.is_relative_to(base) and not os.path.exists(path) and not re.fullmatch(r"\.[A-Za-z]\w{0,4}", path.suffix):
        path = list_folder(base).by_id(whole_number(path.name), path)
    entry = Entry(path, row.get("label", ""), whole_number(row.get("patient", "")), split_named(split), index)
    used = ["path", "image", *_OPTIONAL, *(_LISTED if "judged" in row else ())]
    entry = replace(entry, frame=_number(row, "frame"), stated=_stated(row), extra=own_cells(row, used))
    if "judged" in row:
        entry = with_listed_cells(entry, row)
    if row.get("mask"):
        entry = replace(entry, masks=(locate(row["mask"], base),), mask_labels=labels_in(row))
    if os.path.isdir(entry.path) and (first := row.get("first_file") if "judged" in row else ""):
        file = locate(first, entry.path)
        series = list_folder(entry.path).series_of(file)
        return [replace(entry, series=series) if series else replace(entry, path=file)]
    if os.path.isdir(entry.path) and not entry.exclusion:
        return _folder_entries(entry, list_folder(entry.path))
    if index is not None and file_format(entry.path) == "dicom" and list_folder(entry.path.parent).series_of(path):
        return [replace(entry, slice=None)]  # Our own tables name a slice of a series by both its file and its number.
    return [entry]


def _stated(row: Line) -> TableCells:
    cells = {column_key(name): text for name, text in row.items()}
    found = {fact: next(filter(None, map(cells.get, names)), "") for fact, names in _STATING.items()}
    return TableCells(whole_number(found["date"]), whole_number(found["session"]), found["sequence"])


def _number(row: Line, column: str) -> int | None:
    """14, 14.0 or 1.4e+01. Three decimals could be thousands, so 1,000 is refused."""
    if not (text := row.get(column, "")):
        return None
    number = text.replace(",", ".")
    if not re.fullmatch(r"\d{1,9}(\.0{1,2})?|\d(\.\d+)?[eE]\+?0?\d", number) or not float(number).is_integer():
        raise CalfuseError(f"{column} is {text!r}; expected a whole number, counting from 0.")
    return int(float(number))


def labels_in(row: Line) -> Labels:
    """1 4 or 1;4 is the safe way to write them, since a spreadsheet may take 1,4 for a decimal."""
    text = whole_number(row.get("mask_labels", ""))
    if text.casefold() in MEANINGS:
        return text.casefold()
    values = re.split(r"[\s,;]+", text) if text else []
    if not all(re.fullmatch(r"[1-9]\d{0,4}", value) for value in values):
        raise CalfuseError(f"mask_labels is {text!r}; expected values such as 1 4, or one of {', '.join(MEANINGS)}.")
    return tuple(map(int, values))


def _folder_entries(entry: Entry, folder: "_Folder") -> list[Entry]:
    if entry.slice is None:
        files = [replace(entry, path=file.path, series=file.series, exclusion=file.exclusion) for file in folder.files]
        return files or [entry]
    series = [file for file in folder.files if file.series]
    if series and folder.doubt:
        raise CalfuseError(
            f"slice {entry.slice} of {entry.path} cannot be counted to, as {folder.doubt}. Name the file."
        )
    scans = series or folder.files
    if len(scans) != 1 or entry.slice >= len(scans[0].files):
        raise CalfuseError(f"{entry.path} does not hold one DICOM series with a slice {entry.slice}. Name the file.")
    return [replace(entry, path=scans[0].files[entry.slice], slice=None)]


class _Folder:
    """A folder that rows name, listed once."""

    def __init__(self, path: Path) -> None:
        self.files = files_in(path)

    def series_of(self, file: Path) -> Series | None:
        return next((one.series for one in self.files if file in one.files), None)

    def by_id(self, name: str, missing: Path) -> Path:
        """The one file below it that has this name before its ending, or else the `missing` path."""
        found = [path for path in self._by_stem.get(name, ()) if path.is_relative_to(missing.parent)]
        if len(found) > 1:
            raise CalfuseError(f"{name} could be {found[0]} or {found[1]}. Give the file's whole path.")
        return found[0] if found else missing

    @functools.cached_property
    def _by_stem(self) -> dict[str, list[Path]]:
        paths = defaultdict(list)
        for file in self.files:
            paths[stem(file.path)].append(file.path)
        return paths

    @functools.cached_property
    def doubt(self) -> str:
        """Why a slice's number may not lead to the image that was meant."""
        loose = [file.path for file in self.files if not file.series and file_format(file.path) in (None, "dicom")]
        if damaged := next(filter(is_damaged, loose), None):
            return f"{damaged.name} is damaged"
        gaps = [file for file in self.files if file.series and file.series.metadata.warning.startswith(GAP)]
        return "a slice is missing" if gaps else ""


def _decathlon_rows(source: Path) -> dict[str, Line]:
    check_bytes(source, source.stat().st_size)
    try:
        content = json.loads(source.read_bytes())
    except ValueError as error:
        raise CalfuseError(f"{source} is not valid JSON: {error}.") from error
    return _item_rows(content if isinstance(content, dict) else {"": content}, source, source.parent)


def _item_rows(sections: Mapping[str, Any], source: Path | str, base: Path) -> dict[str, Line]:
    names = sections.get("labels") or {}
    pairs = names.items() if isinstance(names, dict) else enumerate(names)
    names = {str(key): str(name or "") for key, name in pairs}
    rows: dict[str, Line] = {}
    for section, items in sections.items():
        if isinstance(items, list) and section.casefold() in ("", *SPLITS):
            for position, item in enumerate(items, 1):
                fields = item if isinstance(item, dict) else {"image": item}
                row = {key: str(value).strip() for key, value in fields.items() if value is not None}
                row |= {"path": row.get("image", row.get("path", "")), "split": section or row.get("split", "")}
                if file_format(base / row.get("label", "")):  # In a segmentation task, the label is a mask.
                    row["mask"] = row.pop("label")
                place, label = f"{section} item {position}".strip(), whole_number(row.get("label", ""))
                if names and label and not names.get(label) and label not in names.values():
                    raise CalfuseError(f'{source}, {place}: "labels" gives no name for the label {label}.')
                rows[place] = row | {"label": names.get(label, label)}
    if not rows:
        raise CalfuseError(f'{source} lists no images. Expected {{"training": [{{"image": ..., "label": ...}}]}}.')
    return rows
