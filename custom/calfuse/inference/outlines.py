"""Regions as masks on the scan's own grid."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from calfuse.inference.finding import Lesion
from calfuse.inference.infer import Inference
from calfuse.inference.regions import Region
from calfuse.inference.rule import Rule
from calfuse.measuring.sizes import diameters
from calfuse.preprocessing.pipeline import over_level
from calfuse.reading.scan import Scan


@dataclass(frozen=True)
class Outlines:
    """`regions` are in the order of their numbers in the masks, which is by size. One map gives no `whole`."""

    regions: list[Region]
    mask: np.ndarray
    whole: np.ndarray | None


def draw(regions: Sequence[Region], inference: Inference, size: int, rule: Rule) -> Outlines:
    """The mask holds each lesion's core, or all of it where it has none."""
    two_maps = inference.evidence.core is not None
    mask, whole = (np.zeros(inference.view.shape, np.uint8) for _ in range(2))

    def paint(target: np.ndarray, number: int, start: int, strength: np.ndarray, level: float) -> None:
        stack = inference.view.stack(target)
        for position, cells in enumerate(strength / (strength.max() + 1e-30), start):
            if cells.max() >= level:
                inside = over_level(cells, level, inference.affines[position], size, stack.shape[1:])
                stack[position][inside & (stack[position] == 0)] = number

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


def with_sizes(lesion: Lesion, mask: np.ndarray, whole: np.ndarray | None, scan: Scan) -> Lesion:
    """With its key slice, which is its widest, and whatever sizes the scan's grid allows."""
    own, grid = mask == lesion.number, scan.grid
    areas = {key: np.count_nonzero(plane) for key, plane in scan.by_number(own).items()}
    widest = [key for key, area in areas.items() if area == max(areas.values())]
    lesion = replace(lesion, key_slice=widest[len(widest) // 2])
    if grid.depth == 1 or not grid.sized or not own.any():
        return lesion
    longest, across = diameters(own, grid)
    return replace(
        lesion,
        volume_ml=float(np.count_nonzero(own) * grid.voxel_ml),
        whole_ml=None if whole is None else float(np.count_nonzero(whole == lesion.number) * grid.voxel_ml),
        longest_diameter_mm=longest,
        perpendicular_diameter_mm=across,
    )
