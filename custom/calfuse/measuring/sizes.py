"""How large a lesion is."""

import numpy as np
from scipy import ndimage

from calfuse.reading.grid import Grid

_ANGLES = np.radians(np.arange(0, 180, 4))
_DIRECTIONS = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])
# Lines are sampled this many times across a lesion.
_SAMPLES = 128


def diameters(mask: np.ndarray, grid: Grid) -> tuple[float, float]:
    """In millimetres: the longest line on any axial slice, and the longest that crosses it at right angles.

    Both lie wholly inside the lesion, so neither spans a cavity or the gap between two lobes.
    """
    axial = grid.cut("axial")
    to_millimetres = (axial.affine @ axial.from_stack)[:3, 1:3]
    in_plane = np.linalg.qr(to_millimetres).R  # Keeps lengths and angles, also on a sheared grid.
    stack = axial.stack(mask)
    planes = [plane for plane in stack[ndimage.find_objects(stack.view(np.uint8))[0]] if plane.any()]
    voxel = np.abs(_DIRECTIONS @ in_plane).max(1)
    widths = np.array([np.ptp(np.argwhere(plane) @ in_plane.T @ _DIRECTIONS.T, axis=0) + voxel for plane in planes])
    best = (0.0, 0.0)
    # No line is longer than its slice is wide in that direction, so the narrow ones need no look.
    for index in np.argsort(-widths, axis=None):
        plane, direction = np.unravel_index(index, widths.shape)
        if widths[plane, direction] <= best[0] * (1 + 1 / _SAMPLES):
            break
        best = max(best, _lines(planes[plane], in_plane, _DIRECTIONS[direction]))
    return best


def _lines(plane: np.ndarray, in_plane: np.ndarray, direction: np.ndarray) -> tuple[float, float]:
    turned = np.array([[-direction[1], direction[0]], direction]) @ in_plane
    places, margin = np.argwhere(plane) @ turned.T, np.abs(turned).sum(1)
    low, size = places.min(0) - margin, np.ptp(places, axis=0) + 2 * margin
    step, to_plane = size.max() / _SAMPLES, np.linalg.inv(turned)
    shape = tuple(np.ceil(size / step).astype(int) + 1)
    values = ndimage.affine_transform(plane, to_plane * step, to_plane @ low, shape, np.float32, 1, "grid-constant")
    along, across = _runs(values >= 0.5), _runs(values.T >= 0.5).T
    longest = along == along.max()
    rows = np.flatnonzero(longest.any(1))
    middle = rows[len(rows) // 2]
    return float(along.max() * step), float(across[middle, longest[middle]].max() * step)


def _runs(inside: np.ndarray) -> np.ndarray:
    """For each place, the length of the unbroken run along its row."""
    numbers = ndimage.label(inside, [[0, 0, 0], [1, 1, 1], [0, 0, 0]])[0]
    return np.bincount(numbers.ravel())[numbers] * inside
