"""One row of the image table, before its file is opened."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from calfuse.scans.formats.dicom_series import find_series
from calfuse.scans.formats.reader import file_format
from calfuse.scans.masks.labels import Labels
from calfuse.scans.scan import Series

SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def split_named(name: str) -> str:
    """The split that a folder or a cell such as `Training Set` means, or nothing."""
    return SPLITS.get(re.sub(r"[\s_-]*(set|data|dataset|images|split)$", "", name.casefold()), "")


@dataclass(frozen=True)
class TableCells:
    """What a table's row says of a scan's study. `guessed` names those of studies.csv's cells that are only guesses.

    `judged` is None where the table leaves the choice to calfuse.
    """

    date: str = ""
    session: str = ""
    sequence: str = ""
    study: str = ""
    judged: bool | None = None
    guessed: tuple[str, ...] = ()


@dataclass(frozen=True)
class Entry:
    """A file, one slice of it, or a DICOM `series` of several files, whose `path` is then their folder.

    `masks` has one file for the whole scan, or one for each file of a series, and `mask_labels` their values that
    count. With `label_from_mask`, the label holds only where the mask is not empty. `case` and `channel` are set where
    a public layout says that the file is one channel of several.
    """

    path: Path
    label: str = ""
    patient: str = ""
    split: str = ""
    slice: int | None = None
    series: Series | None = field(default=None, repr=False)
    masks: tuple[Path | None, ...] = ()
    mask_labels: Labels = ()
    label_from_mask: bool = False
    # For `predict --masks`: whose outline the finding is to have.
    outlined_by: str = ""
    frame: int | None = None
    stated: TableCells = TableCells()
    # Whether a table asks for it to be judged, or why a table or a layout forbids that.
    forced: bool = False
    exclusion: str = ""
    # A guess from its path, and every part of that path that may name someone.
    likely_patient: str = ""
    path_parts: tuple[str, ...] = ()
    # What is left of its name, if that ends in a series number.
    plain_name: str | None = field(default=None, repr=False)
    case: str = ""
    channel: str = ""
    # The table's other columns, as pairs of name and text.
    extra: tuple[tuple[str, str], ...] = ()

    @property
    def files(self) -> tuple[Path, ...]:
        return self.series.files if self.series else (self.path,)

    @property
    def volume(self) -> str:
        """What the slices of this scan, and of no other, have in common."""
        return str(self.files[0]) + ("" if self.frame is None or self.series else f" frame {self.frame}")


def join_series(entries: Sequence[Entry]) -> list[Entry]:
    """One entry for the files of each DICOM series, where the first of them stood."""
    by_path = {entry.path: entry for entry in entries}
    joined: dict[Path, list[Entry]] = {}
    for series in find_series(path for path in by_path if file_format(path) == "dicom"):
        if len(series.files) > 1:
            first, folder = min(series.files), Path(os.path.commonpath(series.files))
            joined |= dict.fromkeys(series.files, [])
            joined[first] = [replace(by_path[first], path=folder, series=series)]
    return [member for entry in entries for member in joined.get(entry.path, [entry])]
