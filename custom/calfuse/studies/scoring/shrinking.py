"""A real tumor, made smaller in its own head and judged again. It is a simulation, so nothing trains on it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from nibabel.affines import apply_affine
from scipy import ndimage

from calfuse.evaluation.predictions import group_numbers
from calfuse.evaluation.summary import Summary, proportion
from calfuse.scans.masks.mask import Mask
from calfuse.scans.preprocessing.head import finite
from calfuse.scans.scan import Scan
from calfuse.studies.measuring.coarse_head import CoarseHead, find_midline
from calfuse.studies.results.records import Row
from calfuse.studies.scoring.scan_scores import is_found, is_negative, outline_scores
from calfuse.studies.verdicts.finding import TUMOR_SEEN
from calfuse.studies.verdicts.judge import judge
from calfuse.studies.verdicts.rule import ScanPredictor
from calfuse.studies.verdicts.study_loop import Case

# What is replaced reaches this far past the lesion, and fades out over the second length.
_MARGIN_MM, _FADE_MM = 4, 1.5
# With more of a lesion on its own mirror image, there is no healthy side to copy.
_MAX_MIRRORED = 0.15
# In millilitres. At 0 the tumor is gone, which shows what the simulation itself leaves to be seen.
SIZES = (0, 0.125, 0.25, 0.5, 1, 2, 4)


def shrunk_scans(
    scan: Scan, core: np.ndarray, whole: np.ndarray, sizes: Sequence[float]
) -> Iterator[tuple[float, Scan, np.ndarray, np.ndarray]]:
    """For each size of the core in millilitres: that size, the scan, and its two masks. At 0 the tumor is gone.

    The healthy side is mirrored over the lesion, and a scaled copy is blended back in at the core's centre. Nothing
    comes of a lesion on both sides, of a scan that is not placed, or of a size over the tumor's own.
    """
    grid = scan.grid
    if not (grid.placed and grid.sized and grid.depth > 2 and core.any()):
        return
    values = finite(scan.voxels).astype(np.float32)
    if (healed := _without_lesion(values, whole, scan)) is None:
        return
    centre, own_ml = np.argwhere(core).mean(0), core.sum() * grid.voxel_ml
    box = _around(whole, 2 * _MARGIN_MM / grid.steps)
    for size in (size for size in sizes if size < own_ml):
        if not size:
            yield size, replace(scan, voxels=healed), np.zeros_like(core), np.zeros_like(core)
            continue
        factor = (own_ml / size) ** (1 / 3)
        small, small_core, small_whole = (_scaled(one, factor, centre, box) for one in (values, core, whole))
        share = (2 * ndimage.gaussian_filter(small_whole, 0.5 / grid.steps)).clip(0, 1)
        yield size, replace(scan, voxels=healed + share * (small - healed)), small_core > 0.5, small_whole > 0.5


def _without_lesion(values: np.ndarray, whole: np.ndarray, scan: Scan) -> np.ndarray | None:
    grid, midline = scan.grid, find_midline(CoarseHead.of(values, scan.grid))
    box, covered = _around(whole, 3 * _MARGIN_MM / grid.steps), np.zeros(grid.shape, np.float32)
    near = ndimage.distance_transform_edt(~whole[box], grid.steps) <= _MARGIN_MM
    covered[box] = ndimage.gaussian_filter(near.astype(np.float32), _FADE_MM / grid.steps)
    index = np.nonzero(covered > 0.01)
    across = grid.index_of(midline.mirrored(apply_affine(grid.affine, np.transpose(index)))).T
    mirrored = ndimage.map_coordinates(values, across, order=1, mode="nearest")
    on_itself = ndimage.map_coordinates(whole, across, order=0)
    if on_itself[whole[index]].mean() > _MAX_MIRRORED:
        return None
    mirrored[on_itself] = np.median(mirrored[~on_itself])
    healed = values.copy()
    healed[index] += covered[index] * (mirrored - values[index])
    return healed


def _around(mask: np.ndarray, margins: np.ndarray) -> tuple[slice, ...]:
    (box,) = ndimage.find_objects(mask.astype(np.uint8))
    reach = np.ceil(margins).astype(int)
    return tuple(slice(max(0, one.start - k), one.stop + k) for one, k in zip(box, reach, strict=True))


def _scaled(values: np.ndarray, factor: float, centre: np.ndarray, box: tuple[slice, ...]) -> np.ndarray:
    """Inside `box`, smaller by `factor`, and blurred first as a scanner's larger voxels would."""
    offset, scaled = (1 - factor) * (centre - [one.start for one in box]), np.zeros(values.shape, np.float32)
    blurred = ndimage.gaussian_filter(values[box].astype(np.float32), 0.3 * np.sqrt(factor**2 - 1))
    scaled[box] = ndimage.affine_transform(blurred, factor * np.eye(3), offset, order=1, mode="nearest")
    return scaled


def shrunk_cases(case: Case, predictor: ScanPredictor, sizes: Sequence[float]) -> Iterator[tuple[float, Case]]:
    for size, scan, core, whole in shrunk_scans(case.scan, case.truth.outline, case.truth.whole, sizes):
        yield size, replace(case, scan=scan, finding=judge(scan, predictor), truth=Mask(core, whole))


def shrunk_rows(case: Case, predictor: ScanPredictor) -> list[Row]:
    """For shrunk.csv."""
    rows = []
    for size, small in shrunk_cases(case, predictor, SIZES):
        names = ("presence", "tumor_probability", "prediction", "defer", "unfamiliar")
        row = {"path": str(case.acquisition.entry.path), "patient": case.scan.metadata.patient, "size_ml": size}
        row |= {name: getattr(small.finding, name) for name in names}
        rows.append(row | outline_scores(small.finding, small.truth, distances=False))
    return rows


def summarise_sizes(shrunk: pd.DataFrame, absent: str) -> list[Summary]:
    """From shrunk.csv, smallest first."""
    sizes = []
    for size, rows in shrunk.groupby("size_ml"):
        cleared = is_negative(rows, absent)
        hits = {"found": is_found(rows, absent), "called": rows["presence"] == TUMOR_SEEN, "cleared": cleared}
        every, groups = pd.Series(True, rows.index), group_numbers(rows["patient"])
        sizes.append({"size_ml": size} | {name: proportion(one, every, groups) for name, one in hits.items()})
    return sizes
