"""The one way from a file to a slice. A file's content decides its format, never its name."""

import re
from pathlib import Path

import numpy as np
from PIL import Image

from calfuse.errors import CalfuseError, first_line
from calfuse.reading.dicom import read_dicom
from calfuse.reading.nifti import read_nifti
from calfuse.reading.pictures import read_picture, read_tiff
from calfuse.reading.scan import Scan

# A DICOM file's preamble may hold another format's signature, so DICOM comes first.
_SIGNATURES = {
    "dicom": rb".{128}DICM|\x08\x00[\x00\x05\x08\x16]\x00",
    "picture": rb"\xff\xd8\xff|\x89PNG|BM.{4}\x00{4}|RIFF.{4}WEBP",
    "tiff": rb"II[*+]\x00|MM\x00[*+]",
    "gzip": rb"\x1f\x8b",
    "nifti": rb".{344}n\+1|.{4}n\+2",
}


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


def read_scan(path: Path) -> Scan:
    """Read any supported file. The error's message is the cause alone, worded to follow the file's name."""
    try:
        match file_format(path):
            case "dicom":
                return read_dicom(path)
            case "picture":
                return read_picture(path)
            case "tiff":
                return read_tiff(path)
            case "gzip" | "nifti" as kind:
                return read_nifti(path, compressed=kind == "gzip")
        if not path.stat().st_size:
            raise CalfuseError("is empty")
        if path.is_file():
            path.open("rb").close()  # Let a lack of permission speak for itself.
        raise CalfuseError("is not a JPEG, PNG, TIFF, BMP, WebP, DICOM or NIfTI file")
    except CalfuseError:
        raise
    except FileNotFoundError as error:
        raise CalfuseError("does not exist") from error
    except Exception as error:  # Each decoder fails in its own way on a damaged file.
        raise CalfuseError(f"cannot be read: {first_line(error)}") from error


def resize(grey: np.ndarray, size: int) -> np.ndarray:
    """Stretch an 8-bit slice to a square, as the paper does."""
    return np.array(Image.fromarray(grey).resize((size, size), Image.Resampling.BILINEAR))
