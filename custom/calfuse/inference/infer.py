"""The second step of `judge`: which slices the network reads, and what it sees there."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy import ndimage, special

from calfuse.inference.network import peaks
from calfuse.inference.planes import CORE, MAP, TUMOR, TYPES, Plane, PreparedScan, is_thin, read_slices
from calfuse.inference.predictor import Predictor
from calfuse.inference.regions import Evidence
from calfuse.inference.rule import Rule
from calfuse.measuring.coverage import Extent
from calfuse.measuring.registration import Alignment
from calfuse.scans.grid import Grid
from calfuse.scans.sequences import sequence_from_pixels

# A slice gets a closer look from the first logit, and a region the other planes from the second.
_SUSPECT, _LIKELY = special.logit(0.1), 0.0
_MARGIN_MM = 6


@dataclass(frozen=True, eq=False)
class Inference:
    """The network's evidence, on the slices of `view`, which is the scan's grid cut in the plane that was read.

    `affines` lead from the network's square to each slice, and `from_cells` from the evidence to the voxels. `slices`
    has a row for each of the scan's own slices, by position. `flags` and `features` have one for each slice read that
    shows a head. `unvoted` is the evidence of the first plane alone, where there was a vote.
    """

    evidence: Evidence
    view: Grid
    affines: np.ndarray
    from_cells: np.ndarray
    slices: pd.DataFrame
    flags: pd.DataFrame
    features: np.ndarray = field(default_factory=lambda: np.empty(0))
    extent: Extent = Extent()
    unvoted: Evidence | None = None
    alignment: Alignment | None = None


def infer(scans: Sequence[PreparedScan], predictor: Predictor) -> list[Inference]:
    read_slices([(one.main, 0) for one in scans if one.main.grid.depth == 1], predictor)
    return [_infer(one, predictor) for one in scans]


def _infer(prepared: PreparedScan, predictor: Predictor) -> Inference:
    scan, own, main, view = prepared.scan, prepared.own, prepared.main, prepared.main.grid
    rule = predictor.rule_for(scan.grid)
    _read(main, rule)
    logits = main.logits()
    from_cells = main.from_cells(logits.shape[3])
    cell_ml, two_maps = abs(np.linalg.det(from_cells)) * scan.grid.voxel_ml, "core" in main.outputs

    def evidence_of(logits: np.ndarray, voted: bool) -> Evidence:
        core = logits[:, CORE] if two_maps else None
        return Evidence(logits[:, MAP], logits[:, TUMOR], logits[:, TYPES:], view.thickness, cell_ml, core, voted)

    evidence, unvoted = evidence_of(logits, False), None
    if rule.sampling.other_planes and is_thin(scan.grid) and predictor.locates:
        others = [Plane(prepared.voxels, view.cut(plane), predictor) for plane in ("coronal", "sagittal")]
        evidence, unvoted = evidence_of(_with_other_planes(logits, from_cells, others, rule), True), evidence

    sequence, features = scan.metadata.sequence or sequence_from_pixels(own.survey.sample), main.outputs["features"]
    flags = predictor.familiarity(main.outputs, [sequence] * len(features)).set_axis(main.positions)
    slices = _slice_answers(own, evidence, from_cells, predictor).join(flags if main is own else flags.iloc[:0])
    nearest = main.positions[np.abs(main.positions - np.arange(view.depth)[:, None]).argmin(1)]
    affines, shown = np.stack([main.affines[position] for position in nearest]), main.head[main.positions]
    return Inference(
        evidence, view, affines, from_cells, slices, flags[shown], features[shown], prepared.extent, unvoted
    )


def _read(plane: Plane, rule: Rule) -> None:
    """A slice every `step` millimetres, and then between those wherever one of them shows something."""
    every, shown = plane.every(rule.sampling.step), np.flatnonzero(plane.head & plane.present)
    if every == 1:
        plane.read(range(plane.grid.depth))
        return
    plane.read(shown[(len(shown) - 1) % every // 2 :: every])
    suspect = plane.positions[plane.logits()[plane.positions, _judged_by(rule)].max((1, 2)) >= _SUSPECT]
    plane.read([*(suspect - (every - every // 2)), *(suspect + every // 2)])


def _judged_by(rule: Rule) -> int:
    return MAP if rule.scoring.by_peak else TUMOR


def _with_other_planes(logits: np.ndarray, from_cells: np.ndarray, others: list[Plane], rule: Rule) -> np.ndarray:
    """Where a tumor is likely, the mean of what all three planes see. A vessel seldom looks like one in all three."""
    likely = np.argwhere(logits[:, _judged_by(rule)] >= _LIKELY)
    if not len(likely):
        return logits
    total, votes = _votes(logits), np.ones_like(logits[:, :1])
    for plane in others:
        to_stack = np.linalg.inv(plane.grid.from_stack) @ from_cells
        wanted = np.zeros(plane.grid.depth, bool)
        wanted[np.rint(likely @ to_stack[0, :3] + to_stack[0, 3]).astype(int).clip(0, len(wanted) - 1)] = True
        wanted = ndimage.binary_dilation(wanted, iterations=plane.every(_MARGIN_MM))
        plane.read(
            position for position in np.flatnonzero(wanted).tolist() if position % plane.every(rule.sampling.step) == 0
        )
        if not plane.affines:
            continue
        theirs = plane.logits()
        to_cells = np.linalg.inv(plane.from_cells(theirs.shape[3])) @ from_cells
        seen = np.broadcast_to((wanted & plane.head)[:, None, None], theirs[:, 0].shape).astype(np.float32)
        covered = ndimage.affine_transform(seen, to_cells, output_shape=logits[:, 0].shape, order=0)[:, None]
        moved = [
            ndimage.affine_transform(channel, to_cells, output_shape=logits[:, 0].shape, order=1, mode="nearest")
            for channel in theirs.swapaxes(0, 1)
        ]
        total, votes = total + covered * _votes(np.stack(moved, 1)), votes + covered
    mean = total / votes
    mean[:, :TYPES] = special.logit(mean[:, :TYPES].clip(1e-7, 1 - 1e-7))
    return mean


def _votes(logits: np.ndarray) -> np.ndarray:
    """Probabilities of a tumor, so that two planes outvote one however sure it is, and logits of its type."""
    return np.concatenate([special.expit(logits[:, :TYPES]), logits[:, TYPES:]], 1)


def _slice_answers(own: Plane, evidence: Evidence, from_cells: np.ndarray, predictor: Predictor) -> pd.DataFrame:
    """The network's answer for a slice that it read. For another, it is `estimated` from the evidence there."""
    to_stack = (np.linalg.inv(own.grid.from_stack) @ from_cells)[0]
    probabilities = _along(evidence, to_stack, own.grid.depth, predictor)
    table = pd.DataFrame({"estimated": True, "left_out": np.where(own.head, "", "no head")})
    if own.affines:
        outputs = own.outputs
        probabilities[own.positions] = outputs["probabilities"]
        table.loc[own.positions, "estimated"] = False
        if "map" in outputs:
            highest = zip(own.positions, peaks(outputs, predictor.description.image_size), strict=True)
            places = [own.affines[position] @ [*peak, 1] for position, peak in highest]
            table = table.join(pd.DataFrame(places, own.positions, ["peak_row", "peak_column"]))
    return pd.concat([predictor.answers(probabilities), table], axis=1)


def _along(evidence: Evidence, to_position: np.ndarray, depth: int, predictor: Predictor) -> np.ndarray:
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
