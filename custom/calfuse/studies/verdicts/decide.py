"""Which regions are tumors, their outlines and sizes, and the flags."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from nibabel.affines import apply_affine
from scipy import ndimage, special

from calfuse.calibration.scans import MIN_CONFIDENCE
from calfuse.inference.description import Description
from calfuse.scans.preprocessing.pipeline import onto_box
from calfuse.scans.scan import Scan
from calfuse.studies.measuring.lesions import Lesion, with_sizes
from calfuse.studies.verdicts.finding import NONE_SEEN, POSSIBLE, TUMOR_SEEN, UNSTATED, Candidate, Doubt, Finding
from calfuse.studies.verdicts.infer import Inference
from calfuse.studies.verdicts.regions import Region, nearest_indices
from calfuse.studies.verdicts.rule import Rule, sort_regions
from calfuse.studies.verdicts.verdict import RegionType, doubts_of_candidates, doubts_of_scan, unfamiliar_reason

_GLAND = "normal pituitary gland"
# The guided filter's box, and its regularisation for a scan that is divided by its median.
_BOX_MM, _REGULARISATION = 7, 0.01


@dataclass(frozen=True)
class Outlines:
    """`regions` are in the order of their numbers in the masks, which is by size. One map gives no `whole`."""

    regions: list[Region]
    mask: np.ndarray
    whole: np.ndarray | None


def decide(scan: Scan, inference: Inference, description: Description, rule: Rule) -> Finding:
    """It needs no network and none of the scan's own voxels."""
    is_slice = scan.grid.depth == 1
    regions, tumors, weak = sort_regions(inference.regions, rule)
    if is_slice:
        slice_probabilities = {name: float(inference.slices[f"p_{name}"].iloc[0]) for name in description.classes}
        regions, tumors, weak = _sort_slice_regions(regions, slice_probabilities, description, rule)
    elif description.absent not in description.classes:  # The strongest region gives the scan its class.
        tumors, weak = [replace(regions[0], presence=1.0)], []

    # No size is given that rests on an impossible header.
    grid = replace(scan.grid, sized=False) if inference.extent.impossible else scan.grid
    outlines, lesions = None, []
    if regions[0].has_map:
        outlines = draw_outlines(tumors, inference, description.image_size, rule)
        tumors = outlines.regions
        sized = replace(scan, grid=grid)
        lesions = [_lesion(number, outlines, sized, description, rule) for number in range(1, len(tumors) + 1)]
    else:
        tumors.sort(key=lambda region: -region.strength.sum())
    numbered = enumerate(weak, len(lesions) + 1)
    candidates = [_candidate(number, region, scan, inference, description) for number, region in numbered]

    # The largest of the confident lesions leads, or else the likeliest.
    place = int(np.argmax([min(one.presence, MIN_CONFIDENCE) for one in tumors] or [0]))
    leading = tumors[place] if tumors else (weak or regions)[0]
    typed = RegionType.of(leading, description, rule)
    unfamiliar = unfamiliar_reason(inference.flags, rule)
    finding = Finding(
        presence=TUMOR_SEEN if tumors else POSSIBLE if candidates else NONE_SEEN,
        tumor_probability=leading.presence,
        prediction=typed.name if tumors else description.absent,
        probabilities=slice_probabilities if is_slice else typed.probabilities,
        type_confidence=typed.confidence if tumors else None,
        unfamiliar_reason=unfamiliar,
        key_slice=(lesions[place] if lesions else _candidate(0, leading, scan, inference, description)).key_slice,
        lesions=lesions,
        leading=place,
        candidates=candidates,
        mask=outlines.mask if outlines else None,
        whole=outlines.whole if outlines else None,
        grid=grid,
        slices=_slice_table(inference.slices, scan, unfamiliar),
        inference=inference,
    )
    doubts = doubts_of_scan(scan, inference)
    if tumors:
        doubts += typed.doubts(scan, rule) + doubts_of_candidates(candidates)
    if finding.presence != POSSIBLE:
        doubts += _doubts_of_confidence(finding, is_slice, description, rule)
    if description.absent not in description.classes:
        finding = replace(finding, presence=UNSTATED, tumor_probability=np.nan, type_confidence=None)
    return finding.with_doubts(*doubts).with_note(scan.metadata.warning).with_volumes()


def _doubts_of_confidence(finding: Finding, is_slice: bool, description: Description, rule: Rule) -> list[Doubt]:
    """Where the type has a threshold of its own, this one is for the tumor alone."""
    name, value = "confidence", finding.confidence
    if finding.presence == TUMOR_SEEN and not is_slice and rule.type_defer_below:
        name, value = "tumor probability", finding.tumor_probability
    threshold = description.defer_below or 0 if rule.defer_below is None else rule.defer_below
    return [Doubt(f"the {name} of {value:.1%} is too low")] if value < threshold - 1e-6 else []


def _sort_slice_regions(
    regions: list[Region], own: dict[str, float], description: Description, rule: Rule
) -> tuple[list[Region], list[Region], list[Region]]:
    """All regions, the tumors and the weak one, for a lone slice, whose probabilities are the network's own."""
    types, presence = np.array([own[name] for name in description.types]) + 1e-300, 1 - own.get(description.absent, 0)
    strong = max(1, sum(one.presence >= 0.5 for one in regions))
    regions = [replace(one, presence=presence, types=types / types.sum()) for one in regions[:strong]]
    if max(own, key=own.__getitem__) != description.absent:
        is_sure = presence >= special.expit(rule.threshold)
        return (regions, regions, []) if is_sure else (regions, [], regions[:1])
    deferred = 1 - presence < (description.defer_below or 0) - 1e-6
    return regions, [], regions[:1] if presence >= (rule.possible_above if deferred else 0.5) else []


def _lesion(number: int, outlines: Outlines, scan: Scan, description: Description, rule: Rule) -> Lesion:
    region = outlines.regions[number - 1]
    measured = "" if outlines.whole is None else "core" if region.has_core else "whole"
    lesion = RegionType.of(region, description, rule).lesion(number, measured)
    return with_sizes(lesion, outlines.mask, outlines.whole, scan)


def _candidate(number: int, region: Region, scan: Scan, inference: Inference, description: Description) -> Candidate:
    """Its key slice is the scan's own that lies nearest to its strongest cell."""
    cell = region.cells[0] if region.has_map else [region.key, 0, 0]
    own = apply_affine(np.linalg.inv(scan.grid.from_stack), apply_affine(inference.from_cells, cell))[0]
    key = min((abs(place - own), source.number) for place, source in enumerate(scan.sources) if source)[1]
    index = nearest_indices(inference.from_cells, cell, scan.grid.shape)
    probably = _GLAND if region.may_be_gland else description.types[region.types.argmax()]
    return Candidate(number, region.presence, key, tuple(index.tolist()) if region.has_map else (), probably=probably)


def _slice_table(slices: pd.DataFrame, scan: Scan, unfamiliar: str) -> pd.DataFrame:
    """Without the gaps' rows. A slice that the network did not read is as familiar as its scan."""
    sources = [source for source in scan.sources if source]
    rows = slices[[source is not None for source in scan.sources]].reset_index(drop=True)
    rows["reason"] = rows["reason"].where(~rows["estimated"], unfamiliar)
    if "unfamiliar" in rows:
        rows["unfamiliar"] = rows["reason"] != ""
    numbers = {"path": [str(source.path or "") for source in sources], "slice": [source.number for source in sources]}
    return pd.concat([pd.DataFrame(numbers), rows], axis=1)


def draw_outlines(regions: Sequence[Region], inference: Inference, size: int, rule: Rule) -> Outlines:
    """The mask holds each lesion's core, or all of it where it has none."""
    grid, two_maps = inference.grid, inference.regions[0].core is not None
    mask, whole = (np.zeros(grid.shape, np.uint8) for _ in range(2))

    def paint(target: np.ndarray, number: int, start: int, cells: np.ndarray, level: float) -> None:
        positions, stack = slice(start, start + len(cells)), grid.stack(target)
        values, box = onto_box(cells / (cells.max() + 1e-30), inference.affines[positions], size, stack.shape[1:])
        if inference.guide is not None and values.any():
            steps = np.array([grid.thickness, *grid.spacing])
            values = guided_filter(values, grid.stack(inference.guide)[positions, *box], steps)
            values /= values.max()
        part = stack[positions, *box]
        part[(values >= level) & (part == 0)] = number

    for number, region in enumerate(regions, 1):
        if region.core is not None and region.has_core:
            paint(mask, number, region.start, region.core, rule.level)
        else:
            paint(mask, number, region.start, region.strength, rule.whole_level if two_maps else rule.level)
        if two_maps:
            paint(whole, number, region.start, region.strength, rule.whole_level)
    sizes = np.bincount(mask[mask > 0], minlength=len(regions) + 1)[1:]
    order = [index for index in np.argsort(-sizes, kind="stable") if sizes[index]]
    numbers = np.zeros(len(regions) + 1, np.uint8)
    numbers[[index + 1 for index in order]] = np.arange(1, len(order) + 1)
    # A region that lies between the voxels has no outline, and still decides the verdict.
    kept = [regions[index] for index in order] or list(regions[:1])
    return Outlines(kept, numbers[mask], numbers[np.where(mask, mask, whole)] if two_maps else None)


def guided_filter(values: np.ndarray, guide: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """`values` as a linear function of `guide` in each small box, so that they take on its edges (He et al. 2013)."""

    def mean(array: np.ndarray) -> np.ndarray:
        return ndimage.uniform_filter(array, (2 * (_BOX_MM / 2 // steps) + 1).astype(int))

    guide = guide.astype(np.float32)
    mean_guide, mean_value = mean(guide), mean(values)
    slope = (mean(guide * values) - mean_guide * mean_value) / (mean(guide**2) - mean_guide**2 + _REGULARISATION)
    return mean(slope) * guide + mean(mean_value - slope * mean_guide)
