"""A mask file's segments, however a tool saved them: as labels, as layers or as one channel each."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from calfuse.errors import CalfuseError, explain_read_errors
from calfuse.scans.formats.dicom_seg import is_segmentation, read_segmentation
from calfuse.scans.formats.reader import PICTURES, describe, file_format, read_scan
from calfuse.scans.formats.volumes import nrrd_fields
from calfuse.scans.scan import Scan

# How the header of calfuse's own masks starts. Their values number lesions, so all of them are tumor.
OWN_MASK = "calfuse"
WHITE = 255
# A file with more values or channels is an image, or a map of probabilities.
_MAX_VALUES = 64


@dataclass(frozen=True, eq=False)
class Segments:
    """Segments may overlap, so each voxel of `scan` holds a code, and `codes` says which segments each stands for.

    `names` are those that the file gives its segments' values. A `cropped` file ends where its segments do.
    """

    scan: Scan
    codes: list[frozenset[int]]
    names: Mapping[int, str] = field(default_factory=dict)
    # The meaning of each DICOM segment's code.
    coded: Mapping[int, str] = field(default_factory=dict)
    path: Path | None = None
    own: bool = False
    cropped: bool = False

    @property
    def values(self) -> set[int]:
        """Those that some voxel has."""
        return set().union(*self.codes)

    def where(self, values: Collection[int]) -> np.ndarray:
        return np.array([not code.isdisjoint(values) for code in self.codes])[self.scan.voxels]


def read_segments(path: Path) -> Segments:
    """The error's message is the cause alone, worded to follow the file's name."""
    form = file_format(path)
    with explain_read_errors():
        if form == "dicom" and is_segmentation(path):
            scan, names, coded, layers, own = read_segmentation(path)
            return replace(_stacked(scan, layers), names=names, coded=coded, path=path, own=own, cropped=True)
        frames = 1 if form in PICTURES else describe(path).frames
        fields = nrrd_fields(path) if form == "nrrd" else {}
        if frames > _MAX_VALUES:
            raise CalfuseError(f"holds {frames} volumes, which is too many for one mask")
        if "Segment0_ID" in fields or "Segment0_Name" in fields:
            return replace(_of_slicer(path, fields, frames), path=path, cropped=True)
        found = _of_channels(path, frames) if frames > 1 else of_labels(read_scan(path), form in PICTURES)
        return replace(found, path=path)


def with_whole_lesions(segments: Segments) -> Segments:
    """For a mask that `predict` wrote, the file of the whole lesions, if it wrote one."""
    path = segments.path
    around = path.parent.with_name("whole_masks") / path.name if path and segments.own else None
    return read_segments(around) if around and around.is_file() else segments


def of_labels(scan: Scan, picture: bool = False) -> Segments:
    """From a value in each voxel."""
    own = scan.header is not None and scan.header["descrip"].item().startswith(OWN_MASK.encode())
    labels = _whole_numbers(scan.voxels, picture)
    inside = labels > 0
    values, codes = np.unique(labels[inside], return_inverse=True)
    if len(values) > _MAX_VALUES and not own:
        raise CalfuseError(
            f"has {len(values)} different values, as an image or a map of probabilities has. Threshold it first"
        )
    voxels = np.zeros(labels.shape, np.uint8)
    voxels[inside] = codes + 1
    return Segments(replace(scan, voxels=voxels), [frozenset(), *(frozenset([int(one)]) for one in values)], own=own)


def _whole_numbers(values: np.ndarray, picture: bool) -> np.ndarray:
    # A mask drawn in white and once saved as JPEG has faint traces, in more shades than labels would have.
    if picture and values.max() > 127 and (len(np.unique(values)) > 5 or 0 < values.min() <= 15):
        return (values > 15) * WHITE
    return np.rint(np.nan_to_num(values)) if values.dtype.kind == "f" else values


def _of_channels(path: Path, frames: int) -> Segments:
    """One-hot. A first channel that fills most of the volume is the background."""

    def channel(frame: int) -> np.ndarray:
        one = of_labels(read_scan(path, frame))
        if len(one.values) > 1:
            raise CalfuseError(f"holds {frames} volumes that are not each one segment. Save one of them alone")
        return one.where(one.values)

    first = 1 if channel(0).mean() > 0.5 else 0
    return _stacked(read_scan(path, 0), enumerate(map(channel, range(first, frames)), 1))


def _of_slicer(path: Path, fields: Mapping[str, str], frames: int) -> Segments:
    """Layers repeat each other's values, so there the segments are numbered as Slicer lists them."""
    listed = sorted({int(found[1]) for key in fields if (found := re.match(r"Segment(\d+)_", key))})
    layers = [read_scan(path, frame) for frame in range(frames)]
    names, segments = {}, []
    for number in listed:
        layer = layers[int(fields.get(f"Segment{number}_Layer", number if frames > 1 else 0))]
        stored = int(fields.get(f"Segment{number}_LabelValue", 1))
        value = stored if frames == 1 else number + 1
        names[value] = fields.get(f"Segment{number}_Name", "")
        segments.append((value, layer, stored))
    return replace(_stacked(layers[0], ((value, one.voxels == stored) for value, one, stored in segments)), names=names)


def _stacked(scan: Scan, layers: Iterable[tuple[int, np.ndarray]]) -> Segments:
    voxels, codes = np.zeros(scan.grid.shape, np.uint16), [frozenset[int]()]
    for value, inside in layers:
        before, places = np.unique(voxels[inside], return_inverse=True)
        voxels[inside] = len(codes) + places
        codes += [codes[code] | {value} for code in before]
    return Segments(replace(scan, voxels=voxels), codes)
