"""A mask as a NIfTI image that lies on its scan in every viewer."""

import gzip
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from PIL import Image

from calfuse.files import atomic_file
from calfuse.reading.scan import Scan
from calfuse.reading.segments import OWN_MASK


def nifti_mask(mask: np.ndarray, scan: Scan) -> nibabel.Nifti1Image:
    """On the input's own grid: a volume file's voxels, or a DICOM series' columns, rows and slices.

    Libraries disagree on which of NIfTI's two forms counts, and on its units, so the mask states what its scan does.
    """
    image, source = nibabel.Nifti1Image(mask, None, dtype=mask.dtype), scan.header
    unset: tuple[Any, int] = (None, 0)
    header, sform, qform = image.header, unset, unset
    header.set_zooms(scan.grid.steps if source is None else np.abs(source["pixdim"][1:4]))
    if source is not None:
        sform, qform = source.get_sform(coded=True), source.get_qform(coded=True)
    elif scan.grid.placed:
        sform = scan.grid.affine, 1
    header.set_sform(sform[0], int(sform[1]))
    if qform[1]:
        header.set_qform(qform[0], int(qform[1]))
    elif sform[1]:
        header.set_qform(_without_shear(sform[0], scan.grid.axis), int(sform[1]))
    header["xyzt_units"] = nibabel.nifti1.unit_codes["mm"] if source is None else source["xyzt_units"]
    header["descrip"] = f"{OWN_MASK} lesion numbers. Research only"
    return nibabel.Nifti1Image(mask, header.get_best_affine() if sform[1] or qform[1] else None, header)


def save_mask(mask: np.ndarray, scan: Scan, folder: Path, stem: str) -> str:
    """A single slice's is a PNG of the upright slice. Returns the file's name."""
    name = f"{stem}.png" if scan.grid.depth == 1 else f"{stem}.nii.gz"
    with atomic_file(folder / name) as file:
        if scan.grid.depth == 1:
            Image.fromarray(scan.grid.stack(mask)[0]).save(file, "PNG")
        else:
            file.write(gzip.compress(nifti_mask(mask, scan).to_bytes(), 1, mtime=0))
    return name


def _without_shear(affine: np.ndarray, slice_axis: int) -> np.ndarray:
    """ITK opens no sheared grid. Like its own DICOM reader, this keeps the first slice and each voxel's volume."""
    order = [*(axis for axis in range(3) if axis != slice_axis), slice_axis]
    directions, lengths = np.linalg.qr(affine[:3, order])
    square = affine.copy()
    square[:3, order] = directions * np.diag(lengths)
    return square
