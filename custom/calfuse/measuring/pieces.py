"""A mask's separate lesions."""

import numpy as np
from scipy import ndimage

from calfuse.errors import CalfuseError
from calfuse.reading.grid import Grid

# Raters leave specks. A piece of a mask under this size counts as a lesion only if it is the largest.
SMALLEST_ML = 0.05
# A true lesion is found if the outlines that touch it reach this Dice with it.
LEAST_DICE = 0.1
# A speck this near a lesion is part of it.
_NEAR_MM = 5
_MOST_LESIONS = 255


def pieces(mask: np.ndarray, grid: Grid) -> np.ndarray:
    """A mask's lesions, numbered. Voxels that touch, even at a corner, belong together."""
    labels = ndimage.label(mask, np.ones((3, 3, 3)))[0]
    sizes = np.bincount(labels.ravel()) * grid.voxel_ml
    sizes[0] = 0
    return labels * ((sizes >= SMALLEST_ML) | (sizes == sizes.max()))[labels]


def numbered(outline: np.ndarray, whole: np.ndarray, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Both masks with every voxel kept, and each lesion's number, largest first. The rest goes to the nearest one."""
    lesions, around = np.zeros(grid.shape, np.uint8), whole.astype(np.uint8)
    if not outline.any():
        return lesions, around
    (box,) = ndimage.find_objects((outline | whole).view(np.uint8))
    inside, large = outline[box], pieces(outline[box], grid)
    distance, nearest = ndimage.distance_transform_edt(large == 0, grid.steps, return_indices=True)
    far = ndimage.label(inside & (distance > _NEAR_MM), np.ones((3, 3, 3)))[0]
    labels = np.where(far, far + large.max(), large[tuple(nearest)])
    sizes = np.bincount(labels[inside], minlength=labels.max() + 1)
    if np.count_nonzero(sizes) > _MOST_LESIONS:
        raise CalfuseError(f"has a mask in {np.count_nonzero(sizes)} separate pieces, and the limit is {_MOST_LESIONS}")
    labels = (np.argsort(np.argsort(-sizes, kind="stable")) + 1)[labels]
    lesions[box], around[box] = labels * inside, labels * whole[box]
    return lesions, around


def dice(first: np.ndarray, second: np.ndarray) -> float:
    """Two empty masks agree."""
    total = np.count_nonzero(first) + np.count_nonzero(second)
    return 2 * np.count_nonzero(np.logical_and(first, second)) / total if total else 1.0


def match(outlined: np.ndarray, true: np.ndarray) -> dict[int, set[int]]:
    """For each true lesion that is found, the outlined lesions that find it. Both maps are numbered."""
    sizes, true_sizes = np.bincount(outlined.ravel()), np.bincount(true.ravel())
    matches = {}
    for lesion in np.flatnonzero(true_sizes[1:]) + 1:
        inside = outlined[true == lesion]
        touching = np.unique(inside[inside > 0])
        if 2 * np.count_nonzero(inside) / (sizes[touching].sum() + true_sizes[lesion]) >= LEAST_DICE:
            matches[int(lesion)] = set(touching.tolist())
    return matches
