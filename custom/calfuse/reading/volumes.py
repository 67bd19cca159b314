"""NIfTI-1, NIfTI-2 and Analyze through nibabel; NRRD and MetaImage through SimpleITK."""

import gzip
import math
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from calfuse.errors import CalfuseError
from calfuse.reading.grid import Grid
from calfuse.reading.scan import About, Scan, check_size, chosen_frame, luma

_NO_ORIENTATION = "states no orientation, so its slices may be turned or mirrored"


def read_nifti(path: Path, compressed: bool, frame: int | None = None) -> Scan:
    with gzip.open(path) if compressed else path.open("rb") as stream:
        header = stream.read(348)
        stream.seek(0)
        if header[4:7] != b"n+2" and header[344:347] != b"n+1":
            raise CalfuseError("is compressed, and is not a NIfTI file")
        image = (nibabel.Nifti2Image if header[4:7] == b"n+2" else nibabel.Nifti1Image).from_stream(stream)  # type: ignore[arg-type]
        return _from_nibabel(image, frame)


def read_pair(path: Path, frame: int | None = None) -> Scan:
    """An .hdr with its .img."""
    return _from_nibabel(nibabel.load(path), frame)


def read_itk(path: Path, kind: str, frame: int | None = None) -> Scan:
    import SimpleITK  # It takes a fifth of a second, and few sets need it.

    reader = SimpleITK.ImageFileReader()
    reader.SetImageIO({"nrrd": "NrrdImageIO", "metaimage": "MetaImageIO"}[kind])
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    size, dimensions = reader.GetSize(), reader.GetDimension()
    volumes, space = math.prod(size[3:]) * reader.GetNumberOfComponents(), min(dimensions, 3)
    affine = np.eye(4)
    affine[:space, :space] = (np.reshape(reader.GetDirection(), (dimensions, -1)) * reader.GetSpacing())[:space, :space]
    affine[:space, 3] = reader.GetOrigin()[:space]
    grid = Grid((*size, 1)[:3], np.diag([-1, -1, 1, 1]) @ affine)
    chosen = chosen_frame(frame, volumes)
    sample = SimpleITK.Image([1, 1], reader.GetPixelID()).GetSizeOfPixelComponent()
    _check(grid, 2 * sample * volumes)  # ITK's copy and ours.
    values = SimpleITK.GetArrayFromImage(reader.Execute())
    values = np.moveaxis(values, -1, 0) if reader.GetNumberOfComponents() > 1 else values
    return _scan(values.reshape(volumes, *grid.shape[::-1])[chosen].T, grid)


def _from_nibabel(image: Any, frame: int | None) -> Scan:
    affine, warning = _orientation(image.header, image.affine)
    acquired = image.header.get_dim_info()[2] if hasattr(image.header, "get_dim_info") else None
    grid = Grid((*map(int, image.shape), 1, 1)[:3], affine, acquired)
    chosen = np.unravel_index(chosen_frame(frame, math.prod(image.shape[3:])), image.shape[3:], "F")
    proxy = image.dataobj
    scaled = (proxy.slope, proxy.inter) != (1, 0)
    _check(grid, proxy.dtype.itemsize + 4 * scaled)
    # nibabel would scale in float64, at four times the memory.
    stored = nibabel.arrayproxy.ArrayProxy(proxy.file_like, (proxy.shape, proxy.dtype, proxy.offset), mmap=False)
    values = (stored[(..., *map(int, chosen))] if chosen else stored.get_unscaled()).reshape(grid.shape, order="F")
    if values.dtype.names:
        values = luma(structured_to_unstructured(values))
    if np.iscomplexobj(values):
        values = np.abs(values)
    if scaled:
        values = values.astype(np.float32)
        values *= proxy.slope
        values += proxy.inter
    return _scan(values, grid, warning)


def _orientation(header: Any, usual: np.ndarray) -> tuple[np.ndarray, str]:
    if not hasattr(header, "get_sform"):
        return usual, _NO_ORIENTATION
    for form in (header.get_sform, header.get_qform):
        affine, code = form(coded=True)
        if code and np.isfinite(affine).all() and abs(np.linalg.det(affine)) > 1e-12:
            return affine, ""
    steps = np.abs(header["pixdim"][1:4])
    return np.diag([*np.where(steps > 0, steps, 1), 1]), _NO_ORIENTATION  # NIfTI's own fallback.


def _check(grid: Grid, voxel_bytes: float) -> None:
    height, width = np.delete(grid.shape, grid.axis).tolist()
    check_size(height, width, grid.shape[grid.axis], voxel_bytes)


def _scan(values: np.ndarray, grid: Grid, warning: str = "") -> Scan:
    heights = (np.arange(grid.shape[grid.axis]) * grid.steps[grid.axis]).tolist()
    return Scan(
        grid.slices(values),
        "",
        grid.spacing,
        heights,
        About(warning=warning, plane="" if warning else grid.plane),
        grid,
    )
