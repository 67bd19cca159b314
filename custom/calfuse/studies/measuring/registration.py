"""Aligning a scan with the ICBM152 template, or with another visit's, through SimpleITK."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import SimpleITK
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from calfuse.errors import CalfuseError
from calfuse.locations import TEMPLATE
from calfuse.scans.formats.reader import read_scan
from calfuse.scans.grid import Grid
from calfuse.studies.measuring.coarse_head import STEP_MM, CoarseHead, Midline, find_midline

_TEMPLATES_MIDDLE = np.array([0.0, -20.0, 10.0])
# The search's starting points: how far a head may nod, in degrees, and lie from its first guess, in millimetres.
_PITCH_DEGREES, _RISES = (-30, -15, 0, 15, 30), ((0, 0, -10), (0, 0, 0), (0, 0, 10))
# Within this of its middle, a head is all brain.
_INNER_MM = 50
# An alignment has failed if it leaves a lower correlation, or scales the head beyond these.
_MIN_CORRELATION, _SCALES = 0.3, (0.6, 1.25)
# The least correlation of their detail at which two heads count as one person's.
_SAME_HEAD = 0.7

# In MNI millimetres. The reach allows for the gland's size and for an affine alignment's error.
SELLA, _REACH_MM = (0, 2, -32), 20


def to_template(head: CoarseHead, midline: Midline) -> np.ndarray:
    """The affine from the scan's millimetres to MNI's. It cannot mirror."""
    template = _template()
    # The template has no skull, so only its brain and the dark gap around it are compared.
    brain = ndimage.binary_dilation(np.nan_to_num(template.values) > 0.1)
    middle = head.middle - midline.distance(head.middle) * midline.normal
    upright = Rotation.align_vectors([midline.normal], [[1, 0, 0]])[0]
    head = _without_fat(head, middle)
    starts = [_similarity(_TEMPLATES_MIDDLE, middle + rise, turn, 0.92) for turn in _nodded(upright) for rise in _RISES]
    transform = _best(template, head, starts, brain)
    _optimise(template, head, transform, brain)
    if not _SCALES[0] <= transform.GetScale() <= _SCALES[1]:
        raise CalfuseError("its size does not fit a brain")
    stretched = SimpleITK.AffineTransform(transform.GetMatrix(), transform.GetTranslation(), transform.GetCenter())
    _optimise(template, head, stretched, brain, levels=1)
    stretches = np.linalg.svd(_matrix(stretched)[:3, :3], compute_uv=False)
    return np.linalg.inv(_checked(template, head, stretched if stretches[0] < 1.3 * stretches[2] else transform, brain))


def to_other_visit(head: CoarseHead, other: CoarseHead) -> np.ndarray:
    """The rigid motion from the first scan's millimetres to the second's."""
    inside = ndimage.binary_dilation(np.nan_to_num(head.values) > 0.2, iterations=2) & np.isfinite(head.values)
    upright = Rotation.align_vectors([find_midline(other).normal], [find_midline(head).normal])[0]
    starts = [_similarity(head.middle, other.middle, turn) for turn in _nodded(upright)]
    best = _best(head, other, [*starts, _similarity(head.middle, head.middle, Rotation.identity())], inside)
    rigid = SimpleITK.VersorRigid3DTransform(best.GetVersor(), best.GetTranslation(), best.GetCenter())
    _optimise(head, other, rigid, inside)
    return _checked(head, other, rigid, inside)


def _nodded(upright: Rotation) -> list[Rotation]:
    return [upright * Rotation.from_euler("x", nod, degrees=True) for nod in _PITCH_DEGREES]


def _best(fixed: CoarseHead, moving: CoarseHead, starts: list[Any], where: np.ndarray) -> Any:
    return max(starts, key=lambda start: _correlation(fixed, moving, _matrix(start), where))


def _checked(fixed: CoarseHead, moving: CoarseHead, transform: SimpleITK.Transform, where: np.ndarray) -> np.ndarray:
    if _correlation(fixed, moving, _matrix(transform), where) < _MIN_CORRELATION:
        raise CalfuseError("the two look too unlike once aligned")
    return _matrix(transform)


def is_same_head(head: CoarseHead, other: CoarseHead, motion: np.ndarray) -> bool:
    """Any two heads agree in their broad shape once aligned. Only one person's agree in their detail too."""
    inside = ndimage.binary_erosion(ndimage.binary_fill_holes(np.nan_to_num(head.values) > 0.2), iterations=2)
    return bool(inside.any()) and _correlation(_detail(head), _detail(other), motion, inside) >= _SAME_HEAD


def _detail(head: CoarseHead) -> CoarseHead:
    values = np.nan_to_num(head.values)
    detail = ndimage.gaussian_filter(values, 0.6) - ndimage.gaussian_filter(values, 1.5)
    return CoarseHead(np.where(np.isnan(head.values), np.nan, detail), head.origin)


def _without_fat(head: CoarseHead, middle: np.ndarray) -> CoarseHead:
    """What is much brighter than the brain, made dark. Thick slices blur the scalp and marrow over the dark gap."""
    near = head.cranium[np.linalg.norm(head.cranium - middle, axis=1) < _INNER_MM]
    if not len(near):
        raise CalfuseError("it shows too little of the brain")
    values = head.values / np.nanmedian(head.at(near))
    return CoarseHead(np.interp(values, [0, 1.15, 1.6], [0, 1, 0]).astype(np.float32), head.origin)


@functools.cache
def _template() -> CoarseHead:
    scan = read_scan(TEMPLATE)
    return CoarseHead.of(scan.voxels, scan.grid)


def _similarity(centre: np.ndarray, target: np.ndarray, turn: Rotation, scale: float = 1.0) -> SimpleITK.Transform:
    versor = turn.as_quat(canonical=True).tolist()
    return SimpleITK.Similarity3DTransform(scale, versor, (target - centre).tolist(), centre.tolist())


def _optimise(
    fixed: CoarseHead, moving: CoarseHead, transform: SimpleITK.Transform, where: np.ndarray, levels: int = 2
) -> None:
    """In place. It runs on one thread, so that the same scan always gives the same result."""
    method = SimpleITK.ImageRegistrationMethod()
    method.SetMetricAsMattesMutualInformation(24)
    method.SetMetricFixedMask(fixed.image(where.astype(np.uint8)))
    method.SetMetricMovingMask(moving.image(np.isfinite(moving.values).astype(np.uint8)))
    method.SetMetricSamplingStrategy(method.REGULAR)
    method.SetMetricSamplingPercentagePerLevel([0.4, 0.08][-levels:], seed=1)
    method.SetInterpolator(SimpleITK.sitkLinear)
    method.SetOptimizerAsRegularStepGradientDescent(1.0, 0.1, 30, gradientMagnitudeTolerance=1e-8)
    method.SetOptimizerScalesFromPhysicalShift()
    method.SetShrinkFactorsPerLevel([2, 1][-levels:])
    method.SetSmoothingSigmasPerLevel([STEP_MM, 0][-levels:])
    method.SetInitialTransform(transform, inPlace=True)
    method.SetNumberOfWorkUnits(1)
    try:
        method.Execute(fixed.image(), moving.image())
    except RuntimeError as error:
        raise CalfuseError("it shows too little of the brain") from error


def _matrix(transform: SimpleITK.Transform) -> np.ndarray:
    origin, *ends = (np.array(transform.TransformPoint(point.tolist())) for point in np.eye(4, 3, -1))
    return from_matvec(np.transpose(ends - origin), origin)


def _correlation(fixed: CoarseHead, moving: CoarseHead, matrix: np.ndarray, where: np.ndarray) -> float:
    """The correlation over the places that both show, or -1 if those are under half."""
    index = np.argwhere(where)[::7]
    ours = fixed.values[tuple(index.T)]
    theirs = moving.at(apply_affine(matrix, fixed.origin + STEP_MM * index))
    both = np.isfinite(ours) & np.isfinite(theirs)
    if both.mean() < 0.5 or not theirs[both].std() or not ours[both].std():
        return -1.0
    return float(np.corrcoef(ours[both], theirs[both])[0, 1])


@dataclass(frozen=True, eq=False)
class Alignment:
    """`problem` says why a part is missing."""

    midline: Midline | None = None
    to_mni: np.ndarray | None = None
    problem: str = ""

    def at_sella(self, places: np.ndarray) -> bool | None:
        """Whether any of these places lies there. None if that cannot be told."""
        if self.to_mni is None:
            return None
        return bool(np.linalg.norm(apply_affine(self.to_mni, places) - SELLA, axis=1).min() <= _REACH_MM)


def align(voxels: np.ndarray, grid: Grid) -> Alignment | None:
    """A scan that states no orientation has no left or right to give."""
    if not (grid.placed and grid.sized) or grid.depth < 3:
        return None
    if not has_sides(grid):
        return Alignment(problem="its affine is the identity, so left and right are unknown")
    head = CoarseHead.of(voxels, grid)
    midline = find_midline(head)
    try:
        return Alignment(midline, to_template(head, midline))
    except CalfuseError as error:
        problem = f"no region is given, as the scan could not be aligned with the template: {error}"
        return Alignment(midline, problem=problem)


def has_sides(grid: Grid) -> bool:
    return grid.placed and grid.sized and grid.depth >= 3 and not np.array_equal(grid.affine, np.eye(4))
