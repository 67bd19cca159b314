"""Which DICOM files make one volume, from their headers alone."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pydicom

from calfuse.reading.dicom import frame_axes, frame_height

# Images of one series that differ in any of these belong to different volumes.
_SAME = ("SeriesInstanceUID", "Rows", "Columns", "EchoNumbers", "EchoTime", "TemporalPositionIdentifier", "ImageType")


@dataclass(frozen=True)
class _File:
    path: Path
    uid: str
    volume: tuple[str, ...]
    normal: np.ndarray | None
    height: float | None
    instance: int


def find_series(paths: Iterable[Path]) -> list[list[Path]]:
    """Group single-frame files into volumes, each in order of position. Other files and second copies are left out."""
    seen, volumes = set(), defaultdict(list)
    for file in filter(None, map(_header, paths)):
        if (file.volume, file.uid, file.height) not in seen:
            seen.add((file.volume, file.uid, file.height))
            volumes[file.volume].append(file)
    stacks = [stack for files in volumes.values() for plane in _by_plane(files) for stack in _by_time(plane)]
    return [
        [file.path for file in sorted(stack, key=lambda file: (file.height or 0.0, file.instance))] for stack in stacks
    ]


def has_gap(paths: Iterable[Path]) -> bool:
    """Whether one step between these slices is far longer than the others, as where a file is missing."""
    steps = np.diff(sorted(file.height for file in filter(None, map(_header, paths)) if file.height is not None))
    return len(steps) > 1 and bool(steps.max() > 1.7 * steps.min())


def is_damaged(path: Path) -> bool:
    """Whether a file may be a slice whose header is lost, and not a report or another sound DICOM object."""
    try:
        header = pydicom.dcmread(path, stop_before_pixels=True, force=True)
        return "Rows" not in header and ("SOPClassUID" not in header or "Image" in header.SOPClassUID.name)
    except Exception:  # pydicom fails in many ways on a damaged file.
        return True


def _header(path: Path) -> _File | None:
    try:
        header = pydicom.dcmread(path, stop_before_pixels=True, force=True)
        if "Rows" not in header or int(header.get("NumberOfFrames") or 1) > 1:
            return None
        volume = (str(path.parent), *(str(header.get(name)) for name in _SAME))
        axes = frame_axes(header, 0)
        uid, instance = str(header.get("SOPInstanceUID") or path), int(header.get("InstanceNumber") or 0)
        return _File(path, uid, volume, axes and np.cross(*axes), frame_height(header, 0), instance)
    except Exception:  # Decoding the file fails the same way, and reports it.
        return None


def _by_plane(files: list[_File]) -> list[list[_File]]:
    """A localizer inside a series lies in another plane."""
    planes: list[list[_File]] = []
    for file in files:
        if same := next((plane for plane in planes if _parallel(plane[0].normal, file.normal)), None):
            same.append(file)
        else:
            planes.append([file])
    return planes


def _parallel(one: np.ndarray | None, other: np.ndarray | None) -> bool:
    return one is other if one is None or other is None else abs(one @ other) > 0.999


def _by_time(files: list[_File]) -> list[list[_File]]:
    """Where positions repeat, the first image at each makes the first volume, and so on."""
    visits: Counter[float | None] = Counter()
    stacks = defaultdict(list)
    for file in sorted(files, key=lambda file: (file.instance, file.path)):
        stacks[visits[file.height]].append(file)
        visits[file.height] += file.height is not None
    return list(stacks.values())
