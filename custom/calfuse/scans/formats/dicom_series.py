"""Which DICOM files make one volume, and how their frames are stacked on an even grid."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pydicom

from calfuse.errors import CalfuseError, explain_read_errors
from calfuse.scans.formats.dicom import Header, read_frames, read_header
from calfuse.scans.grid import FROM_LPS, Grid, by_plane, parallel, slice_normal
from calfuse.scans.scan import Metadata, Scan, Series, Source, check_grid, chosen_frame, without_padding
from calfuse.scans.sequences import MOSAIC, REPEATED

Stack = list[Header]

GAP = "has a gap"
_AXIAL = np.array([0.0, 1.0, 0.0]), np.array([1.0, 0.0, 0.0])


def find_series(paths: Iterable[Path]) -> list[Series]:
    """Group files into volumes. A file that holds a whole one, and a second copy in one folder, is left out."""
    headers = list(filter(None, map(_readable_header, paths)))
    volumes: dict[tuple[str, ...], dict[Path, dict[object, Header]]] = defaultdict(lambda: defaultdict(dict))
    for header in (one for one in headers if len(one.positions) == 1):
        volumes[header.volume][header.path.parent].setdefault((header.uid, header.height), header)
    stacks = []
    for folders in volumes.values():
        planes = [plane for files in folders.values() for plane in _by_plane([*files.values()])]
        stacks += _joined([part for plane in planes for part in _by_time(plane)])
    repeats = defaultdict(list)
    for stack in map(_by_height, stacks):
        repeats[stack[0].volume[:-1], stack[0].path.parent, stack[0].height].append(stack)
    series = [one for own in repeats.values() for one in _volumes_of(own)]
    return series + _concatenations([one for one in headers if len(one.positions) > 1])


def _volumes_of(repeats: list[Stack]) -> list[Series]:
    """Two volumes in one place may be before and after contrast. More are a time series, and stay one row."""
    if len(repeats) <= 2:
        return list(map(_series, repeats))
    first, files = _series(repeats[0]), tuple(one.path for stack in repeats for one in stack)
    sequence = MOSAIC if first.metadata.sequence == MOSAIC else REPEATED
    metadata = replace(first.metadata, sequence=sequence, sequence_by_name=False)
    return [replace(first, files=files, metadata=metadata, read=partial(_refuse, len(repeats)), frames=len(repeats))]


def _refuse(volumes: int) -> Scan:
    raise CalfuseError(f"holds {volumes} volumes in one place. Convert it with dcm2niix, and choose one with --frame")


def is_damaged(path: Path) -> bool:
    """Whether a file may be a slice whose header is lost, and not a report or another sound DICOM object."""
    try:
        header = pydicom.dcmread(path, stop_before_pixels=True, force=True)
        return "Rows" not in header and ("SOPClassUID" not in header or "Image" in header.SOPClassUID.name)
    except Exception:  # pydicom fails in many ways on a damaged file.
        return True


def _readable_header(path: Path) -> Header | None:
    try:
        return read_header(path)
    except Exception:  # Reading the file alone fails the same way, and reports it.
        return None


def _concatenations(headers: Sequence[Header]) -> list[Series]:
    """Multi-frame files of one series and one folder make one volume, if no two of their frames share a place."""
    groups, found = defaultdict(list), []
    for header in headers:
        groups[header.volume, header.path.parent].append(header)
    for files in (files for group in groups.values() for files in _by_plane(group) if len(files) > 1):
        frames = [frame for one in files for frame in _frames(one)]
        if len({frame.height for frame in frames} - {None}) == len(frames):
            found.append(_series(_by_height(frames)))
    return found


def _frames(header: Header) -> Stack:
    return [replace(header, frame=frame) for frame in header.in_plane]


def _by_height(stack: Stack) -> Stack:
    return sorted(stack, key=lambda one: (one.height or 0.0, one.instance))


def _by_plane(files: Stack) -> list[Stack]:
    return [[files[index] for index in plane] for plane in by_plane([file.axes for file in files])]


def _by_time(files: Stack) -> list[Stack]:
    """Where positions repeat, the first image at each makes the first volume, and so on."""
    visits: Counter[float | None] = Counter()
    stacks = defaultdict(list)
    for file in sorted(files, key=lambda file: (file.instance, file.path)):
        stacks[visits[file.height]].append(file)
        visits[file.height] += file.height is not None
    return list(stacks.values())


def _joined(parts: list[Stack]) -> list[Stack]:
    """A series may be spread over folders. Parts join where they add slices, and never put two images in one place."""
    wholes: list[dict[float | None, Header]] = []
    unplaced = [part for part in parts if any(file.height is None for file in part)]
    for part in (part for part in parts if part not in unplaced):
        files = {file.height: file for file in part}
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


def stack_frames(header: Header, volume: int | None) -> Series:
    """One file's frames. A 4D file is refused only once it is read, since most are passed over."""
    stacks = list(map(_by_height, _by_time(_frames(header))))
    return replace(_series(stacks[0]), read=lambda: _series(stacks[chosen_frame(volume, len(stacks))]).read())


def even_places(heights: np.ndarray) -> np.ndarray:
    """Each slice's index on an even grid that is as fine as the closest two. A missing slice leaves its index out."""
    steps = np.diff(heights)
    places = np.concatenate([[0], np.rint(steps / steps.min()).cumsum()])
    misplaced = np.abs(np.interp(places, places[[0, -1]], heights[[0, -1]]) - heights).max()
    return (places if misplaced < steps.min() / 2 else np.rint((heights - heights[0]) / steps.min())).astype(int)


def _series(frames: Stack) -> Series:
    """Several files' frames are numbered by position, and one file's as they are stored."""
    header = replace(frames[0], rescales=set().union(*(one.rescales for one in frames)))
    down, right = header.axes or _AXIAL
    first, last, metadata = header.positions[header.frame], frames[-1].positions[frames[-1].frame], header.metadata
    places, step = np.arange(len(frames)), slice_normal(down, right) * (header.thickness or 1)
    measured = all(frame.height is not None for frame in frames)
    if measured and first is not None and last is not None and len(frames) > 1:
        heights = np.array([frame.height for frame in frames])
        places = even_places(heights)
        step = (last - first) / places[-1]
        if places[-1] >= len(frames):
            gap = f"{GAP} of {np.diff(heights).max():.3g} mm between slices that are else {np.diff(heights).min():.3g}"
            metadata = replace(metadata, warning=f"{gap} mm apart")
    rows, columns = header.spacing or (1, 1)
    sized = bool(header.spacing and (measured or header.thickness))
    axes = [right * columns, down * rows, step, np.zeros(3) if first is None else first]
    affine = FROM_LPS @ np.vstack([np.column_stack(axes), [0, 0, 0, 1]])
    grid = Grid((*header.size[::-1], int(places[-1]) + 1), affine, acquired=2, placed=measured, sized=sized)
    files = tuple(dict.fromkeys(one.path for one in frames))
    numbered = (Source(k if len(files) > 1 else one.frame, one.path, one.frame) for k, one in enumerate(frames))
    sources = dict(zip(places.tolist(), numbered, strict=True))
    return Series(files, grid, metadata, partial(_read, sources, grid, metadata, header), dicom=True)


def _read(sources: dict[int, Source], grid: Grid, metadata: Metadata, header: Header) -> Scan:
    """A file that cannot be decoded leaves a gap, unless all do."""
    rescale = len(header.rescales) > 1
    check_grid(grid, 4 if rescale else header.pixel_bytes)
    by_file: dict[Path, list[int]] = defaultdict(list)
    for place, source in sources.items():
        by_file[source.path or Path()].append(place)
    planes: dict[int, np.ndarray] = {}
    unreadable = {}
    for path, places in by_file.items():
        try:
            with explain_read_errors():
                frames, screenshot = read_frames(path, [sources[place].frame for place in places], rescale)
        except CalfuseError as error:
            unreadable[path] = str(error)
            continue
        planes.update(zip(places, frames, strict=True))
        metadata = replace(metadata, sequence="screenshot") if screenshot and not metadata.sequence else metadata
    if not planes:
        raise CalfuseError(next(iter(unreadable.values())))
    read = np.array(sorted(planes))
    voxels = np.stack([planes[read[np.abs(read - place).argmin()]] for place in range(grid.depth)]).T
    shown = tuple(sources[k] if k in planes else None for k in range(grid.depth))
    return Scan(without_padding(voxels), grid, metadata, shown, unreadable)
