"""NIfTI, Analyze and MGZ through nibabel, NRRD and MetaImage through SimpleITK, and images in memory."""

import gzip
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import SimpleITK
from numpy.lib.recfunctions import structured_to_unstructured

from calfuse.errors import CalfuseError, explain_read_errors
from calfuse.scans.formats.sidecars import file_metadata
from calfuse.scans.grid import FROM_LPS, Grid
from calfuse.scans.scan import Metadata, Scan, Series, check_grid, chosen_frame, luma

_NO_ORIENTATION = "states no orientation, so its slices may be turned or mirrored"
_MILLIMETRES = {"meter": 1000, "m": 1000, "cm": 10, "micron": 0.001, "um": 0.001, "µm": 0.001}
# No scan's field of view, in millimetres, lies outside this.
_PLAUSIBLE = (1, 5000)
_STATES_SPACING = re.compile(r"^(space directions:|spacings:|Element(Spacing|Size) *=)", re.MULTILINE)
_NRRD_UNIT = re.compile(r'^(?:space )?units: *"([^"]*)"', re.MULTILINE)


def describe_nibabel(path: Path, form: str, frame: int | None) -> Series:
    with _opened(path, form) as image:
        grid, warning = nibabel_grid(image)
        scaled = (image.dataobj.slope, image.dataobj.inter) != (1, 0)
        check_grid(grid, image.dataobj.dtype.itemsize + (4 if scaled else 0))
    metadata, read = replace(file_metadata(path), warning=warning), partial(_read_nibabel, path, form, frame, grid)
    return Series((path,), grid, metadata, partial(read, metadata), frames=math.prod(image.shape[3:]))


def describe_itk(path: Path, form: str, frame: int | None) -> Series:
    reader = _itk_reader(path, form)
    with path.open("rb") as file:  # ITK does not pass on NRRD's units, nor say which values were missing.
        header = file.read(100_000).decode(errors="replace")
    stated = replace(itk_grid(reader), sized=bool(_STATES_SPACING.search(header)))
    unit = _NRRD_UNIT.search(header)
    grid, warning = _in_millimetres(stated, unit[1] if unit else "")
    if form == "nrrd" and "\nspace directions:" not in header:
        grid, warning = replace(grid, placed=False), _NO_ORIENTATION
    volumes = math.prod(reader.GetSize()[3:]) * reader.GetNumberOfComponents()
    sample = SimpleITK.Image([1, 1], reader.GetPixelID()).GetSizeOfPixelComponent()
    check_grid(grid, 2 * sample * volumes)  # ITK's copy and ours.
    metadata = replace(file_metadata(path), warning=warning)
    return Series((path,), grid, metadata, partial(_read_itk, path, form, frame, grid, metadata, stated), volumes)


def nrrd_fields(path: Path) -> dict[str, str]:
    reader = _itk_reader(path, "nrrd")
    return {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}


def nibabel_grid(image: Any) -> tuple[Grid, str]:
    """The grid in millimetres, and a warning if the header leaves some of it to a guess."""
    header = image.header
    acquired = header.get_dim_info()[2] if hasattr(header, "get_dim_info") else None
    affine, placed = _orientation(image)
    grid = Grid((*map(int, image.shape), 1, 1)[:3], affine, acquired, placed)
    unit = nibabel.nifti1.unit_codes.label.get(int(header["xyzt_units"]) % 8, "") if _is_nifti(image) else ""
    grid, warning = _in_millimetres(grid, str(unit))
    return grid, warning if placed else _NO_ORIENTATION


def itk_grid(image: Any) -> Grid:
    """Of a SimpleITK image, or of a reader that has read a header."""
    dimensions = image.GetDimension()
    space, affine = min(dimensions, 3), np.eye(4)
    affine[:space, :space] = (np.reshape(image.GetDirection(), (dimensions, -1)) * image.GetSpacing())[:space, :space]
    affine[:space, 3] = image.GetOrigin()[:space]
    return Grid((*image.GetSize(), 1)[:3], FROM_LPS @ affine)


def grey(values: np.ndarray) -> np.ndarray:
    """Colour by its luma, and a complex number by its magnitude."""
    if values.dtype.names:
        return luma(structured_to_unstructured(values))
    return np.abs(values) if np.iscomplexobj(values) else values


@contextmanager
def _opened(path: Path, form: str) -> Iterator[Any]:
    if form == "pair":
        yield nibabel.load(path)
        return
    with gzip.open(path) if form == "gzip" else path.open("rb") as stream:
        start = stream.read(348)
        stream.seek(0)
        kinds = {nibabel.Nifti2Image: start[4:7] == b"n+2", nibabel.Nifti1Image: start[344:347] == b"n+1"}
        if kind := next((kind for kind, matches in kinds.items() if matches), None):
            yield kind.from_stream(stream)  # type: ignore[attr-defined]
        elif start[:4] == b"\0\0\0\1":
            yield nibabel.MGHImage.from_stream(stream)  # type: ignore[arg-type]
        else:
            raise CalfuseError("is compressed, and is not a NIfTI or MGZ file; unpack it if it is an archive")


def _read_nibabel(path: Path, form: str, frame: int | None, grid: Grid, metadata: Metadata) -> Scan:
    with explain_read_errors(), _opened(path, form) as image:
        volume = chosen_frame(frame, math.prod(image.shape[3:]))
        proxy, chosen = image.dataobj, np.unravel_index(volume, image.shape[3:], "F")
        # nibabel would scale in float64, at four times the memory.
        layout = tuple(map(int, proxy.shape)), proxy.dtype, proxy.offset
        stored = nibabel.arrayproxy.ArrayProxy(proxy.file_like, layout, mmap=False)
        values = stored[(..., *map(int, chosen))] if chosen else stored.get_unscaled()
        values = grey(values.reshape(grid.shape, order="F"))
        if (proxy.slope, proxy.inter) != (1, 0):
            values = values.astype(np.float32)
            values *= proxy.slope
            values += proxy.inter
        return Scan.of_volume(values, grid, metadata, path, image.header if _is_nifti(image) else None)


def _read_itk(path: Path, form: str, frame: int | None, grid: Grid, metadata: Metadata, stated: Grid) -> Scan:
    with explain_read_errors():
        image = _itk_reader(path, form).Execute()
        values = SimpleITK.GetArrayFromImage(image)
    values = np.moveaxis(values, -1, 0) if image.GetNumberOfComponentsPerPixel() > 1 else values
    header = None
    if not np.allclose(stated.affine, grid.affine):
        # ITK and the viewers built on it ignore NRRD's units, so a mask lies on the scan only in the file's numbers.
        header = nibabel.Nifti1Image(np.zeros((1, 1, 1), np.uint8), stated.affine).header
    volumes = values.reshape(-1, *grid.shape[::-1])
    return Scan.of_volume(volumes[chosen_frame(frame, len(volumes))].T, grid, metadata, path, header)


def _itk_reader(path: Path, form: str) -> Any:
    if re.search("[\ud800-\udfff]", str(path)):  # SimpleITK would end the process.
        raise CalfuseError("has a path that is not UTF-8, which its format's reader cannot open; rename it")
    reader = SimpleITK.ImageFileReader()
    reader.SetImageIO({"nrrd": "NrrdImageIO", "metaimage": "MetaImageIO"}[form])
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    return reader


def _is_nifti(image: Any) -> bool:
    return isinstance(image.header, nibabel.Nifti1Header)


def _orientation(image: Any) -> tuple[np.ndarray, bool]:
    if not _is_nifti(image):
        return np.array(image.affine, float), isinstance(image, nibabel.MGHImage)
    for form in (image.header.get_sform, image.header.get_qform):
        affine, code = form(coded=True)
        if code and np.isfinite(affine).all() and np.linalg.matrix_rank(affine[:3, :3]) == 3:
            return affine, True
    steps = np.abs(image.header["pixdim"][1:4])
    return np.diag([*np.where(steps > 0, steps, 1), 1]), False  # NIfTI's own fallback.


def _in_millimetres(grid: Grid, unit: str) -> tuple[Grid, str]:
    extent, factor = float((grid.steps * grid.shape).max()), _MILLIMETRES.get(unit, 1)
    if _PLAUSIBLE[0] <= extent * factor <= _PLAUSIBLE[1]:
        return replace(grid, affine=np.diag([factor, factor, factor, 1]) @ grid.affine), ""
    if _PLAUSIBLE[0] <= extent <= _PLAUSIBLE[1]:
        return grid, f"states its sizes in {unit}, which no scan fits, so they were taken as millimetres"
    if 1 in grid.shape:  # A single slice's size decides nothing.
        return grid, ""
    raise CalfuseError(f"is {extent * factor:.3g} mm across by its header; correct its voxel size or its units")


def scan_of(image: Any) -> Scan:
    """From a nibabel image, a SimpleITK image or a MONAI `MetaTensor`."""
    if isinstance(image, nibabel.spatialimages.SpatialImage):
        grid, warning = nibabel_grid(image)
        name = image.get_filename()
        metadata = replace(file_metadata(Path(name)) if name else Metadata(), warning=warning)
        return _scan(grey(np.asanyarray(image.dataobj)), grid, metadata)
    if isinstance(image, SimpleITK.Image):
        return _scan(SimpleITK.GetArrayFromImage(image).T, itk_grid(image), Metadata())
    if hasattr(image, "as_tensor") and _has_geometry(image):
        values = image.as_tensor().detach().cpu().float().numpy()
        affine = image.affine.numpy().reshape(4, 4)
        affine = FROM_LPS @ affine if image.meta.get("space") == "LPS" else affine
        channel_last = image.ndim > 3 and image.meta.get("original_channel_dim") == -1 and len(values) > 1
        return _scan(values, Grid(values.shape[:3] if channel_last else values.shape[-3:], affine), Metadata())
    raise CalfuseError(
        f"This {type(image).__name__} has no geometry, so its voxel size and its left and right are unknown. Give a "
        "path, a nibabel or SimpleITK image, or a MetaTensor with its affine, as in nibabel.Nifti1Image(array, affine)."
    )


def _has_geometry(image: Any) -> bool:
    """A MetaTensor that was given no affine has the identity."""
    if image.ndim < 3 or image.affine.numel() != 16:
        return False
    return "original_affine" in image.meta or not np.array_equal(image.affine.reshape(4, 4), np.eye(4))


def _scan(values: np.ndarray, grid: Grid, metadata: Metadata) -> Scan:
    if (volumes := values.size // math.prod(grid.shape)) != 1:
        raise CalfuseError(f"The image holds {volumes} volumes or channels. Give the contrast T1 alone.")
    check_grid(grid, values.itemsize)
    return Scan.of_volume(values.reshape(grid.shape), grid, metadata)
