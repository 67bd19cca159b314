"""The one way from a file to a scan. A file's content decides its format, never its name."""

import hashlib
import re
from pathlib import Path

from calfuse.errors import CalfuseError, explain_read_errors
from calfuse.scans.formats.dicom import read_header
from calfuse.scans.formats.dicom_series import stack_frames
from calfuse.scans.formats.pictures import read_picture, read_tiff
from calfuse.scans.formats.volumes import describe_itk, describe_nibabel
from calfuse.scans.scan import Scan, Series

# A DICOM file's preamble may hold another format's signature, so DICOM comes first.
_SIGNATURES = {
    "dicom": rb".{128}DICM|\x08\x00[\x00\x05\x08\x16]\x00|\x00\x08\x00[\x00\x05\x08\x16][A-Z]{2}",
    "picture": rb"\xff\xd8\xff|\x89PNG|BM.{4}\x00{4}|RIFF.{4}WEBP",
    "tiff": rb"II[*+]\x00|MM\x00[*+]",
    "gzip": rb"\x1f\x8b",
    "nifti": rb".{344}n\+1|.{4}n\+2",
    "pair": rb"\x5c\x01\x00\x00|\x00\x00\x01\x5c",
    "mgh": rb"\x00{3}\x01(\x00\x00..){4}\x00{3}[\x00-\x04]",
    "nrrd": rb"NRRD000",
    "metaimage": rb"(Comment|ObjectType|NDims) *=",
}
PICTURES = ("picture", "tiff")
VOLUMES = ("gzip", "nifti", "mgh", "pair", "nrrd", "metaimage")
# A header's suffix, and those of the file beside it that holds its voxels.
_DETACHED = {".hdr": (".img",), ".mhd": (".raw", ".zraw"), ".nhdr": (".raw", ".raw.gz")}


def file_format(path: Path) -> str | None:
    """Which reader a file needs, or None if it is no image or cannot be opened."""
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            start = file.read(348)
    except OSError:
        return None
    return next((name for name, pattern in _SIGNATURES.items() if re.match(pattern, start, re.DOTALL)), None)


def voxel_files(header: Path) -> list[Path]:
    return [path for end in _DETACHED.get(header.suffix.lower(), ()) if (path := header.with_suffix(end)).is_file()]


def file_digest(path: Path) -> str:
    """The SHA-256 of a file, with that of its voxels if they lie beside it."""
    digest = hashlib.sha256()
    for part in (path, *voxel_files(path)):
        with part.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def read_scan(path: Path, frame: int | None = None) -> Scan:
    """Read any supported file. The error's message is the cause alone, worded to follow the file's name."""
    with explain_read_errors():
        if (form := file_format(path)) in PICTURES:
            return read_tiff(path) if form == "tiff" else read_picture(path)
    return describe(path, frame).read()


def describe(path: Path, frame: int | None = None) -> Series:
    """Any file but a picture, from its header alone. `frame` picks one volume of a 4D file."""
    with explain_read_errors():
        match file_format(path):
            case "dicom":
                return stack_frames(read_header(path), frame)
            case "gzip" | "nifti" | "mgh" | "pair" as form:
                return describe_nibabel(path, form, frame)
            case "nrrd" | "metaimage" as form:
                return describe_itk(path, form, frame)
        if not path.stat().st_size:
            raise CalfuseError("is empty")
        if path.is_file():
            with path.open("rb") as file:  # A lack of permission speaks for itself.
                if file.read(4) == b"PK\x03\x04":
                    raise CalfuseError("is a zip archive. Unzip it, and give calfuse the folder")
    raise CalfuseError("is not a JPEG, PNG, TIFF, BMP, WebP, DICOM, NIfTI, Analyze, MGZ, NRRD or MetaImage file")
