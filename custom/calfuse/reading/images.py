"""An image that is already in memory, as a scan."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import SimpleITK

from calfuse.errors import CalfuseError
from calfuse.reading.grid import FROM_LPS, Grid
from calfuse.reading.scan import Metadata, Scan, check_grid
from calfuse.reading.side_files import file_metadata
from calfuse.reading.volumes import grey, itk_grid, nibabel_grid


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
