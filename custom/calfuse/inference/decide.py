"""The fourth step of `judge`: which regions are tumors, their outlines and sizes, and the flags."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from calfuse.calibration.scans import LEAST_CONFIDENCE
from calfuse.inference.description import Description
from calfuse.inference.finding import Finding, Lesion
from calfuse.inference.infer import Inference
from calfuse.inference.predictor import FAR
from calfuse.inference.regions import Region, find_regions, lone_spot
from calfuse.inference.rule import Rule
from calfuse.measuring.sizes import diameters
from calfuse.reading.scan import Scan
from calfuse.reading.stacking import GAP
from calfuse.transforms.pipeline import onto_slice


def decide(scan: Scan, inference: Inference, description: Description, rule: Rule) -> Finding:
    """It needs no network and none of the scan's voxels."""
    regions = find_regions(inference.evidence, rule)
    slices, strange = inference.slices, _strangeness(inference.flags, rule)
    tumors = [region for region in regions if rule.probability(region.score) >= 0.5]
    if scan.grid.depth == 1:  # A lone slice's verdict is the network's own answer.
        own = {name: float(slices[f"p_{name}"].iloc[0]) for name in description.classes}
        types = np.array([own[name] for name in description.types]) + 1e-300
        tumors = [] if max(own, key=own.__getitem__) == description.absent else tumors or regions[:1]
        tumors = [replace(region, types=types / types.sum()) for region in tumors]
    elif description.absent not in description.classes:
        tumors = regions[:1]

    # What rests on a header that cannot be right is not given.
    grid = replace(scan.grid, sized=False) if inference.extent.impossible else scan.grid
    mask, lesions = None, []
    if inference.evidence.map[0].size > 1:
        mask, tumors = _draw(tumors, inference, description.image_size, rule)
        lesions = [
            _lesion(n, one, mask, replace(scan, grid=grid), description, rule) for n, one in enumerate(tumors, 1)
        ]
    else:
        tumors.sort(key=lambda region: -region.strength.sum())

    leading = (tumors or regions)[0]
    probabilities = own if scan.grid.depth == 1 else _probabilities(regions[0], leading, description, rule)
    prediction = description.types[leading.types.argmax()] if tumors else description.absent
    doubts = _doubts(scan, inference, lesions, bool(tumors))
    threshold = rule.defer_below if rule.defer_below is not None else description.defer_below or 0
    warning = "" if scan.metadata.warning.startswith(GAP) else scan.metadata.warning
    return Finding(
        prediction=prediction,
        probabilities=probabilities,
        defer=probabilities[prediction] < threshold - 1e-6 or bool(doubts),
        unfamiliar=bool(strange),
        reasons=tuple(filter(None, [strange, *doubts, warning])),
        key_slice=lesions[0].key_slice if lesions else _slice_at(leading.key, scan, inference),
        lesions=lesions,
        mask=mask,
        grid=grid,
        slices=_numbered(slices, scan, strange),
        inference=inference,
    )


def _probabilities(surest: Region, leading: Region, description: Description, rule: Rule) -> dict[str, float]:
    """First whether there is a tumor, then its type."""
    presence = rule.probability(surest.score) if description.absent in description.classes else 1.0
    shares = dict(zip(description.types, (presence * leading.types).tolist(), strict=True))
    return {name: shares.get(name, 1 - presence) for name in description.classes}


def _draw(regions: Sequence[Region], inference: Inference, size: int, rule: Rule) -> tuple[np.ndarray, list[Region]]:
    """The mask on the scan's grid, and the regions in the order of their numbers there, which is by size."""
    mask = np.zeros(inference.view.shape, np.uint8)
    stack = inference.view.stack(mask)
    for number, region in enumerate(regions, 1):
        for position, cells in enumerate(region.strength / (region.strength.max() + 1e-30), region.start):
            if cells.max() >= rule.level:
                inside = onto_slice(cells, inference.affines[position], size, stack.shape[1:]) >= rule.level
                stack[position][inside & (stack[position] == 0)] = number
    sizes = np.bincount(mask[mask > 0], minlength=len(regions) + 1)[1:]
    order = [index for index in np.argsort(-sizes, kind="stable") if sizes[index]]
    numbers = np.zeros(len(regions) + 1, np.uint8)
    numbers[[index + 1 for index in order]] = np.arange(1, len(order) + 1)
    # A region that lies between the voxels has no outline, and still decides the verdict.
    return numbers[mask], [regions[index] for index in order] or list(regions[:1])


def _lesion(number: int, region: Region, mask: np.ndarray, scan: Scan, description: Description, rule: Rule) -> Lesion:
    own, presence = mask == number, rule.probability(region.score)
    areas = {key: np.count_nonzero(plane) for key, plane in scan.by_number(own).items()}
    widest = [key for key, area in areas.items() if area == max(areas.values())]
    confidence = presence * float(region.types.max())
    lesion = Lesion(number, description.types[region.types.argmax()], confidence, presence, widest[len(widest) // 2])
    if scan.grid.depth == 1 or not scan.grid.sized or not own.any():
        return lesion
    millilitres, (longest, across) = float(own.sum() * scan.grid.voxel_ml), diameters(own, scan.grid)
    return replace(lesion, volume_ml=millilitres, longest_diameter_mm=longest, perpendicular_diameter_mm=across)


def _slice_at(position: int, scan: Scan, inference: Inference) -> int:
    """The number of the scan's own slice that lies nearest to the likeliest cell at this position of the view."""
    tumor = inference.evidence.tumor[position]
    cell = [position, *np.unravel_index(tumor.argmax(), tumor.shape), 1]
    own = (np.linalg.inv(scan.grid.from_stack) @ inference.from_cells @ cell)[0]
    return min((abs(place - own), source.number) for place, source in enumerate(scan.sources) if source)[1]


def _doubts(scan: Scan, inference: Inference, lesions: Sequence[Lesion], found: bool) -> list[str]:
    """What defers a scan whatever its confidence."""
    if scan.grid.depth == 1:
        return []
    extent = inference.extent
    doubts = [extent.impossible] if extent.impossible else []
    if extent.is_partial:
        doubts.append(f"it covers only about {extent.coverage:.0%} of the brain")
    if weak := [one for one in lesions if one.presence < LEAST_CONFIDENCE and len(lesions) > 1]:
        doubts.append(f"lesion {weak[0].number} is only {weak[0].presence:.0%} likely, and counts towards the volume")
    if scan.unreadable:
        doubts.append(f"{len(scan.unreadable)} of its files could not be read")
    if not scan.grid.sized:
        doubts.append("states no voxel spacing, so nothing in it can be measured")
    if scan.metadata.warning.startswith(GAP):
        doubts.append(scan.metadata.warning)
    if not found and (position := lone_spot(inference.evidence)) is not None:
        doubts.append(
            f"slice {_slice_at(position, scan, inference)} shows what may be a tumor, too small to be sure of"
        )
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
