"""Which slices the network reads, and what it sees there."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from nibabel.affines import apply_affine
from scipy import ndimage, special

from calfuse.inference.predictor import peaks
from calfuse.scans.grid import PLANES, Grid
from calfuse.scans.sequences import sequence_from_pixels
from calfuse.studies.measuring.coarse_head import Extent
from calfuse.studies.measuring.registration import Alignment
from calfuse.studies.verdicts.planes import CORE, MAP, TUMOR, TYPES, Plane, PreparedScan, View, is_thin
from calfuse.studies.verdicts.regions import NOTHING, Evidence, Region, central, regions_of_map, regions_of_slices
from calfuse.studies.verdicts.rule import Rule, ScanPredictor

# Around a slice whose map reaches this logit, the other views are read too. The offset is about half of a token.
_SUSPECT, _VIEWS = special.logit(0.1), (View(mirrored=True), View(offset=8))
# So many regions are sought in the other planes, each on slices this far from its centre.
_MAX_CONFIRMED, _OFFSETS_MM = 10, (-2.5, 2.5)


@dataclass(frozen=True, eq=False)
class Inference:
    """What the network saw, on the slices of `grid`, which is the scan's grid cut in the plane that was read.

    `affines` lead from the network's square to each slice, and `from_cells` from the evidence to the voxels. `slices`
    has a row for each of the scan's own slices, by position. `flags` and `features` have one for each slice read that
    shows a head. `guide` is the cleaned scan over its median. Only a second opinion needs the `evidence`.
    """

    regions: list[Region]
    grid: Grid
    affines: np.ndarray
    from_cells: np.ndarray
    slices: pd.DataFrame
    flags: pd.DataFrame
    features: np.ndarray = field(default_factory=lambda: np.empty(0))
    extent: Extent = Extent()
    evidence: Evidence | None = None
    guide: np.ndarray | None = None
    alignment: Alignment | None = None


def infer(prepared: PreparedScan, predictor: ScanPredictor) -> Inference:
    scan, own, main, view = prepared.scan, prepared.own, prepared.main, prepared.main.grid
    rule = predictor.rule_for(scan.grid)
    views = [plane.logits() for plane in _read(main, rule)]
    logits, from_cells = sum(views[1:], views[0]) / len(views), main.from_cells(views[0].shape[3])
    evidence = Evidence(
        map=logits[:, MAP],
        tumor=logits[:, TUMOR],
        types=logits[:, TYPES:],
        thickness=view.thickness,
        cell_ml=abs(np.linalg.det(from_cells)) * scan.grid.voxel_ml,
        core=logits[:, CORE] if "core" in main.outputs else None,
        views=np.stack([one[:, MAP] for one in views]),
    )
    regions = find_regions(evidence, rule)
    if rule.other_planes and is_thin(scan.grid) and predictor.locates:
        regions = _with_other_planes(regions, from_cells, prepared, predictor)
    sequence, features = scan.metadata.sequence or sequence_from_pixels(own.survey.sample), main.outputs["features"]
    flags = predictor.familiarity(main.outputs, [sequence] * len(features)).set_axis(main.positions)
    slices = _slice_answers(own, evidence, from_cells, predictor).join(flags if main is own else flags.iloc[:0])
    nearest = main.positions[np.abs(main.positions - np.arange(view.depth)[:, None]).argmin(1)]
    affines, shown = np.stack([main.affines[position] for position in nearest]), main.head[main.positions]
    guide = (prepared.voxels / main.survey.window(50)[1]).clip(0, 100).astype(np.float16) if rule.clean else None
    return Inference(
        regions, view, affines, from_cells, slices, flags[shown], features[shown], prepared.extent, evidence, guide
    )


def find_regions(evidence: Evidence, rule: Rule) -> list[Region]:
    if rule.by_peak:
        return list(regions_of_map(evidence))
    edge = max(rule.threshold, 0) - 1 if rule.span else special.logit(rule.level)
    return list(regions_of_slices(evidence, edge, rule.span, rule.core_ml))


def _read(plane: Plane, rule: Rule) -> list[Plane]:
    """A slice every `step` millimetres. Where one shows something, each further view reads its own, between those."""
    every, shown = plane.every(rule.step), np.flatnonzero(plane.head & plane.present)
    plane.read(range(plane.grid.depth) if every == 1 else shown[(len(shown) - 1) % every // 2 :: every])
    if not (rule.step and plane.predictor.locates):
        return [plane]
    suspect = plane.positions[(plane.outputs["map"].max((1, 2, 3)) >= _SUSPECT) & plane.head[plane.positions]]
    planes = [plane]
    for number, view in enumerate(_VIEWS, 1):
        # The views' slices are spread evenly through a step, and one lies on either side of each suspect slice.
        after = round(number * every / (len(_VIEWS) + 1)) % every
        before = (every - after) % every
        planes.append(plane.in_view(view, [*(suspect + after), *(suspect - before)], suspect))
    return planes


def _with_other_planes(
    regions: list[Region], from_cells: np.ndarray, prepared: PreparedScan, predictor: ScanPredictor
) -> list[Region]:
    """Each likely region with its peak in the other two planes. A vessel seldom is round in all three."""
    view, likely = prepared.main.grid, [one for one in regions[:_MAX_CONFIRMED] if max(one.views) >= 0]
    others = [view.cut(name) for name in PLANES if view.cut(name).axis != view.axis] if likely else []
    planes = [Plane(prepared.voxels, grid, predictor) for grid in others]
    seen = {one: tuple(_peak_in(plane, one, from_cells) for plane in planes) for one in likely}
    return [replace(one, thick=False, other_planes=seen.get(one, ())) for one in regions]


def _peak_in(plane: Plane, region: Region, from_cells: np.ndarray) -> float:
    """The highest logit that slices of this plane through the region's centre give any part of the region."""
    to_stack = np.linalg.inv(plane.grid.from_stack) @ from_cells
    middle = apply_affine(to_stack, central(region.cells))[0]
    offsets = np.array(_OFFSETS_MM) / plane.grid.thickness
    positions = (middle + offsets + 0.5).round(6).astype(int).clip(0, plane.grid.depth - 1)
    plane.read(positions)
    maps = [plane.answers[position]["map"][0, 0] for position in positions]
    cells = apply_affine(np.linalg.inv(plane.from_cells(len(maps[0]))) @ from_cells, region.cells)
    near = cells[np.abs(cells[:, 0] - middle) <= np.abs(positions - middle).max() + 1]
    return max(float(ndimage.map_coordinates(one, near[:, 1:].T, order=1, cval=NOTHING).max()) for one in maps)


def _slice_answers(own: Plane, evidence: Evidence, from_cells: np.ndarray, predictor: ScanPredictor) -> pd.DataFrame:
    """The network's answer for a slice that it read. For another, it is `estimated` from the evidence there."""
    to_stack = (np.linalg.inv(own.grid.from_stack) @ from_cells)[0]
    probabilities = _along(evidence, to_stack, own.grid.depth, predictor)
    table = pd.DataFrame({"estimated": True, "left_out": np.where(own.head, "", "no head")})
    if own.answers:
        outputs = own.outputs
        probabilities[own.positions] = outputs["probabilities"]
        table.loc[own.positions, "estimated"] = False
        if "map" in outputs:
            highest = zip(own.positions, peaks(outputs, predictor.description.image_size), strict=True)
            places = [own.affines[position] @ [*peak, 1] for position, peak in highest]
            table = table.join(pd.DataFrame(places, own.positions, ["peak_row", "peak_column"]))
    return pd.concat([predictor.answers(probabilities), table], axis=1)


def _along(evidence: Evidence, to_position: np.ndarray, depth: int, predictor: ScanPredictor) -> np.ndarray:
    """Probabilities (depth, C) from the likeliest cell at each position along one axis of the evidence."""
    axis, description = int(np.abs(to_position[:3]).argmax()), predictor.description
    tumor = np.moveaxis(evidence.tumor, axis, 0).reshape(evidence.tumor.shape[axis], -1)
    types = np.moveaxis(np.moveaxis(evidence.types, 1, 3), axis, 0).reshape(*tumor.shape, -1)
    cells = np.rint((np.arange(depth) - to_position[3]) / to_position[axis]).astype(int).clip(0, len(tumor) - 1)
    present = special.expit(tumor.max(1)[cells].astype(float))
    shares = special.softmax(types[np.arange(len(tumor)), tumor.argmax(1)][cells].astype(float), 1)
    if description.absent not in description.classes:
        return shares
    return np.insert(present[:, None] * shares, description.classes.index(description.absent), 1 - present, 1)
