"""What every DICOM object that calfuse writes takes from its source images, and says about itself."""

import io
import re
import warnings
from pathlib import Path
from typing import Any

import highdicom
import pydicom
from pydicom import Dataset

from calfuse import __version__
from calfuse.scans.files import atomic_file
from calfuse.scans.scan import Scan

# highdicom copies these from the source. Anonymisers drop them, or fill them with what the standard forbids.
_DATE, _TIME = (
    r"(1[89]|2\d)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])",
    r"([01]\d|2[0-3])([0-5]\d([0-5]\d(\.\d{1,6})?)?)?",
)
_REQUIRED = {"PatientBirthDate": _DATE, "StudyDate": _DATE, "StudyTime": _TIME, "PatientSex": "[MFO]"}
_REQUIRED |= dict.fromkeys(["PatientID", "PatientName", "ReferringPhysicianName"], ".{,64}")
_REQUIRED |= dict.fromkeys(["AccessionNumber", "StudyID"], ".{,16}")
_OPTIONAL = {
    "PatientAge": r"\d{3}[DWMY]",
    "PatientBirthTime": _TIME,
    "PatientWeight": r"[\d.]+",
    "PatientSize": r"[\d.]+",
}
_MAKER: dict[str, Any] = {"manufacturer": "calfuse", "software_versions": __version__, "instance_number": 1}

# highdicom and pydicom warn of every anonymised value, and quote it. Studies are written from several threads, where
# `catch_warnings` is not safe.
warnings.filterwarnings("ignore", module=r"highdicom|pydicom\.(valuerep|charset|config)|calfuse\.results\.dicom_")


def source_headers(scan: Scan) -> dict[Path, Dataset]:
    """Of the scan's files, in order of position."""
    paths = dict.fromkeys(source.path for source in scan.sources if source and source.path)
    headers = {path: read_source(path) for path in paths}
    first, *others = headers.values()
    for header in others if "StudyInstanceUID" in first else ():  # An anonymiser may have given each its own.
        header.StudyInstanceUID = first.StudyInstanceUID
    return headers


def read_source(path: Path) -> Dataset:
    return _cleaned(pydicom.dcmread(path, stop_before_pixels=True, force=True))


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
    with atomic_file(path) as file:
        file.write(buffer.getvalue())


def _cleaned(source: Dataset) -> Dataset:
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
