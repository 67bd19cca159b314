"""NIfTI-1 and NIfTI-2, plain or gzipped."""

import gzip
import math
from pathlib import Path

import nibabel
import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from calfuse.errors import CalfuseError
from calfuse.reading.orientation import AXIAL, slice_normal, upright, upright_spacing
from calfuse.reading.scan import Scan, check_size, luma

# Spacings within 10% of the largest count as equally coarse.
_COARSE = 0.9


def read_nifti(path: Path, compressed: bool) -> Scan:
    """Slices across the coarsest axis, numbered by their index in the file."""
    with gzip.open(path) if compressed else path.open("rb") as stream:
        header = stream.read(348)
        stream.seek(0)
        if header[4:7] != b"n+2" and header[344:347] != b"n+1":
            raise CalfuseError("is compressed, and is not a NIfTI file")
        image = (nibabel.Nifti2Image if header[4:7] == b"n+2" else nibabel.Nifti1Image).from_stream(stream)  # type: ignore[arg-type]
        if (volumes := math.prod(image.shape[3:])) > 1:
            raise CalfuseError(f"is 4D, with {volumes} volumes; save the one to classify as a 3D file")
        shape = (*map(int, image.shape), 1, 1)[:3]
        assert image.affine is not None
        steps = image.affine[:3, :3].T * [-1, -1, 1]  # NIfTI's x points right and its y to the front.
        spacing = np.linalg.norm(steps, axis=1)
        directions = steps / spacing[:, None]
        axis = _slice_axis(shape, spacing, directions)
        first, second = (other for other in range(3) if other != axis)
        check_size(shape[first], shape[second], shape[axis])
        values = np.asanyarray(image.dataobj).reshape(shape)
    if values.dtype.names:
        values = luma(structured_to_unstructured(values))
    if np.iscomplexobj(values):
        values = np.abs(values)
    down, right = directions[first], directions[second]
    numbers = range(shape[axis])[:: 1 if slice_normal(down, right) @ directions[axis] > 0 else -1]
    stack = np.moveaxis(values, axis, 0)
    slices = {number: upright(stack[number], down, right) for number in numbers}
    return Scan(slices, spacing=upright_spacing((float(spacing[first]), float(spacing[second])), down, right))


def _slice_axis(shape: tuple[int, ...], spacing: np.ndarray, directions: np.ndarray) -> int:
    if 1 in shape:
        return shape.index(1)
    coarse = np.flatnonzero(spacing >= _COARSE * spacing.max())
    return int(coarse[0] if len(coarse) == 1 else np.abs(directions[:, AXIAL]).argmax())
