"""The fourth step of `judge`: which regions are tumors, their outlines and sizes, and the flags."""

from dataclasses import replace

import numpy as np
import pandas as pd
from nibabel.affines import apply_affine

from calfuse.calibration.scans import LEAST_CONFIDENCE
from calfuse.inference.description import Description
from calfuse.inference.finding import NONE_SEEN, POSSIBLE, SEEN, Candidate, Finding, Lesion
from calfuse.inference.flags import doubts_of_others, doubts_of_scan, doubts_of_type, strangeness
from calfuse.inference.infer import Inference
from calfuse.inference.outlines import Outlines, draw, with_sizes
from calfuse.inference.regions import Region, find_regions, weak_regions
from calfuse.inference.rule import Rule
from calfuse.inference.sella import unvoted_at_sella, where_it_can_be
from calfuse.reading.scan import Scan
from calfuse.reading.stacking import GAP

_MOST_CANDIDATES = 5


def decide(scan: Scan, inference: Inference, description: Description, rule: Rule) -> Finding:
    """It needs no network and none of the scan's voxels."""
    evidence, strange = inference.evidence, strangeness(inference.flags, rule)
    regions, own = find_regions(evidence, rule), None
    if scan.grid.depth == 1:
        own = {name: float(inference.slices[f"p_{name}"].iloc[0]) for name in description.classes}
        regions, tumors, weak = _of_one_slice(regions, own, description, rule)
    elif description.absent in description.classes:
        likely = [where_it_can_be(one, scan, inference, description) for one in regions if one.presence >= 0.5]
        tumors, weak = _worth_outlining(likely, inference, description)
        weak += weak_regions(regions, evidence, rule)
    else:
        tumors, weak = [where_it_can_be(replace(regions[0], presence=1.0), scan, inference, description)], []

    # What rests on a header that cannot be right is not given.
    grid = replace(scan.grid, sized=False) if inference.extent.impossible else scan.grid
    outlines, lesions = None, []
    if evidence.map[0].size > 1:
        outlines = draw(tumors, inference, description.image_size, rule)
        tumors, sized = outlines.regions, replace(scan, grid=grid)
        lesions = [_lesion(number, outlines, sized, description, rule) for number in range(1, len(tumors) + 1)]
    else:
        tumors.sort(key=lambda region: -region.strength.sum())
    candidates = [
        _candidate(n, one, scan, inference) for n, one in enumerate(weak[:_MOST_CANDIDATES], len(lesions) + 1)
    ]

    # The largest of the sure ones leads, or else the likeliest.
    place = int(np.argmax([min(one.presence, LEAST_CONFIDENCE) for one in tumors] or [0]))
    leading = tumors[place] if tumors else (weak or regions)[0]
    trusted = rule.trusted(leading.types)
    shares = dict(zip(description.types, (leading.presence * trusted).tolist(), strict=True))
    probabilities = own or {name: shares.get(name, 1 - leading.presence) for name in description.classes}
    prediction = description.types[leading.types.argmax()] if tumors else description.absent

    doubts = doubts_of_scan(scan, inference)
    if tumors:
        doubts += doubts_of_type(prediction, leading, scan, inference, rule) + doubts_of_others(candidates)
    elif candidates:
        where = "it" if scan.grid.depth == 1 else f"slice {candidates[0].key_slice}"
        doubts.append(f"{where} shows what may be a tumor, too faint or small to be sure of")
    threshold = rule.defer_below if rule.defer_below is not None else description.defer_below or 0
    sureness = leading.presence if tumors and not own and rule.type_defer_below else probabilities[prediction]
    warning = "" if scan.metadata.warning.startswith(GAP) else scan.metadata.warning
    return Finding(
        presence=SEEN if tumors else POSSIBLE if candidates else NONE_SEEN,
        tumor_probability=leading.presence,
        prediction=prediction,
        probabilities=probabilities,
        type_confidence=float(trusted.max()) if tumors else None,
        defer=sureness < threshold - 1e-6 or bool(doubts),
        unfamiliar=bool(strange),
        reasons=tuple(filter(None, [strange, *doubts, warning])),
        key_slice=lesions[place].key_slice if lesions else _candidate(0, leading, scan, inference).key_slice,
        lesions=lesions,
        leading=place,
        candidates=candidates,
        mask=outlines.mask if outlines else None,
        whole=outlines.whole if outlines else None,
        grid=grid,
        slices=_numbered(inference.slices, scan, strange),
        inference=inference,
    )


def _of_one_slice(
    regions: list[Region], own: dict[str, float], description: Description, rule: Rule
) -> tuple[list[Region], list[Region], list[Region]]:
    """All regions, the tumors and the weak one, for a lone slice, whose verdict is the network's own answer."""
    types, presence = np.array([own[name] for name in description.types]) + 1e-300, 1 - own.get(description.absent, 0)
    strong = max(1, sum(one.presence >= 0.5 for one in regions))
    regions = [replace(one, presence=presence, types=types / types.sum()) for one in regions[:strong]]
    if max(own, key=own.__getitem__) != description.absent:
        return regions, regions, []
    deferred = 1 - presence < (description.defer_below or 0) - 1e-6
    return regions, [], regions[:1] if presence >= (rule.possible_above if deferred else 0.5) else []


def _worth_outlining(
    likely: list[Region], inference: Inference, description: Description
) -> tuple[list[Region], list[Region]]:
    """Of the regions over even odds, the lesions, and the rest, which would add a guess to a measured volume.

    Those are any unsure one beside a sure one, and what may be the normal gland, unless it is sure and alone.
    """

    def may_be_gland(region: Region) -> bool:
        return unvoted_at_sella(description.types[region.types.argmax()], inference)

    sure = [one for one in likely if one.presence >= LEAST_CONFIDENCE]
    kept = [one for one in sure if not may_be_gland(one)] or sure or [one for one in likely if not may_be_gland(one)]
    return kept, [one for one in likely if not any(one is other for other in kept)]


def _lesion(number: int, outlines: Outlines, scan: Scan, description: Description, rule: Rule) -> Lesion:
    region = outlines.regions[number - 1]
    lesion = Lesion(
        number=number,
        prediction=description.types[region.types.argmax()],
        confidence=region.presence * float(rule.trusted(region.types).max()),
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


def _numbered(slices: pd.DataFrame, scan: Scan, strange: str) -> pd.DataFrame:
    """Without the gaps' rows. A slice that the network did not read is as familiar as its scan."""
    sources = [source for source in scan.sources if source]
    rows = slices[[source is not None for source in scan.sources]].reset_index(drop=True)
    rows["reason"] = rows["reason"].where(~rows["estimated"], strange)
    if "unfamiliar" in rows:
        rows["unfamiliar"] = rows["reason"] != ""
    numbers = {"path": [str(source.path or "") for source in sources], "slice": [source.number for source in sources]}
    return pd.concat([pd.DataFrame(numbers), rows], axis=1)
