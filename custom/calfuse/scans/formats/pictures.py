"""JPEG, PNG, TIFF, BMP and WebP."""

import warnings
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageOps

from calfuse.errors import CalfuseError
from calfuse.scans.grid import FROM_LPS, Grid
from calfuse.scans.scan import MAX_PIXELS, Metadata, Scan, check_size, luma
from calfuse.scans.sequences import colourful, sequence_from_name

# Our own limit applies, from the same header, so Pillow's warning at 89 megapixels says nothing new.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

_SEVERAL = "holds {} pictures with no orientation; save the volume as NIfTI or DICOM, or each slice as a file"
_PNG_BIT_DEPTH_OFFSET = 24


def read_picture(path: Path) -> Scan:
    # Given a path, Pillow would map an uncompressed TIFF into memory, and scramble it if it is also turned.
    with path.open("rb") as file:
        try:
            picture = Image.open(file, formats=["JPEG", "PNG", "TIFF", "BMP", "WEBP"])
        except Image.DecompressionBombError as error:
            raise CalfuseError(f"is past the limit of {MAX_PIXELS // 10**6} megapixels a slice") from error
        check_size(picture.height, picture.width)
        if picture.format in ("PNG", "WEBP") and getattr(picture, "is_animated", False):
            raise CalfuseError(_SEVERAL.format("several"))
        if picture.format == "PNG" and picture.mode in ("RGB", "RGBA"):
            data = path.read_bytes()
            if data[_PNG_BIT_DEPTH_OFFSET] == 16:  # Pillow would drop the low byte of each sample.
                orientation = picture.getexif().get(ExifTags.Base.Orientation, 1)
                return _scan(_upright(_deep_grey(imagecodecs.png_decode(data)), orientation), path)
        coloured = picture.mode in ("RGB", "RGBA") and colourful(np.asarray(picture.resize((128, 128)).convert("RGB")))
        return _scan(_grey(ImageOps.exif_transpose(picture)), path, coloured)


def read_tiff(path: Path) -> Scan:
    """Pillow reads 8-bit TIFF. It misreads or refuses several deeper kinds, so tifffile reads those."""
    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages.first
        check_size(page.imagelength, page.imagewidth)
        if (pictures := sum(not other.aspage().is_reduced for other in tiff.pages)) > 1:
            raise CalfuseError(_SEVERAL.format(pictures))
        if page.dtype in (np.uint8, np.bool_):
            return read_picture(path)
        values = page.asarray()
        values = _deep_grey(np.moveaxis(values, page.axes.index("S"), -1) if "S" in page.axes else values)
        if page.photometric in (tifffile.PHOTOMETRIC.MINISWHITE, tifffile.PHOTOMETRIC.SEPARATED):
            values = -values.astype(np.float64)
        return _scan(_upright(values, page.tags.valueof("Orientation", 1)), path)


def _scan(values: np.ndarray, path: Path, coloured: bool = False) -> Scan:
    grid = Grid((*values.shape[::-1], 1), FROM_LPS, acquired=2, placed=False, sized=False)
    metadata = Metadata(sequence="screenshot" if coloured else sequence_from_name(path.name))
    return Scan.of_volume(values.T[..., None], grid, metadata, path)


def _grey(picture: Image.Image) -> np.ndarray:
    if picture.mode.startswith("I"):
        return np.asarray(picture)
    if not picture.has_transparency_data:
        return np.asarray(picture.convert("L"))
    rgba = picture.convert("RGBA")
    return np.asarray(rgba.convert("L")) * (np.asarray(rgba.getchannel("A")) > 0)


def _deep_grey(values: np.ndarray) -> np.ndarray:
    if values.ndim == 2:
        return values
    return luma(values) if values.shape[-1] >= 3 else values[..., 0]


def _upright(values: np.ndarray, orientation: int) -> np.ndarray:
    """Apply an EXIF orientation, 1 to 8."""
    values = values.T if orientation >= 5 else values
    values = values[:, ::-1] if orientation in (2, 3, 6, 7) else values
    return values[::-1] if orientation in (3, 4, 7, 8) else values
