"""The first step of `judge`: a scan's cleaned voxels, cut into the slices that the network may read."""

from dataclasses import dataclass, replace

import numpy as np

from calfuse.errors import CalfuseError
from calfuse.inference.planes import Plane
from calfuse.inference.predictor import Predictor
from calfuse.measuring.extent import Extent, measure_extent
from calfuse.preprocessing.cleaning import clean
from calfuse.reading.grid import Grid
from calfuse.reading.scan import Scan

# Voxels up to this size in every direction can be cut in any plane.
_THIN_MM = 2.5


class NoHead(CalfuseError):
    """No slice of the scan shows a head."""


@dataclass(frozen=True, eq=False)
class Prepared:
    """`own` has the scan's slices as they were acquired. `main` has those that are read first, and may be the same."""

    scan: Scan
    voxels: np.ndarray
    own: Plane
    main: Plane
    extent: Extent


def preprocess(scan: Scan, predictor: Predictor) -> Prepared:
    rule, present = predictor.rule_for(scan.grid), np.array([source is not None for source in scan.sources])
    voxels = clean(scan.voxels, scan.grid) if rule.clean else scan.voxels
    own = Plane(voxels, scan.grid, predictor, present, scan.context)
    view = _best_view(scan.grid) if rule.step else scan.grid
    main = own if view.axis == scan.grid.axis else Plane(voxels, view, predictor)
    if not (main.head & main.present).any():
        raise NoHead("no slice shows a head")
    return Prepared(scan, voxels, own, main, measure_extent(voxels, scan.grid))


def is_thin(grid: Grid) -> bool:
    return grid.placed and grid.steps.max() <= _THIN_MM and min(grid.steps * grid.shape) > 10 * _THIN_MM


def _best_view(grid: Grid) -> Grid:
    """Axial where the voxels allow it, and else across the thick axis. The acquired plane is no matter."""
    if is_thin(grid):
        return grid.cut("axial")
    return replace(grid, acquired=None) if grid.steps.max() > 1.5 * grid.steps[grid.axis] else grid
