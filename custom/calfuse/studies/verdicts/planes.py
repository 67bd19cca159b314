"""A scan's cleaned voxels, cut into planes whose slices the network reads as they are asked for."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage, special

from calfuse.calibration.scans import EDEMA_WEIGHT
from calfuse.calibration.temperature import rescaled
from calfuse.errors import CalfuseError
from calfuse.inference.description import Description
from calfuse.inference.predictor import MAPS, Outputs, concatenate_outputs
from calfuse.scans.grid import Grid
from calfuse.scans.preprocessing.cleaning import clean_head
from calfuse.scans.preprocessing.head import Survey, sharpness
from calfuse.scans.preprocessing.pipeline import cells_to_slice
from calfuse.scans.scan import Scan
from calfuse.studies.measuring.coarse_head import Extent, measure_extent
from calfuse.studies.verdicts.regions import NOTHING
from calfuse.studies.verdicts.rule import Rule, ScanPredictor

# The channels of a plane's logits, as in `Evidence`. The types' come last. With one map, the core's is a copy of it.
MAP, TUMOR, CORE, TYPES = range(4)

# Voxels up to this size in every direction can be cut in any plane.
_THIN_MM = 2.5
# An axis is blurred if it keeps less than this share of the fine detail of the next sharpest.
_BLURRED = 0.8


@dataclass(frozen=True)
class View:
    """One way to show a slice to the network: as it is, mirrored, or offset by so many pixels down and right."""

    mirrored: bool = False
    offset: int = 0

    def outputs(self, squares: Sequence[np.ndarray], predictor: ScanPredictor) -> Outputs:
        """With the maps brought back to the slice as it is."""
        step = -1 if self.mirrored else 1
        outputs = predictor.outputs([np.roll(square[:, ::step], self.offset, (0, 1)) for square in squares])
        for name in outputs.keys() & MAPS:
            cells = round(self.offset * outputs[name].shape[3] / len(squares[0]))
            outputs[name] = np.roll(outputs[name], -cells, (2, 3))[..., ::step]
        return outputs


class Plane:
    """Positions count along `grid.stack`. `present` says which of them the files hold, where a series has gaps."""

    def __init__(
        self,
        voxels: np.ndarray,
        grid: Grid,
        predictor: ScanPredictor,
        present: np.ndarray | None = None,
        context: Scan | None = None,
    ) -> None:
        self.grid, self.predictor, self.stack = grid, predictor, grid.stack(voxels)
        self.present = np.ones(grid.depth, bool) if present is None else present
        slices = [*context.slices.values()] if context else [self.stack[k] for k in self.present.nonzero()[0]]
        # A sample that counts from the grid's edge would change when the head is shifted.
        is_clean = predictor.rule_for(grid).clean
        self.survey = Survey((is_clean and [one for one in slices if one.any()]) or slices, every_pixel=is_clean)
        self.head = np.array([grid.depth == 1 or self.survey.shows_head(values) for values in self.stack])
        self.affines: dict[int, np.ndarray] = {}
        self.answers: dict[int, Outputs] = {}
        self.view = View()

    def in_view(self, view: View, wanted: Iterable[int], unread: Iterable[int]) -> "Plane":
        """A copy that has read the `wanted` slices in that view. It keeps this one's answers, but for the `unread`."""
        other, dropped = copy.copy(self), {*wanted, *unread}
        other.view, other.affines = view, dict(self.affines)
        other.answers = {position: answer for position, answer in self.answers.items() if position not in dropped}
        other.read(wanted)
        return other if other.answers else self

    def read(self, wanted: Iterable[int]) -> None:
        """Run the network on those of these slices that it has not seen."""
        new = sorted({int(one) for one in wanted if 0 <= one < self.grid.depth and self.present[one]} - {*self.answers})
        read_slices([(self, position) for position in new], self.predictor)

    @property
    def positions(self) -> np.ndarray:
        """Of the slices that were read."""
        return np.sort(list(self.answers))

    @property
    def outputs(self) -> Outputs:
        """In the order of `positions`, with the `probabilities` too."""
        return concatenate_outputs(self.answers[position] for position in sorted(self.answers))

    def every(self, millimetres: float) -> int:
        return max(1, round(millimetres / self.grid.thickness))

    def from_cells(self, side: int) -> np.ndarray:
        """The affine from a position and a cell of a map with this side, to an index of the voxels."""
        size, first = self.predictor.description.image_size, self.affines[int(self.positions[0])]
        matrix = np.eye(4)
        matrix[1:, 1:] = cells_to_slice(first, size, side)
        return self.grid.from_stack @ matrix

    def logits(self) -> np.ndarray:
        """(K, channels, h, w), interpolated between slices."""
        rule = self.predictor.rule_for(self.grid)
        read = _slice_logits(self.outputs, self.predictor.description, rule)
        places = np.interp(np.arange(self.grid.depth), self.positions, np.arange(len(read)))
        shares = (1 - np.abs(places[:, None] - np.arange(len(read)))).clip(0).astype(np.float32)
        dense = np.tensordot(shares, read, 1)
        dense[~self.head, :TYPES] = NOTHING
        return dense


def read_slices(slices: Sequence[tuple[Plane, int]], predictor: ScanPredictor) -> None:
    """Each plane keeps the network's outputs for its position. One batch may hold slices of several scans."""
    for start in range(0, len(slices), predictor.batch_size):
        batch, squares = slices[start : start + predictor.batch_size], []
        for plane, position in batch:
            values, spacing = plane.stack[position], plane.grid.spacing
            square, plane.affines[position] = predictor.network.pipeline(values, plane.survey, spacing)
            squares.append(square)
        outputs = batch[0][0].view.outputs(squares, predictor)
        for row, (plane, position) in enumerate(batch):
            plane.answers[position] = {name: values[row : row + 1] for name, values in outputs.items()}


def _slice_logits(outputs: Outputs, description: Description, rule: Rule) -> np.ndarray:
    probabilities = outputs["probabilities"] + 1e-300
    if rule.temperature is not None:
        wanted = rule.temperature, rule.class_shifts
        probabilities = rescaled(probabilities, wanted, (description.temperature, description.class_shifts)) + 1e-300
    absent = description.classes.index(description.absent) if description.absent in description.classes else None
    types = probabilities if absent is None else np.delete(probabilities, absent, 1)
    odds = types.sum(1) / (1e-300 if absent is None else probabilities[:, absent])
    present = np.log(odds).clip(NOTHING, -NOTHING)[:, None, None, None]
    types = np.log(types / types.sum(1, keepdims=True))[..., None, None]
    if "map" not in outputs:
        return np.concatenate([present, present, present, types], 1).astype(np.float32)
    core = outputs.get("core", outputs["map"])
    maps, places = outputs["map"], outputs["types"]
    # The slice's calibrated type is that under its whole map. Each place differs from it as the network says.
    weights = special.expit(core) + EDEMA_WEIGHT * special.expit(maps) + 1e-30
    weights /= weights.sum((2, 3), keepdims=True)
    local = (places - (places * weights).sum((2, 3), keepdims=True)) / (rule.temperature or description.temperature)
    tumor = maps - maps.max((2, 3), keepdims=True) + present
    return np.concatenate([maps, tumor, core, types + local], 1).astype(np.float32)


class NoHead(CalfuseError):
    """No slice of the scan shows a head."""


@dataclass(frozen=True, eq=False)
class PreparedScan:
    """`own` has the scan's slices as they were acquired. `main` has those that are read first, and may be the same."""

    scan: Scan
    voxels: np.ndarray
    own: Plane
    main: Plane
    extent: Extent


def preprocess(scan: Scan, predictor: ScanPredictor) -> PreparedScan:
    rule, present = predictor.rule_for(scan.grid), np.array([source is not None for source in scan.sources])
    voxels = clean_head(scan.voxels, scan.grid) if rule.clean else scan.voxels
    own = Plane(voxels, scan.grid, predictor, present, scan.context)
    view = _best_view(voxels, scan.grid) if rule.step else scan.grid
    main = own if view.axis == scan.grid.axis else Plane(voxels, view, predictor)
    if not (main.head & main.present).any():
        raise NoHead("no slice shows a head")
    return PreparedScan(scan, voxels, own, main, measure_extent(voxels, scan.grid))


def is_thin(grid: Grid) -> bool:
    return grid.placed and grid.steps.max() <= _THIN_MM and min(grid.steps * grid.shape) > 10 * _THIN_MM


def _best_view(voxels: np.ndarray, grid: Grid) -> Grid:
    """The plane in which the scan is sharp. A header does not show that its slices were resampled from thicker ones."""
    if not is_thin(grid):
        return replace(grid, acquired=None) if grid.steps.max() > 1.5 * grid.steps[grid.axis] else grid
    by_axis = sharpness(voxels[(ndimage.find_objects((voxels != 0).view(np.uint8)) or [()])[0]], grid.steps)
    lowest, second, _ = np.sort(by_axis)
    return replace(grid, acquired=int(by_axis.argmin())) if lowest < _BLURRED * second else grid.cut("axial")
