import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from calfuse import CalfuseError
from calfuse.scans.scan import check_size, to_8_bit
from generated import asymmetric, grey_slices

GREY = asymmetric()
DEEP = GREY.astype(np.uint16) * 13 + 100
PICTURE = Image.fromarray(GREY)


def shuffled_palette():
    order = np.random.default_rng(0).permutation(256).astype(np.uint8)
    picture = Image.fromarray(np.argsort(order).astype(np.uint8)[GREY])
    picture.putpalette(order.repeat(3).tobytes())
    return picture


LOSSLESS = {
    **{f"{mode}.png": lambda p, mode=mode: PICTURE.convert(mode).save(p) for mode in ("L", "LA", "RGB", "RGBA")},
    **{f"{mode}.tif": lambda p, mode=mode: PICTURE.convert(mode).save(p) for mode in ("L", "RGB", "CMYK", "I", "F")},
    "palette.png": lambda p: shuffled_palette().save(p),
    "palette.bmp": lambda p: shuffled_palette().save(p),
    "rgb.bmp": lambda p: PICTURE.convert("RGB").save(p),
    "lossless.webp": lambda p: PICTURE.save(p, lossless=True),
    "16.png": lambda p: Image.fromarray(DEEP).save(p),
    "16-rgb.png": lambda p: p.write_bytes(imagecodecs.png_encode(np.dstack([DEEP] * 3))),
    "16-alpha.png": lambda p: p.write_bytes(imagecodecs.png_encode(np.dstack([DEEP, np.full_like(DEEP, 65535)]))),
    "16-lzw.tif": lambda p: tifffile.imwrite(p, DEEP, compression="lzw"),
    "16-big-endian.tif": lambda p: tifffile.imwrite(p, DEEP, byteorder=">"),
    "16-white-is-0.tif": lambda p: tifffile.imwrite(p, 65535 - DEEP, photometric="miniswhite"),
    "16-planar.tif": lambda p: tifffile.imwrite(p, np.stack([DEEP] * 3), photometric="rgb", planarconfig="separate"),
    "signed.tif": lambda p: tifffile.imwrite(p, DEEP.astype(np.int16) - 2000),
    "float64.tif": lambda p: tifffile.imwrite(p, GREY / 255),
    "really-png.jpg": lambda p: PICTURE.save(p, "PNG"),
    "UPPER.PNG": lambda p: PICTURE.save(p),
    "no-extension": lambda p: PICTURE.save(p, "TIFF"),
}


@pytest.mark.parametrize("name", LOSSLESS)
def test_every_lossless_form_gives_the_same_slice(tmp_path, name):
    LOSSLESS[name](tmp_path / name)
    np.testing.assert_array_equal(grey_slices(tmp_path / name)[0], GREY)


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_jpeg_differs_only_by_its_compression(tmp_path, mode):
    PICTURE.convert(mode).save(tmp_path / "a.jpg", quality=100)
    np.testing.assert_allclose(grey_slices(tmp_path / "a.jpg")[0], GREY.astype(int), atol=2)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name, values", [("8.png", GREY), ("16.png", DEEP), ("8.tif", GREY), ("16.tif", DEEP)])
def test_exif_orientation_is_applied(tmp_path, name, values, orientation):
    seen = PICTURE.copy()
    seen.getexif()[274] = orientation
    Image.fromarray(values).save(tmp_path / name, exif=seen.getexif())
    np.testing.assert_array_equal(grey_slices(tmp_path / name)[0], ImageOps.exif_transpose(seen))


def test_a_transparent_background_is_black(tmp_path):
    Image.fromarray(np.dstack([np.where(GREY, GREY, 255), 255 * (GREY > 0)]).astype(np.uint8)).save(tmp_path / "a.png")
    np.testing.assert_array_equal(grey_slices(tmp_path / "a.png")[0], GREY)


@pytest.mark.parametrize(
    "values, expected",
    [
        (np.array([10, 20], np.uint8), [10, 20]),
        (np.array([10, 12, 20], np.uint16), [0, 51, 255]),
        (np.array([-32768, 32767], np.int16), [0, 255]),
        (np.array([np.nan, 1, 3, np.inf]), [0, 0, 255, 0]),
        (np.array([7.0, 7.0]), [0, 0]),
    ],
)
def test_only_deep_data_is_scaled(values, expected):
    assert to_8_bit(values).tolist() == expected


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "BMP", "WEBP"])
def test_a_truncated_file_is_an_error(tmp_path, kind):
    PICTURE.save(path := tmp_path / "a", kind)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(CalfuseError, match="cannot be read"):
        grey_slices(path)


def test_a_stack_of_pages_is_refused(tmp_path):
    PICTURE.save(tmp_path / "a.tif", save_all=True, append_images=[PICTURE])
    with pytest.raises(CalfuseError, match="2 pictures"):
        grey_slices(tmp_path / "a.tif")


@pytest.mark.parametrize("side", [5_001, 60_000])
def test_an_oversized_picture_is_refused_from_its_header(tmp_path, side):
    PICTURE.save(path := tmp_path / "a.png")
    data = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(CalfuseError, match="25 megapixels"):
        grey_slices(path)


def test_the_limits_themselves_are_allowed():
    check_size(5_000, 5_000, 16)
    with pytest.raises(CalfuseError, match="400 million voxels"):
        check_size(5_000, 5_000, 17)
