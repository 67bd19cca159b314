"""How large a lesion is."""

import numpy as np
from scipy import ndimage
from scipy.spatial import ConvexHull, distance

from calfuse.reading.grid import Grid

_EDGES = np.array([[0.5, 0], [-0.5, 0], [0, 0.5], [0, -0.5]])


def diameters(mask: np.ndarray, grid: Grid) -> tuple[float, float]:
    """The longest diameter on any axial slice, and the widest extent at right angles to it there, in millimetres."""
    axial = grid.cut("axial")
    to_millimetres = (axial.affine @ axial.from_stack)[:3, 1:3]
    in_plane = np.linalg.qr(to_millimetres).R  # Keeps lengths and angles, also on a sheared grid.
    stack = axial.stack(mask)
    return max(
        _on_slice(plane, in_plane) for plane in stack[ndimage.find_objects(stack.view(np.uint8))[0]] if plane.any()
    )


def _on_slice(mask: np.ndarray, in_plane: np.ndarray) -> tuple[float, float]:
    rim = np.argwhere(mask & ~ndimage.binary_erosion(mask))
    points = (rim[:, None] + _EDGES).reshape(-1, 2) @ in_plane.T
    points = points[ConvexHull(points).vertices]
    apart = distance.cdist(points, points)
    first, second = np.unravel_index(apart.argmax(), apart.shape)
    along = (points[second] - points[first]) / apart.max()
    return float(apart.max()), float(np.ptp(points @ [-along[1], along[0]]))
