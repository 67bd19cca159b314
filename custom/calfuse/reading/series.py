"""Which DICOM files make one volume, from their headers alone."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

import pydicom

from calfuse.errors import CalfuseError
from calfuse.reading.dicom import Header, read_header
from calfuse.reading.failures import explained
from calfuse.reading.orientation import by_plane, parallel
from calfuse.reading.scan import Series
from calfuse.reading.stacking import stack_files

Stack = list[Header]


def find_series(paths: Iterable[Path]) -> list[Series]:
    """Group single-frame files into volumes. Other files, and second copies in one folder, are left out."""
    volumes: dict[tuple[str, ...], dict[Path, dict[object, Header]]] = defaultdict(lambda: defaultdict(dict))
    for header in filter(None, map(_single_frame, paths)):
        volumes[header.volume][header.path.parent].setdefault((header.uid, header.height()), header)
    stacks = []
    for folders in volumes.values():
        parts = [
            part for files in folders.values() for plane in _by_plane([*files.values()]) for part in _by_time(plane)
        ]
        stacks += _joined(parts)
    return [stack_files(sorted(stack, key=lambda one: (one.height() or 0.0, one.instance))) for stack in stacks]


def is_damaged(path: Path) -> bool:
    """Whether a file may be a slice whose header is lost, and not a report or another sound DICOM object."""
    try:
        header = pydicom.dcmread(path, stop_before_pixels=True, force=True)
        return "Rows" not in header and ("SOPClassUID" not in header or "Image" in header.SOPClassUID.name)
    except Exception:  # pydicom fails in many ways on a damaged file.
        return True


def _single_frame(path: Path) -> Header | None:
    try:
        with explained():
            header = read_header(path)
    except CalfuseError:  # Reading the file alone fails the same way, and reports it.
        return None
    return header if len(header.positions) == 1 else None


def _by_plane(files: Stack) -> list[Stack]:
    return [[files[index] for index in plane] for plane in by_plane([file.axes for file in files])]


def _by_time(files: Stack) -> list[Stack]:
    """Where positions repeat, the first image at each makes the first volume, and so on."""
    visits: Counter[float | None] = Counter()
    stacks = defaultdict(list)
    for file in sorted(files, key=lambda file: (file.instance, file.path)):
        stacks[visits[file.height()]].append(file)
        visits[file.height()] += file.height() is not None
    return list(stacks.values())


def _joined(parts: list[Stack]) -> list[Stack]:
    """A series may be spread over folders. Parts join where they add slices, and never put two images in one place."""
    wholes: list[dict[float | None, Header]] = []
    unplaced = [part for part in parts if any(file.height() is None for file in part)]
    for part in (part for part in parts if part not in unplaced):
        files = {file.height(): file for file in part}
        if whole := next((whole for whole in wholes if _completes(files, whole)), None):
            whole |= files
        else:
            wholes.append(files)
    return [list(whole.values()) for whole in wholes] + unplaced


def _completes(part: dict[float | None, Header], whole: dict[float | None, Header]) -> bool:
    ours, theirs = next(iter(part.values())), next(iter(whole.values()))
    shared = part.keys() & whole.keys()
    same_images = all(part[height].uid == whole[height].uid for height in shared)
    return bool(ours.metadata.study) and parallel(ours.axes, theirs.axes) and same_images and len(shared) < len(part)
