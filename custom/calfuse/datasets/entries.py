"""One row of the image table, before its file is opened."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from calfuse.reading.reader import file_format
from calfuse.reading.series import find_series

SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def split_named(name: str) -> str:
    """The split that a folder or a cell such as `Training Set` means, or nothing."""
    return SPLITS.get(re.sub(r"[\s_-]*(set|data|dataset|images|split)$", "", name.casefold()), "")


@dataclass(frozen=True)
class Entry:
    """A file, or one slice of it. `series` names the DICOM series of a file that is itself one slice of a volume.

    With `label_from_mask`, the label holds only where the mask is not empty.
    """

    path: Path
    label: str = ""
    patient: str = ""
    split: str = ""
    slice: int | None = None
    series: str = ""
    mask: Path | None = None
    label_from_mask: bool = False
    frame: int | None = None
    patient_folder: str = ""
    # The table's other columns, as pairs of name and text.
    extra: tuple[tuple[str, str], ...] = ()


def number_series(entries: Sequence[Entry]) -> list[Entry]:
    """Number the files of each DICOM series by position, and list them together where the first one stood."""
    by_path = {entry.path: entry for entry in entries}
    members: dict[Path, list[Entry]] = {}
    for files in find_series(path for path in by_path if file_format(path) == "dicom"):
        if len(files) > 1:
            members |= dict.fromkeys(files, [])
            series = str(files[0])
            members[min(files)] = [replace(by_path[file], slice=k, series=series) for k, file in enumerate(files)]
    return [member for entry in entries for member in members.get(entry.path, [entry])]
