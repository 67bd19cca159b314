"""A mask's separate lesions, their overlap with other lesions, and their diameters."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from calfuse.errors import CalfuseError
from calfuse.scans.grid import Grid
from calfuse.scans.scan import Scan

# Raters leave specks. A piece of a mask under this size counts as a lesion only if it is the largest.
SMALLEST_ML = 0.05
# A true lesion is found if the outlines that touch it reach this Dice with it.
MIN_DICE = 0.1
# A speck this near a lesion is part of it.
_NEAR_MM = 5
_MAX_LESIONS = 255

_ANGLES = np.radians(np.arange(0, 180, 4))
_DIRECTIONS = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])
# Lines are sampled this many times across a lesion.
_SAMPLES = 128


def connected_lesions(mask: np.ndarray, grid: Grid) -> np.ndarray:
    """A mask's lesions, numbered. Voxels that touch, even at a corner, belong together."""
    labels = ndimage.label(mask, np.ones((3, 3, 3)))[0]
    sizes = np.bincount(labels.ravel()) * grid.voxel_ml
    sizes[0] = 0
    return labels * ((sizes >= SMALLEST_ML) | (sizes == sizes.max()))[labels]


def number_lesions(outline: np.ndarray, whole: np.ndarray, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Both masks with every voxel kept, and each lesion's number, largest first. The rest goes to the nearest one."""
    lesions, around = np.zeros(grid.shape, np.uint8), whole.astype(np.uint8)
    if not outline.any():
        return lesions, around
    (box,) = ndimage.find_objects((outline | whole).view(np.uint8))
    inside, large = outline[box], connected_lesions(outline[box], grid)
    distance, nearest = ndimage.distance_transform_edt(large == 0, grid.steps, return_indices=True)
    far = ndimage.label(inside & (distance > _NEAR_MM), np.ones((3, 3, 3)))[0]
    labels = np.where(far, far + large.max(), large[tuple(nearest)])
    sizes = np.bincount(labels[inside], minlength=labels.max() + 1)
    if np.count_nonzero(sizes) > _MAX_LESIONS:
        raise CalfuseError(f"has a mask in {np.count_nonzero(sizes)} separate pieces, and the limit is {_MAX_LESIONS}")
    labels = (np.argsort(np.argsort(-sizes, kind="stable")) + 1)[labels]
    lesions[box], around[box] = labels * inside, labels * whole[box]
    return lesions, around


def dice(first: np.ndarray, second: np.ndarray) -> float:
    """Two empty masks agree."""
    total = np.count_nonzero(first) + np.count_nonzero(second)
    return 2 * np.count_nonzero(np.logical_and(first, second)) / total if total else 1.0


def match_lesions(outlined: np.ndarray, true: np.ndarray) -> dict[int, set[int]]:
    """For each true lesion that is found, the outlined lesions that find it. Both maps are numbered."""
    sizes, true_sizes = np.bincount(outlined.ravel()), np.bincount(true.ravel())
    matches = {}
    for lesion in np.flatnonzero(true_sizes[1:]) + 1:
        inside = outlined[true == lesion]
        touching = np.unique(inside[inside > 0])
        if 2 * np.count_nonzero(inside) / (sizes[touching].sum() + true_sizes[lesion]) >= MIN_DICE:
            matches[int(lesion)] = set(touching.tolist())
    return matches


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


@dataclass(frozen=True)
class Lesion:
    """`number` is its value in the mask. `presence` is the probability that it is a tumor of any type.

    `confidence` is that of its `prediction`. `mni` is its centre in the template's millimetres. A lone picture's lesion
    has no size or place, nor has that of a scan which states no spacing.

    From a model with two maps, `measured` says whether the mask holds its `core` or, as it has none, the `whole` of it.
    """

    number: int
    prediction: str
    confidence: float
    presence: float
    key_slice: int
    volume_ml: float | None = None
    longest_diameter_mm: float | None = None
    perpendicular_diameter_mm: float | None = None
    side: str = ""
    region: str = ""
    mni: tuple[float, ...] = ()
    whole_ml: float | None = None
    measured: str = ""

    @property
    def type_confidence(self) -> float:
        return self.confidence / self.presence


def with_sizes(lesion: Lesion, mask: np.ndarray, whole: np.ndarray | None, scan: Scan) -> Lesion:
    """With its key slice, which is its widest, and whatever sizes the scan's grid allows."""
    own, grid = mask == lesion.number, scan.grid
    areas = {key: np.count_nonzero(plane) for key, plane in scan.by_number(own).items()}
    widest = [key for key, area in areas.items() if area == max(areas.values())]
    lesion = replace(lesion, key_slice=widest[len(widest) // 2])
    if grid.depth == 1 or not grid.sized or not own.any():
        return lesion
    longest, across = diameters(own, grid)
    return replace(
        lesion,
        volume_ml=float(np.count_nonzero(own) * grid.voxel_ml),
        whole_ml=None if whole is None else float(np.count_nonzero(whole == lesion.number) * grid.voxel_ml),
        longest_diameter_mm=longest,
        perpendicular_diameter_mm=across,
    )
