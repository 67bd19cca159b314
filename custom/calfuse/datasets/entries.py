"""One row of the image table, before its file is opened."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from calfuse.reading.dicom import find_series
from calfuse.reading.reader import file_format

SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}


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
