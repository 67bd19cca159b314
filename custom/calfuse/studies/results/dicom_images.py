"""A DICOM Segmentation and a key image, and the header that each of calfuse's DICOM objects has."""

import io
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import highdicom
import numpy as np
import pydicom
from highdicom import seg
from pydicom import Dataset
from pydicom.sr.codedict import codes

from calfuse import __version__
from calfuse.scans.files import write_bytes
from calfuse.scans.grid import FROM_LPS, SIDES
from calfuse.scans.scan import Scan
from calfuse.studies.measuring.lesions import Lesion
from calfuse.studies.verdicts.finding import Finding, describe_type

# highdicom copies these from the source. Anonymisers drop them, or fill them with what the standard forbids.
_DATE = r"(1[89]|2\d)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"
_TIME = r"([01]\d|2[0-3])([0-5]\d([0-5]\d(\.\d{1,6})?)?)?"
_REQUIRED = {"PatientBirthDate": _DATE, "StudyDate": _DATE, "StudyTime": _TIME, "PatientSex": "[MFO]"}
_REQUIRED |= dict.fromkeys(["PatientID", "PatientName", "ReferringPhysicianName"], ".{,64}")
_REQUIRED |= dict.fromkeys(["AccessionNumber", "StudyID"], ".{,16}")
_OPTIONAL = {"PatientAge": r"\d{3}[DWMY]", "PatientBirthTime": _TIME}
_OPTIONAL |= dict.fromkeys(["PatientWeight", "PatientSize"], r"[\d.]+")
_MAKER: dict[str, Any] = {"manufacturer": "calfuse", "software_versions": __version__, "instance_number": 1}

# highdicom and pydicom warn of every anonymised value, and quote it. Studies are written from several threads, where
# `catch_warnings` is not safe.
warnings.filterwarnings(
    "ignore", module=r"highdicom|pydicom\.(valuerep|charset|config)|calfuse\.studies\.results\.dicom_"
)
_ORANGE = highdicom.color.CIELabColor(77.5, 17.8, 80.8)


def source_headers(scan: Scan) -> dict[Path, Dataset]:
    """Of the scan's files, in order of position."""
    paths = dict.fromkeys(source.path for source in scan.sources if source and source.path)
    headers = {path: read_source(path) for path in paths}
    first, *others = headers.values()
    for header in others if "StudyInstanceUID" in first else ():  # An anonymiser may have given each its own.
        header.StudyInstanceUID = first.StudyInstanceUID
    return headers


def is_multi_frame(header: Dataset) -> bool:
    return int(header.get("NumberOfFrames") or 1) > 1


def new_series(number: int, title: str) -> dict[str, Any]:
    uids = {"series_instance_uid": highdicom.UID(), "sop_instance_uid": highdicom.UID()}
    return _MAKER | uids | {"series_number": number, "series_description": f"{title}. Research only, not for diagnosis"}


def meaning(text: str) -> str:
    return text.replace("\\", "/")[:64]


def save(dataset: Dataset, path: Path) -> None:
    dataset.SpecificCharacterSet = "ISO_IR 192"
    buffer = io.BytesIO()
    dataset.save_as(buffer)
    write_bytes(path, buffer.getbuffer())


def read_source(path: Path) -> Dataset:
    source = pydicom.dcmread(path, stop_before_pixels=True, force=True)
    for keyword, pattern in (_REQUIRED | _OPTIONAL).items():
        try:
            text = str(source.get(keyword) or "")  # As text, a name leaves its character set behind.
        except ValueError:
            text = ""
        if keyword in source:
            del source[keyword]
        if (valid := re.fullmatch(pattern, text)) or keyword in _REQUIRED:
            setattr(source, keyword, text if valid else "")
    for element in list(source.group_dataset(0x10)) + [source[key] for key in ["StudyDescription"] if key in source]:
        element.value = element.value  # Decoded now, while the source's character set is at hand.
    source.SpecificCharacterSet = "ISO_IR 192"
    return source


def segmentation(scan: Scan, finding: Finding, headers: Mapping[Path, Dataset]) -> seg.Segmentation:
    assert finding.mask is not None
    if not (scan.grid.placed and finding.grid.sized):
        raise ValueError(f"its files state no {'sound spacing' if scan.grid.placed else 'positions'}")
    sources, places = list(headers.values()), {k: source for k, source in enumerate(scan.sources) if source}
    planes = finding.mask.T[list(places)]
    if is_multi_frame(sources[0]):
        stored = np.zeros((int(sources[0].NumberOfFrames), *planes.shape[1:]), planes.dtype)
        stored[[source.frame for source in places.values()]] = planes
        planes = stored
        _make_one_stack(sources[0], scan)
    _state_true_spacing(sources[0], scan)
    return seg.Segmentation(
        sources,
        planes,
        seg.SegmentationTypeValues.BINARY,
        [_segment(lesion, finding) for lesion in finding.lesions],
        manufacturer_model_name="calfuse",
        device_serial_number="none",
        **new_series(9002, "calfuse outline"),
    )


def _make_one_stack(source: Dataset, scan: Scan) -> None:
    """highdicom needs one orientation, and no two frames in one place.

    So frames that are no part of the scan are put past its end. They are empty, and are left out of the file.
    """
    frames, own = source.PerFrameFunctionalGroupsSequence, [one.frame for one in scan.sources if one]
    if orientation := frames[own[0]].get("PlaneOrientationSequence"):
        source.SharedFunctionalGroupsSequence[0].PlaneOrientationSequence = orientation
    for beyond, other in enumerate(set(range(len(frames))) - set(own), scan.grid.depth):
        position = (FROM_LPS @ scan.grid.affine @ [0, 0, beyond, 1])[:3].round(6).tolist()
        frames[other].PlanePositionSequence = highdicom.PlanePositionSequence("PATIENT", position)


def _state_true_spacing(source: Dataset, scan: Scan) -> None:
    """highdicom copies the source's values, and readers space the slices by them. They often belie its positions."""
    thickness = round(scan.grid.thickness, 6)
    measures = highdicom.PixelMeasuresSequence(scan.grid.steps[1::-1].round(8).tolist(), thickness, thickness)
    if shared := source.get("SharedFunctionalGroupsSequence"):
        shared[0].PixelMeasuresSequence = measures
    else:
        source.update(measures[0])


def key_image(source: Dataset, rgb: np.ndarray, plane: str) -> Dataset:
    return highdicom.sc.SCImage.from_ref_dataset(
        source,
        rgb,
        "RGB",
        8,
        "PATIENT",
        patient_orientation=SIDES[plane][1:],
        **new_series(9004, "calfuse key image"),
    )


def _segment(lesion: Lesion, finding: Finding) -> seg.SegmentDescription:
    """A viewer shows little more than the name, so that holds the flags."""
    opinion, typed, flags = finding.opinion, describe_type(lesion.prediction), ", ".join(finding.flags)
    name = f"Lesion {lesion.number} ({flags}), {typed}" if flags else f"Lesion {lesion.number}, {typed}"
    algorithm = highdicom.AlgorithmIdentificationSequence("calfuse", codes.DCM.ArtificialIntelligence, __version__)
    segment = seg.SegmentDescription(
        lesion.number,
        meaning(name),
        codes.SCT.MorphologicallyAbnormalStructure,
        codes.SCT.Neoplasm,
        # No algorithm of calfuse's drew a given mask, and nothing says that any other did.
        seg.SegmentAlgorithmTypeValues.MANUAL if opinion else seg.SegmentAlgorithmTypeValues.AUTOMATIC,
        None if opinion else algorithm,
        tracking_uid=highdicom.UID(),
        tracking_id=f"Lesion {lesion.number}",
    )
    segment.RecommendedDisplayCIELabValue = list(_ORANGE.value)
    source = [f"outlined by {opinion.outlined_by}"] if opinion else []
    segment.SegmentDescription = "; ".join([typed, *source, *finding.reasons])[:1024]
    return segment
