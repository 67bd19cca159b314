"""A whole scan without what would mislead the network: noise for air, shoulders, and shading."""

import numpy as np
import SimpleITK
from scipy import ndimage

from calfuse.scans.grid import Grid
from calfuse.scans.preprocessing.head import finite, head_levels

_WORKING_MM = 4.0
# From the top of the scalp: the head is at its widest within the first, and the brain has ended by the second.
_WIDEST_MM, _LOWEST_MM = 110, 200


def clean_head(voxels: np.ndarray, grid: Grid) -> np.ndarray:
    """`clean` for the box around the head, with air outside it. Where the head lies in the grid then does not matter.

    The box ends where the head's section falls under 2% of its largest, since noise and ghosts never end.
    """
    values = finite(voxels)
    tissue = values > np.mean(head_levels(values))  # Half of the usual threshold keeps a side that shading has dimmed.
    areas = (tissue.sum(axes) for axes in ((1, 2), (0, 2), (0, 1)))
    box = tuple(slice(shown[0], shown[-1] + 1) for shown in (np.flatnonzero(one >= 0.02 * one.max()) for one in areas))
    head = clean(values[box], grid)
    values[...], values[box] = head.min(), head
    return values


def clean(voxels: np.ndarray, grid: Grid) -> np.ndarray:
    """Float voxels on the same grid, with the background at 0."""
    values, axial = finite(voxels), grid.cut("axial")
    stack, steps = axial.stack(values), np.array([axial.thickness, *axial.spacing])
    every = np.maximum(1, np.rint(_WORKING_MM / steps)).astype(int)
    small, small_steps = stack[:: every[0], :: every[1], :: every[2]], steps * every
    if min(small.shape[1:]) < 8 or len(small) < 4:
        return values
    if (head := head_in_noise(stack, every)) is not None:
        floor = stack.min()
        for position, plane in enumerate(stack):
            plane[_enlarged(head, position, every, plane.shape) < 0.5] = floor
    background, threshold = head_levels(small)
    stack -= background
    if grid.placed:
        stack[: every[0] * below_head(small > threshold - background, small_steps)] = 0
    gain = shading(small, small > threshold - background, small_steps)
    for position, plane in enumerate(stack):
        plane /= _enlarged(gain, position, every, plane.shape)
    return np.maximum(values, 0, out=values)


def head_in_noise(stack: np.ndarray, every: np.ndarray) -> np.ndarray | None:
    """MP2RAGE's ratio image fills the air with noise as bright as tissue. There, the head is what is smooth."""
    planes = stack[:: every[0]]
    roughness = ndimage.uniform_filter(np.abs(planes - np.roll(planes, 1, 2)), (1, *(2 * every[1:] + 1)))
    roughness, small = (one[:, :: every[1], :: every[2]] for one in (roughness, planes - planes.min()))
    rows, columns = (side // 8 for side in small.shape[1:])
    corners = np.ix_(range(len(small)), np.r_[:rows, -rows:0], np.r_[:columns, -columns:0])
    middle = np.s_[len(small) // 4 : -(len(small) // 4), 3 * rows : -3 * rows, 3 * columns : -3 * columns]
    air, tissue = np.median(roughness[corners]), np.median(roughness[middle])
    if air <= 1.5 * tissue or np.median(small[corners]) < 0.25 * np.median(small[middle]):
        return None
    smooth = ndimage.binary_opening(roughness < 0.6 * air + 0.4 * tissue, np.ones((1, 3, 3)))
    return np.stack([ndimage.binary_fill_holes(plane) for plane in _largest(smooth)]).astype(np.float32)


def below_head(tissue: np.ndarray, steps: np.ndarray) -> int:
    """How many of these axial slices, from the lowest, show the neck's base or the shoulders."""
    body = _largest(ndimage.binary_opening(tissue, np.ones((1, 2, 2))) | ndimage.binary_opening(tissue))
    areas, widths = tissue.sum((1, 2)), np.array([np.ptp(np.nonzero(one)[1]) if one.any() else 0 for one in body])
    if not widths.any():
        return 0
    depth = (np.flatnonzero(areas > 0.03 * areas.max())[-1] - np.arange(len(areas))) * steps[0]
    head_width = widths[depth <= _WIDEST_MM].max()
    outside = (depth > _LOWEST_MM) | ((depth > _WIDEST_MM) & (widths > 1.25 * head_width) & (head_width > 0))
    return int(np.flatnonzero(outside)[-1]) + 1 if outside.any() else 0


def shading(small: np.ndarray, tissue: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """The gain that rises from one side of the head to the other: the tilt of the field that N4 finds.

    The rest of that field is left, since a bright scalp passes for gain, and the brain under it would be darkened.
    """
    if tissue.sum() < 500:
        return np.ones_like(small)
    image, mask = (SimpleITK.GetImageFromArray(one) for one in (small.clip(1e-6), tissue.astype(np.uint8)))
    for one in (image, mask):
        one.SetSpacing(steps[::-1].tolist())
    correction = SimpleITK.N4BiasFieldCorrectionImageFilter()
    # A single spline moves in small steps, which N4's own threshold would take for convergence.
    correction.SetMaximumNumberOfIterations([60])
    correction.SetConvergenceThreshold(1e-5)
    correction.SetBiasFieldFullWidthAtHalfMaximum(0.6)
    correction.SetNumberOfWorkUnits(1)  # More are no faster on so small a copy, and would move its last digits.
    correction.Execute(*(SimpleITK.Shrink(one, [2, 2, 2 if len(small) > 30 else 1]) for one in (image, mask)))
    field = SimpleITK.GetArrayFromImage(correction.GetLogBiasFieldAsImage(image))
    places = np.moveaxis(np.indices(small.shape), 0, -1) - np.argwhere(tissue).mean(0)
    tilt = places @ np.linalg.lstsq(places[tissue], field[tissue], rcond=None)[0]
    return np.exp(tilt.clip(tilt[tissue].min(), tilt[tissue].max()))


def _largest(mask: np.ndarray) -> np.ndarray:
    labels, count = ndimage.label(mask)
    return labels == np.bincount(labels.ravel())[1:].argmax() + 1 if count else mask


def _enlarged(small: np.ndarray, position: int, every: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """One full slice of an array that holds every so many voxels."""
    low, share = divmod(position / every[0], 1)
    plane = (1 - share) * small[int(low)] + share * small[min(int(low) + 1, len(small) - 1)]
    for axis, (size, step) in enumerate(zip(shape, every[1:], strict=True)):
        before, past = np.divmod(np.arange(size), step)
        shares = np.expand_dims(past / step, 1 - axis)
        plane = (1 - shares) * plane.take(before, axis) + shares * plane.take(before + 1, axis, mode="clip")
    return plane
