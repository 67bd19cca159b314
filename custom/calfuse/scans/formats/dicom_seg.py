"""A DICOM Segmentation, on a grid of its own."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pydicom

from calfuse.errors import CalfuseError
from calfuse.scans.formats.dicom import Header, frames_of, lookup, read_header
from calfuse.scans.grid import FROM_LPS, Grid, slice_normal
from calfuse.scans.scan import Scan, Source, check_grid

_ANATOMICAL_STRUCTURE = ("91723000", "123037004", "T-D000A", "T-D0005")


def outlined_series(path: Path) -> tuple[str, set[str]] | None:
    """For a SEG or an RTSTRUCT, the UIDs of its study and of the series that it names. None for any other file."""
    try:
        tags = ["Modality", "StudyInstanceUID", "ReferencedSeriesSequence"]
        dataset = pydicom.dcmread(path, force=True, specific_tags=tags)
        series = {str(one.SeriesInstanceUID) for one in dataset.get("ReferencedSeriesSequence", ())}
        return (str(dataset.StudyInstanceUID), series) if dataset.Modality in ("SEG", "RTSTRUCT") else None
    except Exception:  # pydicom fails in many ways on a damaged file.
        return None


def is_segmentation(path: Path) -> bool:
    modality = pydicom.dcmread(path, force=True, specific_tags=["Modality"]).get("Modality")
    if modality == "RTSTRUCT":
        raise CalfuseError(
            "is an RTSTRUCT, which holds contours and no voxels. Convert it to NIfTI with dcmrtstruct2nii or "
            "plastimatch, or open it in 3D Slicer with SlicerRT and save it as .seg.nrrd"
        )
    return modality == "SEG"


def read_segmentation(
    path: Path,
) -> tuple[Scan, dict[int, str], dict[int, str], Iterator[tuple[int, np.ndarray]], bool]:
    """An empty scan on its grid, each segment's name, code and voxels by its number, and whether calfuse made it."""
    header, dataset = read_header(path), pydicom.dcmread(path, force=True)
    grid, places = _grid(header, lookup(dataset, 0, "PixelMeasuresSequence", "SpacingBetweenSlices"))
    frames = frames_of(dataset, len(places))
    background = dataset.get("PixelPaddingValue", 0) if dataset.SegmentationType == "LABELMAP" else None
    segments = {int(one.SegmentNumber): one for one in dataset.SegmentSequence if one.SegmentNumber != background}
    names = {number: str(one.get("SegmentLabel", "")) for number, one in segments.items()}
    owner = "SegmentIdentificationSequence", "ReferencedSegmentNumber"
    owners = [lookup(dataset, k, *owner) for k in range(len(places))]

    def voxels(number: int) -> np.ndarray:
        inside = np.zeros(grid.shape[::-1], bool)
        for frame, place, own in zip(frames, places, owners, strict=True):
            if dataset.SegmentationType == "LABELMAP":
                inside[place] |= frame == number
            elif own == number:
                inside[place] |= frame > dataset.get("MaximumFractionalValue", 1) / 2
        return inside.T

    sources = tuple(Source(index, path) for index in grid.indices)
    scan = Scan(np.zeros(grid.shape, np.uint8), grid, header.metadata, sources)
    coded = {number: _code_meaning(one) for number, one in segments.items()}
    return scan, names, coded, ((number, voxels(number)) for number in names), dataset.get("Manufacturer") == "calfuse"


def _code_meaning(segment: pydicom.Dataset) -> str:
    category, kind = ((segment.get(f"SegmentedProperty{one}CodeSequence") or [{}])[0] for one in ("Category", "Type"))
    return str(kind.get("CodeMeaning", "")) + " (anatomy)" * (category.get("CodeValue") in _ANATOMICAL_STRUCTURE)


def _grid(header: Header, stated: float | None) -> tuple[Grid, np.ndarray]:
    """It has an empty slice at either end. Also each frame's slice. Empty frames are left out of most files."""
    positions = [position for position in header.positions if position is not None]
    if not (header.axes and header.spacing) or len(positions) < len(header.positions):
        raise CalfuseError("is a DICOM SEG that does not say where its frames lie")
    normal = slice_normal(*header.axes)
    heights = np.round(np.array(positions) @ normal, 3)
    gaps = np.diff(np.unique(heights))
    steps = [abs(float(one)) for one in (stated, header.thickness, *np.sort(gaps)[:1]) if one] or [1.0]
    fitting = [one for one in steps if np.allclose(gaps / one, np.maximum(1, np.rint(gaps / one)), 0, 0.1)]
    step = fitting[0] if fitting else steps[-1]
    if len(gaps):  # A stated spacing may be rounded, and the positions are exact.
        step = gaps.min() / max(1, round(gaps.min() / step))
    places, first, last = np.rint((heights - heights.min()) / step), heights.argmin(), heights.argmax()
    between = (positions[last] - positions[first]) / places.max() if places.max() else step * normal
    (down, right), (rows, columns) = header.axes, header.spacing
    axes = np.column_stack([right * columns, down * rows, between, positions[first] - between])
    grid = Grid((*header.size[::-1], int(places.max()) + 3), FROM_LPS @ np.vstack([axes, [0, 0, 0, 1]]), acquired=2)
    check_grid(grid, 4)
    return grid, places.astype(int) + 1
