"""The fourth step of `judge`: which regions are tumors, their outlines and sizes, and the flags."""

from dataclasses import replace

import numpy as np
import pandas as pd
from nibabel.affines import apply_affine

from calfuse.calibration.scans import LEAST_CONFIDENCE
from calfuse.inference.description import Description
from calfuse.inference.finding import NONE_SEEN, POSSIBLE, SEEN, Candidate, Finding, Lesion
from calfuse.inference.infer import Inference
from calfuse.inference.outlines import Outlines, draw
from calfuse.inference.predictor import FAR
from calfuse.inference.regions import Region, find_regions, weak_regions
from calfuse.inference.rule import Rule
from calfuse.measuring.sizes import diameters
from calfuse.reading.scan import Scan
from calfuse.reading.stacking import GAP

_MOST_CANDIDATES = 5
_PITUITARY = "pituitary"


def decide(scan: Scan, inference: Inference, description: Description, rule: Rule) -> Finding:
    """It needs no network and none of the scan's voxels."""
    evidence, strange = inference.evidence, _strangeness(inference.flags, rule)
    regions, own = find_regions(evidence, rule), None
    if scan.grid.depth == 1:
        own = {name: float(inference.slices[f"p_{name}"].iloc[0]) for name in description.classes}
        regions, tumors, weak = _of_one_slice(regions, own, description, rule)
    elif description.absent in description.classes:
        likely = [_where_it_can_be(one, scan, inference, description) for one in regions if one.presence >= 0.5]
        tumors, weak = _worth_outlining(likely, inference, description)
        weak += weak_regions(regions, evidence, rule)
    else:
        tumors, weak = [_where_it_can_be(replace(regions[0], presence=1.0), scan, inference, description)], []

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
    shares = dict(zip(description.types, (leading.presence * rule.trusted(leading.types)).tolist(), strict=True))
    probabilities = own or {name: shares.get(name, 1 - leading.presence) for name in description.classes}
    prediction = description.types[leading.types.argmax()] if tumors else description.absent

    doubts = _doubts(scan, inference)
    if tumors:
        doubts += _doubts_of_type(prediction, leading, scan, inference, rule)
        if candidates and candidates[0].presence >= 0.5:
            doubts.append(f"slice {candidates[0].key_slice} shows what may be another tumor, which is not measured")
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
        type_confidence=float(rule.trusted(leading.types).max()) if tumors else None,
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
        return _unvoted_at_sella(description.types[region.types.argmax()], inference)

    sure = [one for one in likely if one.presence >= LEAST_CONFIDENCE]
    kept = [one for one in sure if not may_be_gland(one)] or sure or [one for one in likely if not may_be_gland(one)]
    return kept, [one for one in likely if not any(one is other for other in kept)]


def _unvoted_at_sella(prediction: str, inference: Inference) -> bool:
    """The normal gland enhances, and on thick slices of one plane the network takes it for a tumor."""
    aligned = inference.alignment is not None and inference.alignment.to_mni is not None
    return prediction == _PITUITARY and aligned and not inference.evidence.voted


def _at_sella(region: Region, scan: Scan, inference: Inference) -> bool | None:
    places = apply_affine(scan.grid.affine @ inference.from_cells, region.cells)
    return inference.alignment.at_sella(places) if inference.alignment else None


def _where_it_can_be(region: Region, scan: Scan, inference: Inference, description: Description) -> Region:
    """Away from the sella, a pituitary tumor's share goes evenly to the other types, since it favours none of them."""
    others = np.array(description.types) != _PITUITARY
    if others.all() or not others.any() or _at_sella(region, scan, inference) is not False:
        return region
    return replace(region, types=others * (region.types + region.types[~others].sum() / others.sum()))


def _lesion(number: int, outlines: Outlines, scan: Scan, description: Description, rule: Rule) -> Lesion:
    region, own, grid = outlines.regions[number - 1], outlines.mask == number, scan.grid
    areas = {key: np.count_nonzero(plane) for key, plane in scan.by_number(own).items()}
    widest = [key for key, area in areas.items() if area == max(areas.values())]
    lesion = Lesion(
        number=number,
        prediction=description.types[region.types.argmax()],
        confidence=region.presence * float(rule.trusted(region.types).max()),
        presence=region.presence,
        key_slice=widest[len(widest) // 2],
        measured="" if outlines.whole is None else "core" if region.has_core else "whole",
    )
    if grid.depth == 1 or not grid.sized or not own.any():
        return lesion
    longest, across = diameters(own, grid)
    return replace(
        lesion,
        volume_ml=float(own.sum() * grid.voxel_ml),
        whole_ml=None if outlines.whole is None else float(np.count_nonzero(outlines.whole == number) * grid.voxel_ml),
        longest_diameter_mm=longest,
        perpendicular_diameter_mm=across,
    )


def _candidate(number: int, region: Region, scan: Scan, inference: Inference) -> Candidate:
    """Its key slice is the scan's own that lies nearest to its strongest cell."""
    drawn = region.strength[0].size > 1
    voxel = apply_affine(inference.from_cells, region.cells[0] if drawn else [region.key, 0, 0])
    own = apply_affine(np.linalg.inv(scan.grid.from_stack), voxel)[0]
    key = min((abs(place - own), source.number) for place, source in enumerate(scan.sources) if source)[1]
    index = np.rint(voxel).astype(int).clip(0, np.array(scan.grid.shape) - 1)
    return Candidate(number, region.presence, key, tuple(index.tolist()) if drawn else ())


def _doubts_of_type(prediction: str, leading: Region, scan: Scan, inference: Inference, rule: Rule) -> list[str]:
    doubts = ["its type is uncertain"] if rule.doubts_type(leading.types) else []
    drawn = scan.grid.depth > 1 and leading.strength[0].size > 1
    if prediction == _PITUITARY and drawn and _at_sella(leading, scan, inference) is None:
        doubts.append("whether the lesion lies at the sella could not be checked")
    if _unvoted_at_sella(prediction, inference):
        doubts.append("on thick slices, a normal pituitary gland can look like a tumor")
    return doubts


def _doubts(scan: Scan, inference: Inference) -> list[str]:
    """What defers a scan whatever its confidence."""
    if scan.grid.depth == 1:
        return []
    extent = inference.extent
    doubts = [extent.impossible] if extent.impossible else []
    if extent.is_partial:
        doubts.append(f"it covers only about {extent.coverage:.0%} of the brain")
    if scan.unreadable:
        doubts.append(f"{len(scan.unreadable)} of its files could not be read")
    if not scan.grid.sized:
        doubts.append("states no voxel spacing, so nothing in it can be measured")
    if scan.metadata.warning.startswith(GAP):
        doubts.append(scan.metadata.warning)
    return doubts


def _strangeness(flags: pd.DataFrame, rule: Rule) -> str:
    """Why the scan is unfamiliar, if it is. A kind of image is named only if most slices agree on it."""
    if "unfamiliar" not in flags:
        return ""
    kinds = flags["reason"][~flags["reason"].isin(["", FAR])]
    if len(kinds) and kinds.value_counts().iloc[0] > len(flags) / 2:
        return kinds.mode()[0]
    if rule.unfamiliar_above is not None:
        return FAR if flags["distance"].median() > rule.unfamiliar_above else ""
    return FAR if flags["unfamiliar"].mean() > 0.5 else ""


def _numbered(slices: pd.DataFrame, scan: Scan, strange: str) -> pd.DataFrame:
    """Without the gaps' rows. A slice that the network did not read is as familiar as its scan."""
    sources = [source for source in scan.sources if source]
    rows = slices[[source is not None for source in scan.sources]].reset_index(drop=True)
    rows["reason"] = rows["reason"].where(~rows["estimated"], strange)
    if "unfamiliar" in rows:
        rows["unfamiliar"] = rows["reason"] != ""
    numbers = {"path": [str(source.path or "") for source in sources], "slice": [source.number for source in sources]}
    return pd.concat([pd.DataFrame(numbers), rows], axis=1)
