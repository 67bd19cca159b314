"""Whole heads drawn around the ICBM152 template, with lesions of known size and place."""

import functools

import nibabel
import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from calfuse.locations import TEMPLATE
from calfuse.scans.formats.volumes import scan_of

LEFT_FRONTAL, RIGHT_PARIETAL = (-28, 36, 22), (34, -52, 48)


@functools.cache
def _template():
    image = nibabel.load(TEMPLATE).slicer[::2, ::2, ::2]
    return np.pad(image.get_fdata(), 5), image.affine @ from_matvec(np.eye(3), (-5, -5, -5))


def whole_head(lesions=(), scalp=True, turn=(0, 0, 0), shift=(0, 0, 0)):
    """An image of 2 mm voxels, and its lesions' numbers. A lesion is a place in MNI millimetres and a radius."""
    values, affine = _template()
    brain = ndimage.binary_fill_holes(values > 30)
    outside = ndimage.distance_transform_edt(~brain)
    values = np.where(scalp & (outside > 2) & (outside < 5), 240, values)
    places, numbers = apply_affine(affine, np.moveaxis(np.indices(values.shape), 0, -1)), np.zeros(values.shape, int)
    for number, (centre, radius) in enumerate(lesions, 1):
        numbers[np.linalg.norm(places - centre, axis=-1) < radius] = number
    motion = from_matvec(Rotation.from_euler("xyz", turn, degrees=True).as_matrix(), shift)
    return nibabel.Nifti1Image(np.where(numbers, 330, values).astype("f4"), motion @ affine), numbers


def as_scan(values, affine):
    return scan_of(nibabel.Nifti1Image(values.astype("f4"), affine))
