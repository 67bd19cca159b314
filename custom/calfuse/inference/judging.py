"""`judge`: a scan in, a finding out. It reads and writes no file."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from calfuse.inference.description import Description
from calfuse.inference.finding import Finding, Lesion
from calfuse.inference.looking import Sighting, look, readable
from calfuse.inference.placing import placed
from calfuse.inference.predictor import FAR, Predictor
from calfuse.inference.rule import ONE_SLICE, Rule
from calfuse.inference.verdict import Region, find_regions, lone_spot
from calfuse.measuring.sizes import diameters
from calfuse.reading.scan import Scan
from calfuse.reading.stacking import GAP
from calfuse.transforms.pipeline import onto_slice


def judge(scan: Scan, predictor: Predictor) -> Finding:
    rule = predictor.description.rule if scan.grid.depth > 1 else ONE_SLICE
    voxels = readable(scan, rule)
    finding = decide(scan, look(scan, voxels, predictor, rule), predictor.description, rule)
    return placed(finding, voxels, predictor.atlas)


def decide(scan: Scan, sighting: Sighting, about: Description, rule: Rule) -> Finding:
    """First whether there is a tumor, then its type. It needs no network and none of the scan's voxels."""
    regions = find_regions(sighting.evidence, rule)
    can_be_free, outlines = about.absent in about.classes, sighting.evidence.map[0].size > 1
    tumors = [region for region in regions if rule.probability(region.score) >= 0.5] if can_be_free else regions[:1]
    mask = None
    if outlines:
        mask, tumors = _draw(tumors, sighting, about.image_size, rule)
    else:
        tumors.sort(key=lambda region: -region.strength.sum())
    lesions = [] if mask is None else [_lesion(n, one, mask, scan, about, rule) for n, one in enumerate(tumors, 1)]

    leading = (tumors or regions)[0]
    presence = rule.probability(regions[0].score) if can_be_free else 1.0
    shares = dict(zip(about.types, (presence * leading.types).tolist(), strict=True)) | {about.absent: 1 - presence}
    prediction = about.types[leading.types.argmax()] if tumors else about.absent

    doubts, strange = _doubts(scan, sighting, bool(tumors)), _strangeness(sighting.flags, rule)
    threshold = rule.defer_below if rule.defer_below is not None else about.defer_below or 0
    warning = "" if scan.about.warning.startswith(GAP) else scan.about.warning
    return Finding(
        prediction=prediction,
        probabilities={name: shares[name] for name in about.classes},
        defer=shares[prediction] < threshold - 1e-6 or bool(doubts),
        unfamiliar=bool(strange),
        reasons=tuple(filter(None, [strange, *doubts, warning])),
        key_slice=lesions[0].key_slice if lesions else _slice_at(leading.key, scan, sighting),
        lesions=lesions,
        mask=mask,
        grid=scan.grid,
        slices=_numbered(sighting.slices, scan, strange),
    )


def _draw(regions: Sequence[Region], sighting: Sighting, size: int, rule: Rule) -> tuple[np.ndarray, list[Region]]:
    """The mask on the scan's grid, and the regions in the order of their numbers there, which is by size."""
    mask = np.zeros(sighting.view.shape, np.uint8)
    stack = sighting.view.stack(mask)
    for number, region in enumerate(regions, 1):
        for position, cells in enumerate(region.strength / (region.strength.max() + 1e-30), region.start):
            if cells.max() >= rule.level:
                inside = onto_slice(cells, sighting.affines[position], size, stack.shape[1:]) >= rule.level
                stack[position][inside & (stack[position] == 0)] = number
    sizes = np.bincount(mask[mask > 0], minlength=len(regions) + 1)[1:]
    order = [index for index in np.argsort(-sizes, kind="stable") if sizes[index]]
    numbers = np.zeros(len(regions) + 1, np.uint8)
    numbers[[index + 1 for index in order]] = np.arange(1, len(order) + 1)
    # A region that lies between the voxels has no outline, and still decides the verdict.
    return numbers[mask], [regions[index] for index in order] or list(regions[:1])


def _lesion(number: int, region: Region, mask: np.ndarray, scan: Scan, about: Description, rule: Rule) -> Lesion:
    own, presence = mask == number, rule.probability(region.score)
    areas = {key: np.count_nonzero(plane) for key, plane in scan.by_number(own).items()}
    widest = [key for key, area in areas.items() if area == max(areas.values())]
    kind = int(region.types.argmax())
    confidence = presence * float(region.types[kind])
    lesion = Lesion(number, about.types[kind], confidence, presence, widest[len(widest) // 2])
    if scan.grid.depth == 1 or not scan.grid.sized or not own.any():
        return lesion
    millilitres, (longest, across) = float(own.sum() * scan.grid.voxel_ml), diameters(own, scan.grid)
    return replace(lesion, volume_ml=millilitres, longest_diameter_mm=longest, perpendicular_diameter_mm=across)


def _slice_at(position: int, scan: Scan, sighting: Sighting) -> int:
    """The number of the scan's own slice that lies nearest to the likeliest cell at this position of the view."""
    tumor = sighting.evidence.tumor[position]
    cell = [position, *np.unravel_index(tumor.argmax(), tumor.shape), 1]
    own = (np.linalg.inv(scan.grid.from_stack) @ sighting.from_cells @ cell)[0]
    return min((abs(place - own), source.number) for place, source in enumerate(scan.sources) if source)[1]


def _doubts(scan: Scan, sighting: Sighting, found: bool) -> list[str]:
    """What defers a scan whatever its confidence."""
    doubts = []
    if scan.unreadable:
        doubts.append(f"{len(scan.unreadable)} of its files could not be read")
    if scan.grid.depth > 1 and not scan.grid.sized:
        doubts.append("states no voxel spacing, so nothing in it can be measured")
    if scan.about.warning.startswith(GAP):
        doubts.append(scan.about.warning)
    if not found and (position := lone_spot(sighting.evidence)) is not None:
        doubts.append(f"slice {_slice_at(position, scan, sighting)} shows what may be a tumor, too small to be sure of")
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
