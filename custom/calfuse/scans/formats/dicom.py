"""What calfuse keeps of one DICOM file's header, and the file's frames as a viewer shows them."""

import importlib
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import pydicom
from pydicom import Dataset, encaps, uid

from calfuse.errors import CalfuseError
from calfuse.scans.grid import Axes, by_plane, slice_normal
from calfuse.scans.scan import Metadata, check_size, luma
from calfuse.scans.sequences import colourful, sequence_from_header, shows_elsewhere, with_name

# MONAI Label needs pydicom 2, which keeps these elsewhere and leaves YBR colour unconverted.
_PYDICOM_2 = pydicom.__version__.startswith("2.")
_tables = importlib.import_module("pydicom.pixel_data_handlers.util" if _PYDICOM_2 else "pydicom.pixels")

# Images that differ in any of these belong to different volumes.
_SAME = "PatientID StudyDate Rows Columns EchoNumbers EchoTime ImageType TemporalPositionIdentifier"
_PLAIN = (
    "Modality ImageType AcquisitionContrast ContrastBolusAgent ContrastBolusIngredient ScanningSequence SequenceVariant"
)
# A keyword of the classic header, and where an enhanced file keeps the same.
_GROUPED = {
    "EchoTime": ("MREchoSequence", "EffectiveEchoTime"),
    "RepetitionTime": ("MRTimingAndRelatedParametersSequence", "RepetitionTime"),
    "InversionTime": ("MRModifierSequence", "InversionTimes"),
    "ContrastBolusAgentAdministered": ("ContrastBolusUsageSequence", "ContrastBolusAgentAdministered"),
}

_DECODERS = {
    uid.JPEGExtended12Bit: imagecodecs.jpeg8_decode,
    uid.JPEGLossless: imagecodecs.jpegsof3_decode,
    uid.JPEGLosslessSV1: imagecodecs.jpegsof3_decode,
    uid.JPEGLSLossless: imagecodecs.jpegls_decode,
    uid.JPEGLSNearLossless: imagecodecs.jpegls_decode,
}


@dataclass(frozen=True, eq=False)
class Header:
    """`volume` is alike for the files of one volume. `axes` point down and to the right in a frame as it is stored.

    Directions and `positions`, one for each frame, are in DICOM's patient axes, and None where the file has none.
    `in_plane` lists the magnitude frames that lie as most do.
    `rescales` holds every slope and intercept that the file states.
    """

    path: Path
    uid: str
    instance: int
    volume: tuple[str, ...]
    size: tuple[int, int]
    pixel_bytes: float
    spacing: tuple[float, float] | None
    thickness: float | None
    axes: Axes | None
    positions: list[np.ndarray | None]
    in_plane: list[int]
    rescales: set[tuple[float, float]]
    metadata: Metadata
    # In a stack, which of the file's frames it stands for.
    frame: int = 0

    @property
    def height(self) -> float | None:
        """That frame's position along the slice axis, in millimetres."""
        position = self.positions[self.frame]
        return None if position is None or not self.axes else round(float(position @ slice_normal(*self.axes)), 3)


def read_header(path: Path) -> Header:
    dataset = pydicom.dcmread(path, stop_before_pixels=True, force=True)
    if "Rows" not in dataset:
        raise CalfuseError("is a DICOM file with no image in it")
    count = int(dataset.get("NumberOfFrames") or 1)
    pixel_bytes = (dataset.get("BitsAllocated") or 8) / 8 * (dataset.get("SamplesPerPixel") or 1)
    check_size(dataset.Rows, dataset.Columns, count, pixel_bytes)
    axes = [_axes(dataset, frame) for frame in range(count)]
    parts = [lookup(dataset, frame, "MRImageFrameTypeSequence", "ComplexImageComponent") for frame in range(count)]
    frames = [frame for frame, part in enumerate(parts) if part == "MAGNITUDE"] or list(range(count))
    in_plane = [frames[index] for index in max(by_plane([axes[frame] for frame in frames]), key=len)]
    # An anonymiser may give each file a study UID of its own, so that one counts only for want of the series'.
    series_uid = dataset.get("SeriesInstanceUID") or dataset.get("StudyInstanceUID")
    return Header(
        path=path,
        uid=str(dataset.get("SOPInstanceUID") or path),
        instance=int(_number(dataset.get("InstanceNumber"))),
        volume=(str(series_uid), *(str(dataset.get(name)) for name in _SAME.split())),
        size=(dataset.Rows, dataset.Columns),
        pixel_bytes=pixel_bytes,
        spacing=_spacing(dataset),
        thickness=_number(lookup(dataset, 0, "PixelMeasuresSequence", "SliceThickness")) or None,
        axes=axes[in_plane[0]],
        positions=[_position(dataset, frame) for frame in range(count)],
        in_plane=in_plane,
        rescales={_rescale(dataset, frame) for frame in in_plane},
        metadata=_metadata(dataset, path),
    )


def read_frames(path: Path, frames: list[int], rescale: bool) -> tuple[list[np.ndarray], bool]:
    """Grey frames, and whether the file is a coloured screenshot.

    A slope that all slices share changes no look, so `rescale` is needed only where they differ.
    """
    dataset = pydicom.dcmread(path, defer_size="1 MB", force=True)
    if "MOSAIC" in str(dataset.get("ImageType")):
        raise CalfuseError("is a Siemens mosaic, with many slices tiled in one image; convert it with dcm2niix")
    if "TransferSyntaxUID" not in dataset.file_meta:
        dataset.file_meta.TransferSyntaxUID = _syntax_as_read(dataset)
    stored = frames_of(dataset, int(dataset.get("NumberOfFrames") or 1))
    rgb = stored.ndim == 4 and not (_PYDICOM_2 and "YBR" in dataset.PhotometricInterpretation)
    return [_as_displayed(dataset, frame, stored[frame], rescale) for frame in frames], rgb and colourful(stored[0])


def _metadata(dataset: pydicom.Dataset, path: Path) -> Metadata:
    series = str(dataset.get("SeriesDescription") or dataset.get("ProtocolName") or "")
    stated = {name: dataset.get(name) for name in _PLAIN.split()}
    stated |= {name: dataset.get(name) or lookup(dataset, 0, *place) for name, place in _GROUPED.items()}
    if dataset.get("ContrastBolusAgentSequence"):
        stated["ContrastBolusAgent"] = "coded"
    by_header = sequence_from_header(stated, series)
    sequence, contrast = with_name(*with_name(*by_header, "" if series else path.name), path.parent.name)
    date = re.fullmatch(r"(\d{4})(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])", str(dataset.get("StudyDate")))
    return Metadata(
        patient=str(dataset.get("PatientID") or "").strip(),
        study=str(dataset.get("StudyInstanceUID") or ""),
        date="-".join(date.groups()) if date else "",
        series=series,
        sequence=sequence,
        contrast=contrast,
        sequence_by_name=sequence != by_header[0],
        frame_of_reference=str(dataset.get("FrameOfReferenceUID") or ""),
        series_uid=str(dataset.get("SeriesInstanceUID") or ""),
        elsewhere=shows_elsewhere(str(dataset.get("BodyPartExamined") or ""), series),
    )


def lookup(dataset: pydicom.Dataset, frame: int, sequence: str, keyword: str) -> Any:
    """An attribute of one frame. Enhanced files keep it in a functional group, the frame's own or the shared one."""
    for groups, index in (("PerFrameFunctionalGroupsSequence", frame), ("SharedFunctionalGroupsSequence", 0)):
        if dataset.get(groups) and dataset[groups][index].get(sequence):
            return dataset[groups][index][sequence][0].get(keyword)
    return dataset.get(keyword)


def _number(value: Any) -> float:
    """0 for none, and for what an anonymiser has replaced with text."""
    try:
        return abs(float(value))
    except (TypeError, ValueError):
        return 0


def _axes(dataset: pydicom.Dataset, frame: int) -> Axes | None:
    cosines = lookup(dataset, frame, "PlaneOrientationSequence", "ImageOrientationPatient")
    if not cosines or not any(cosines):
        return None
    right, down = np.array(cosines, dtype=float).reshape(2, 3)
    return down, right


def _position(dataset: pydicom.Dataset, frame: int) -> np.ndarray | None:
    position = lookup(dataset, frame, "PlanePositionSequence", "ImagePositionPatient")
    shared_by_all = int(dataset.get("NumberOfFrames") or 1) > 1 and "PerFrameFunctionalGroupsSequence" not in dataset
    return np.array(position, dtype=float) if position and not shared_by_all else None


def _spacing(dataset: pydicom.Dataset) -> tuple[float, float] | None:
    given = np.array(lookup(dataset, 0, "PixelMeasuresSequence", "PixelSpacing") or [], dtype=float).ravel()
    return (float(given[0]), float(given[1])) if len(given) == 2 and (given > 0).all() else None


def _rescale(dataset: pydicom.Dataset, frame: int) -> tuple[float, float]:
    stated = partial(lookup, dataset, frame, "PixelValueTransformationSequence")
    return float(stated("RescaleSlope") or 1), float(stated("RescaleIntercept") or 0)


def _syntax_as_read(file: Any) -> uid.UID:
    implicit, little = (file.read_implicit_vr, file.read_little_endian) if _PYDICOM_2 else file.original_encoding
    explicit = uid.ExplicitVRLittleEndian if little else uid.ExplicitVRBigEndian
    return uid.ImplicitVRLittleEndian if implicit else explicit


def _as_displayed(dataset: pydicom.Dataset, frame: int, values: np.ndarray, rescale: bool) -> np.ndarray:
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        values = _tables.apply_color_lut(values, dataset)
    if values.ndim == 3:
        values = values[..., 0] if _PYDICOM_2 and "YBR" in dataset.PhotometricInterpretation else luma(values)
    padding = _padding(dataset, values)
    slope, intercept = _rescale(dataset, frame)
    if "ModalityLUTSequence" in dataset:
        values = _tables.apply_modality_lut(values, dataset)
    elif rescale:
        values, slope = values.astype(np.float32) * slope + intercept, 1
    # The two attributes state one inversion, not two.
    inverse = dataset.PhotometricInterpretation == "MONOCHROME1" or dataset.get("PresentationLUTShape") == "INVERSE"
    # Scaling from minimum to maximum undoes any intercept and any slope, except for the slope's sign.
    if inverse != (slope < 0):
        values = 255 - values if values.dtype == np.uint8 else -values.astype(np.float32)
    if padding.any() and not padding.all():
        values = np.where(padding, values[~padding].min(), values)
    return values


def _padding(dataset: pydicom.Dataset, values: np.ndarray) -> np.ndarray:
    """The pixels that lie outside the scanned field."""
    ends = [dataset.get(name) for name in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    # A file may give a negative value the unsigned type, or the reverse.
    known = np.array([end for end in ends if isinstance(end, int)]).astype(values.dtype)
    return (values >= known.min()) & (values <= known.max()) if len(known) else np.zeros((), bool)


def frames_of(dataset: Dataset, count: int) -> np.ndarray:
    """The stored values, (frames, rows, columns) with perhaps a last axis of colours."""
    decode = _DECODERS.get(dataset.file_meta.TransferSyntaxUID)
    if decode is None:
        return dataset.pixel_array if count > 1 else dataset.pixel_array[None]
    if hasattr(encaps, "generate_frames"):
        encoded = encaps.generate_frames(dataset.PixelData, number_of_frames=count)
    else:  # MONAI Label needs pydicom 2.
        encoded = encaps.generate_pixel_data_frame(dataset.PixelData, count)
    values = np.stack([decode(frame) for frame in encoded])
    if dataset.get("PixelRepresentation") == 1:  # JPEG knows no sign, so the top stored bit is it.
        half = 1 << (dataset.BitsStored - 1)
        values = (values.astype(np.int32) + half) % (2 * half) - half
    return values
