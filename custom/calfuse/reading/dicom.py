"""DICOM files, single-frame or multi-frame, and the series that they form."""

import importlib
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pydicom

from calfuse.errors import CalfuseError
from calfuse.reading.compressed import frames_of
from calfuse.reading.orientation import slice_normal, upright, upright_spacing
from calfuse.reading.scan import Scan, check_size, luma

# MONAI Label needs pydicom 2, which keeps these elsewhere and leaves YBR colour unconverted.
_PYDICOM_2 = pydicom.__version__.startswith("2.")
_tables = importlib.import_module("pydicom.pixel_data_handlers.util" if _PYDICOM_2 else "pydicom.pixels")


def read_dicom(path: Path) -> Scan:
    """The file's frames, numbered as stored and listed by position."""
    dataset = pydicom.dcmread(path, defer_size="1 MB", force=True)
    if "Rows" not in dataset:
        raise CalfuseError("is a DICOM file with no image in it")
    frames = int(dataset.get("NumberOfFrames") or 1)
    check_size(dataset.Rows, dataset.Columns, frames)
    heights = [_height(dataset, frame) for frame in range(frames)]
    known = [height for height in heights if height is not None]
    if len(set(known)) < len(known):
        raise CalfuseError("is 4D, with several frames at one position; export the one volume to classify")
    if "TransferSyntaxUID" not in dataset.file_meta:
        dataset.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    stored = frames_of(dataset, frames)
    order = sorted(range(frames), key=lambda frame: heights[frame] or 0.0)
    slices = {frame: _as_displayed(dataset, frame, stored[frame]) for frame in order}
    return Scan(slices, str(dataset.get("PatientID") or "").strip(), _spacing(dataset))


def find_series(paths: Iterable[Path]) -> list[list[Path]]:
    """Group single-frame files by folder and series, each in order of position. Other files are left out."""
    series = defaultdict(list)
    for path in paths:
        try:
            header = pydicom.dcmread(path, stop_before_pixels=True, force=True)
            if "Rows" in header and int(header.get("NumberOfFrames") or 1) == 1:
                place = (_height(header, 0) or 0.0, int(header.get("InstanceNumber") or 0))
                series[path.parent, header.get("SeriesInstanceUID")].append((place, path))
        except Exception:  # Decoding the file fails the same way, and reports it.
            continue
    return [[path for _, path in sorted(members)] for members in series.values()]


def _as_displayed(dataset: pydicom.Dataset, frame: int, values: np.ndarray) -> np.ndarray:
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        values = _tables.apply_color_lut(values, dataset)
    if values.ndim == 3:
        values = values[..., 0] if _PYDICOM_2 and "YBR" in dataset.PhotometricInterpretation else luma(values)
    slope = float(_lookup(dataset, frame, "PixelValueTransformationSequence", "RescaleSlope") or 1)
    if "ModalityLUTSequence" in dataset:
        values = _tables.apply_modality_lut(values, dataset)
    # Scaling from minimum to maximum undoes any intercept and any slope, except for the slope's sign.
    if (dataset.PhotometricInterpretation == "MONOCHROME1") != (slope < 0):
        values = 255 - values if values.dtype == np.uint8 else -values.astype(np.float64)
    axes = _axes(dataset, frame)
    return upright(values, *axes) if axes else values


def _lookup(dataset: pydicom.Dataset, frame: int, sequence: str, keyword: str) -> Any:
    """An attribute of one frame. Enhanced files keep it in a functional group, the frame's own or the shared one."""
    for groups, index in (("PerFrameFunctionalGroupsSequence", frame), ("SharedFunctionalGroupsSequence", 0)):
        if dataset.get(groups) and dataset[groups][index].get(sequence):
            return dataset[groups][index][sequence][0].get(keyword)
    return dataset.get(keyword)


def _axes(dataset: pydicom.Dataset, frame: int) -> tuple[np.ndarray, np.ndarray] | None:
    cosines = _lookup(dataset, frame, "PlaneOrientationSequence", "ImageOrientationPatient")
    if not cosines or not any(cosines):
        return None
    right, down = np.array(cosines, dtype=float).reshape(2, 3)
    return down, right


def _height(dataset: pydicom.Dataset, frame: int) -> float | None:
    """A frame's position along the slice axis, in millimetres, if the file gives one."""
    position = _lookup(dataset, frame, "PlanePositionSequence", "ImagePositionPatient")
    axes = _axes(dataset, frame)
    shared_by_all = int(dataset.get("NumberOfFrames") or 1) > 1 and "PerFrameFunctionalGroupsSequence" not in dataset
    if not position or not axes or shared_by_all:
        return None
    return round(float(np.array(position, dtype=float) @ slice_normal(*axes)), 3)


def _spacing(dataset: pydicom.Dataset) -> tuple[float, float]:
    given = np.array(_lookup(dataset, 0, "PixelMeasuresSequence", "PixelSpacing") or [], dtype=float).ravel()
    spacing = (float(given[0]), float(given[1])) if len(given) == 2 and (given > 0).all() else (1.0, 1.0)
    axes = _axes(dataset, 0)
    return upright_spacing(spacing, *axes) if axes else spacing
