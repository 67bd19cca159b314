"""One DICOM file, single-frame or multi-frame."""

import importlib
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pydicom

from calfuse.errors import CalfuseError
from calfuse.reading.compressed import frames_of
from calfuse.reading.kinds import colourful, kind_from_header
from calfuse.reading.orientation import plane_of, slice_normal, upright, upright_spacing
from calfuse.reading.scan import About, Scan, check_size, chosen_frame, luma

# MONAI Label needs pydicom 2, which keeps these elsewhere and leaves YBR colour unconverted.
_PYDICOM_2 = pydicom.__version__.startswith("2.")
_tables = importlib.import_module("pydicom.pixel_data_handlers.util" if _PYDICOM_2 else "pydicom.pixels")


def read_dicom(path: Path, frame: int | None = None) -> Scan:
    """The file's frames, numbered as stored and listed by position. `frame` picks one volume of a 4D file."""
    dataset = pydicom.dcmread(path, defer_size="1 MB", force=True)
    if "Rows" not in dataset:
        raise CalfuseError("is a DICOM file with no image in it")
    if "MOSAIC" in str(dataset.get("ImageType")):
        raise CalfuseError("is a Siemens mosaic, with many slices tiled in one image; convert it with dcm2niix")
    count = int(dataset.get("NumberOfFrames") or 1)
    check_size(
        dataset.Rows,
        dataset.Columns,
        count,
        (dataset.get("BitsAllocated") or 8) / 8 * (dataset.get("SamplesPerPixel") or 1),
    )
    heights = [frame_height(dataset, number) for number in range(count)]
    numbers = sorted(_one_volume(heights, frame), key=lambda number: heights[number] or 0.0)
    if "TransferSyntaxUID" not in dataset.file_meta:
        dataset.file_meta.TransferSyntaxUID = _syntax_as_read(dataset)
    stored = frames_of(dataset, count)
    slices = {number: _as_displayed(dataset, number, stored[number]) for number in numbers}
    rgb = stored.ndim == 4 and not (_PYDICOM_2 and "YBR" in dataset.PhotometricInterpretation)
    about = About(
        study=str(dataset.get("StudyInstanceUID") or ""),
        series=str(dataset.get("SeriesDescription") or dataset.get("ProtocolName") or ""),
        kind=kind_from_header(dataset) or "screenshot" * (rgb and colourful(stored[0])),
        plane=plane_of(*axes) if (axes := frame_axes(dataset, 0)) else "",
    )
    known = [height for height in map(heights.__getitem__, numbers) if height is not None]
    return Scan(slices, str(dataset.get("PatientID") or "").strip(), _spacing(dataset), known, about)


def lookup(dataset: pydicom.Dataset, frame: int, sequence: str, keyword: str) -> Any:
    """An attribute of one frame. Enhanced files keep it in a functional group, the frame's own or the shared one."""
    for groups, index in (("PerFrameFunctionalGroupsSequence", frame), ("SharedFunctionalGroupsSequence", 0)):
        if dataset.get(groups) and dataset[groups][index].get(sequence):
            return dataset[groups][index][sequence][0].get(keyword)
    return dataset.get(keyword)


def frame_axes(dataset: pydicom.Dataset, frame: int) -> tuple[np.ndarray, np.ndarray] | None:
    """The directions of a frame's columns and rows, as stored: down, and to the right."""
    cosines = lookup(dataset, frame, "PlaneOrientationSequence", "ImageOrientationPatient")
    if not cosines or not any(cosines):
        return None
    right, down = np.array(cosines, dtype=float).reshape(2, 3)
    return down, right


def frame_position(dataset: pydicom.Dataset, frame: int) -> np.ndarray | None:
    position = lookup(dataset, frame, "PlanePositionSequence", "ImagePositionPatient")
    shared_by_all = int(dataset.get("NumberOfFrames") or 1) > 1 and "PerFrameFunctionalGroupsSequence" not in dataset
    return np.array(position, dtype=float) if position and not shared_by_all else None


def frame_height(dataset: pydicom.Dataset, frame: int) -> float | None:
    """A frame's position along the slice axis, in millimetres, if the file gives one."""
    position, axes = frame_position(dataset, frame), frame_axes(dataset, frame)
    return None if position is None or not axes else round(float(position @ slice_normal(*axes)), 3)


def stored_spacing(dataset: pydicom.Dataset) -> tuple[float, float]:
    given = np.array(lookup(dataset, 0, "PixelMeasuresSequence", "PixelSpacing") or [], dtype=float).ravel()
    return (float(given[0]), float(given[1])) if len(given) == 2 and (given > 0).all() else (1.0, 1.0)


def _spacing(dataset: pydicom.Dataset) -> tuple[float, float]:
    axes = frame_axes(dataset, 0)
    return upright_spacing(stored_spacing(dataset), *axes) if axes else stored_spacing(dataset)


def _one_volume(heights: list[float | None], frame: int | None) -> list[int]:
    """Where positions repeat, the first frame at each makes volume 0, and so on."""
    visits: Counter[float | None] = Counter()
    volumes = []
    for height in heights:
        volumes.append(visits[height])
        visits[height] += height is not None
    chosen = chosen_frame(frame, max(volumes) + 1)
    return [number for number, volume in enumerate(volumes) if volume == chosen]


def _syntax_as_read(dataset: Any) -> pydicom.uid.UID:
    implicit, little = (
        (dataset.read_implicit_vr, dataset.read_little_endian) if _PYDICOM_2 else dataset.original_encoding
    )
    explicit = pydicom.uid.ExplicitVRLittleEndian if little else pydicom.uid.ExplicitVRBigEndian
    return pydicom.uid.ImplicitVRLittleEndian if implicit else explicit


def _as_displayed(dataset: pydicom.Dataset, frame: int, values: np.ndarray) -> np.ndarray:
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        values = _tables.apply_color_lut(values, dataset)
    if values.ndim == 3:
        values = values[..., 0] if _PYDICOM_2 and "YBR" in dataset.PhotometricInterpretation else luma(values)
    padding = _padding(dataset, values)
    slope = float(lookup(dataset, frame, "PixelValueTransformationSequence", "RescaleSlope") or 1)
    if "ModalityLUTSequence" in dataset:
        values = _tables.apply_modality_lut(values, dataset)
    # The two attributes state one inversion, not two.
    inverse = dataset.PhotometricInterpretation == "MONOCHROME1" or dataset.get("PresentationLUTShape") == "INVERSE"
    # Scaling from minimum to maximum undoes any intercept and any slope, except for the slope's sign.
    if inverse != (slope < 0):
        values = 255 - values if values.dtype == np.uint8 else -values.astype(np.float32)
    if padding.any() and not padding.all():
        values = np.where(padding, values[~padding].min(), values)
    axes = frame_axes(dataset, frame)
    return upright(values, *axes) if axes else values


def _padding(dataset: pydicom.Dataset, values: np.ndarray) -> np.ndarray:
    """The pixels that lie outside the scanned field."""
    ends = [dataset.get(name) for name in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    # A file may give a negative value the unsigned type, or the reverse.
    known = np.array([end for end in ends if isinstance(end, int)]).astype(values.dtype)
    return (values >= known.min()) & (values <= known.max()) if len(known) else np.zeros((), bool)
