"""Which regions are tumors, their outlines and sizes, and the flags."""

from dataclasses import replace

import numpy as np
import pandas as pd
from nibabel.affines import apply_affine
from scipy import special

from calfuse.calibration.scans import MIN_CONFIDENCE
from calfuse.inference.description import Description
from calfuse.scans.scan import Scan
from calfuse.studies.measuring.lesions import Lesion, with_sizes
from calfuse.studies.verdicts.finding import (
    INDETERMINATE,
    NONE_SEEN,
    POSSIBLE,
    TUMOR_SEEN,
    UNSTATED,
    Candidate,
    Doubt,
    Finding,
)
from calfuse.studies.verdicts.infer import Inference
from calfuse.studies.verdicts.localize import (
    exclude_pituitary_outside_sella,
    is_small_spot_at_sella,
    may_be_normal_gland,
)
from calfuse.studies.verdicts.outlines import Outlines, draw_outlines
from calfuse.studies.verdicts.regions import Region, find_regions, weak_regions
from calfuse.studies.verdicts.rule import Rule
from calfuse.studies.verdicts.verdict import (
    RegionType,
    doubts_of_candidates,
    doubts_of_scan,
    doubts_of_type,
    unfamiliar_reason,
)

_MAX_CANDIDATES = 5


def decide(scan: Scan, inference: Inference, description: Description, rule: Rule) -> Finding:
    """It needs no network and none of the scan's voxels."""
    is_slice = scan.grid.depth == 1
    regions = find_regions(inference.evidence, rule)
    if is_slice:
        slice_probabilities = {name: float(inference.slices[f"p_{name}"].iloc[0]) for name in description.classes}
        regions, tumors, weak = _sort_slice_regions(regions, slice_probabilities, description, rule)
    else:
        tumors, weak = _sort_scan_regions(regions, scan, inference, description, rule)

    # No size is given that rests on an impossible header.
    grid = replace(scan.grid, sized=False) if inference.extent.impossible else scan.grid
    outlines, lesions = None, []
    if inference.evidence.map[0].size > 1:
        outlines = draw_outlines(tumors, inference, description.image_size, rule.outlining)
        tumors = outlines.regions
        sized = replace(scan, grid=grid)
        lesions = [_lesion(number, outlines, sized, description, rule) for number in range(1, len(tumors) + 1)]
    else:
        tumors.sort(key=lambda region: -region.strength.sum())
    numbered = enumerate(weak[:_MAX_CANDIDATES], len(lesions) + 1)
    candidates = [_candidate(number, region, scan, inference) for number, region in numbered]

    # The largest of the confident lesions leads, or else the likeliest.
    place = int(np.argmax([min(one.presence, MIN_CONFIDENCE) for one in tumors] or [0]))
    leading = tumors[place] if tumors else (weak or regions)[0]
    typed = RegionType.of(leading, description, rule.typing)
    unfamiliar = unfamiliar_reason(inference.flags, rule.flagging)
    finding = Finding(
        presence=TUMOR_SEEN if tumors else POSSIBLE if candidates else NONE_SEEN,
        tumor_probability=leading.presence,
        prediction=typed.name if tumors else INDETERMINATE if candidates else description.absent,
        probabilities=slice_probabilities if is_slice else typed.probabilities,
        type_confidence=typed.confidence if tumors else None,
        unfamiliar_reason=unfamiliar,
        key_slice=lesions[place].key_slice if lesions else _candidate(0, leading, scan, inference).key_slice,
        lesions=lesions,
        leading=place,
        candidates=candidates,
        mask=outlines.mask if outlines else None,
        whole=outlines.whole if outlines else None,
        grid=grid,
        slices=_slice_table(inference.slices, scan, unfamiliar),
        inference=inference,
    )
    doubts = doubts_of_scan(scan, inference) + _doubts_of_answer(finding, leading, scan, description, rule)
    if description.absent not in description.classes:
        finding = replace(finding, presence=UNSTATED, tumor_probability=np.nan, type_confidence=None)
    return finding.with_doubts(*doubts).with_note(scan.metadata.warning).with_volumes()


def _doubts_of_answer(
    finding: Finding, leading: Region, scan: Scan, description: Description, rule: Rule
) -> list[Doubt]:
    doubts, confidence = [], finding.confidence
    if finding.presence == POSSIBLE:
        return []
    if finding.presence == TUMOR_SEEN:
        doubts += doubts_of_type(finding.prediction, leading, scan, finding.inference, rule.typing)
        doubts += doubts_of_candidates(finding.candidates)
        if scan.grid.depth > 1 and rule.typing.type_defer_below:  # The type has its own threshold.
            confidence = finding.tumor_probability
    threshold = rule.flagging.defer_below
    if confidence < (description.defer_below or 0 if threshold is None else threshold) - 1e-6:
        doubts.append(Doubt(f"the confidence of {confidence:.1%} is too low"))
    return doubts


def _sort_scan_regions(
    regions: list[Region], scan: Scan, inference: Inference, description: Description, rule: Rule
) -> tuple[list[Region], list[Region]]:
    """The regions to outline as lesions, and those that stay candidates."""

    def placed(region: Region) -> Region:
        return exclude_pituitary_outside_sella(region, scan, inference, description)

    if description.absent not in description.classes:  # The strongest region gives the scan its class.
        return [placed(replace(regions[0], presence=1.0))], []
    tumors, unsure = _worth_outlining([placed(one) for one in regions if one.presence >= 0.5], inference, description)
    candidates = unsure + weak_regions(regions, inference.evidence, rule)
    # Beside a tumor, the normal gland is far likelier than a second one. Alone, it stays a candidate.
    return tumors, [one for one in candidates if not (tumors and is_small_spot_at_sella(one, scan, inference))]


def _sort_slice_regions(
    regions: list[Region], own: dict[str, float], description: Description, rule: Rule
) -> tuple[list[Region], list[Region], list[Region]]:
    """All regions, the tumors and the weak one, for a lone slice, whose probabilities are the network's own."""
    types, presence = np.array([own[name] for name in description.types]) + 1e-300, 1 - own.get(description.absent, 0)
    strong = max(1, sum(one.presence >= 0.5 for one in regions))
    regions = [replace(one, presence=presence, types=types / types.sum()) for one in regions[:strong]]
    if max(own, key=own.__getitem__) != description.absent:
        is_sure = presence >= special.expit(rule.detection.threshold)
        return (regions, regions, []) if is_sure else (regions, [], regions[:1])
    deferred = 1 - presence < (description.defer_below or 0) - 1e-6
    return regions, [], regions[:1] if presence >= (rule.detection.possible_above if deferred else 0.5) else []


def _worth_outlining(
    likely: list[Region], inference: Inference, description: Description
) -> tuple[list[Region], list[Region]]:
    """Of the regions over even odds, the lesions, and the rest, which would add a guess to a measured volume.

    Those are any unsure one beside a sure one, and what may be the normal gland, unless it is sure and alone.
    """

    def may_be_gland(region: Region) -> bool:
        return may_be_normal_gland(description.types[region.types.argmax()], inference)

    sure = [one for one in likely if one.presence >= MIN_CONFIDENCE]
    kept = [one for one in sure if not may_be_gland(one)] or sure or [one for one in likely if not may_be_gland(one)]
    return kept, [one for one in likely if not any(one is other for other in kept)]


def _lesion(number: int, outlines: Outlines, scan: Scan, description: Description, rule: Rule) -> Lesion:
    region = outlines.regions[number - 1]
    typed = RegionType.of(region, description, rule.typing)
    lesion = Lesion(
        number=number,
        prediction=typed.name,
        confidence=region.presence * typed.confidence,
        presence=region.presence,
        key_slice=0,
        measured="" if outlines.whole is None else "core" if region.has_core else "whole",
    )
    return with_sizes(lesion, outlines.mask, outlines.whole, scan)


def _candidate(number: int, region: Region, scan: Scan, inference: Inference) -> Candidate:
    """Its key slice is the scan's own that lies nearest to its strongest cell."""
    drawn = region.strength[0].size > 1
    voxel = apply_affine(inference.from_cells, region.cells[0] if drawn else [region.key, 0, 0])
    own = apply_affine(np.linalg.inv(scan.grid.from_stack), voxel)[0]
    key = min((abs(place - own), source.number) for place, source in enumerate(scan.sources) if source)[1]
    index = np.rint(voxel).astype(int).clip(0, np.array(scan.grid.shape) - 1)
    return Candidate(number, region.presence, key, tuple(index.tolist()) if drawn else ())


def _slice_table(slices: pd.DataFrame, scan: Scan, unfamiliar: str) -> pd.DataFrame:
    """Without the gaps' rows. A slice that the network did not read is as familiar as its scan."""
    sources = [source for source in scan.sources if source]
    rows = slices[[source is not None for source in scan.sources]].reset_index(drop=True)
    rows["reason"] = rows["reason"].where(~rows["estimated"], unfamiliar)
    if "unfamiliar" in rows:
        rows["unfamiliar"] = rows["reason"] != ""
    numbers = {"path": [str(source.path or "") for source in sources], "slice": [source.number for source in sources]}
    return pd.concat([pd.DataFrame(numbers), rows], axis=1)
