"""Regions as masks on the scan's own grid."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calfuse.scans.preprocessing.pipeline import over_level
from calfuse.studies.verdicts.infer import Inference
from calfuse.studies.verdicts.regions import Region
from calfuse.studies.verdicts.rule import Outlining


@dataclass(frozen=True)
class Outlines:
    """`regions` are in the order of their numbers in the masks, which is by size. One map gives no `whole`."""

    regions: list[Region]
    mask: np.ndarray
    whole: np.ndarray | None


def draw_outlines(regions: Sequence[Region], inference: Inference, size: int, levels: Outlining) -> Outlines:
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
            paint(mask, number, region.start, region.core, levels.level)
        else:
            paint(mask, number, region.start, region.strength, levels.whole_level if two_maps else levels.level)
        if two_maps:
            paint(whole, number, region.start, region.strength, levels.whole_level)
    sizes = np.bincount(mask[mask > 0], minlength=len(regions) + 1)[1:]
    order = [index for index in np.argsort(-sizes, kind="stable") if sizes[index]]
    numbers = np.zeros(len(regions) + 1, np.uint8)
    numbers[[index + 1 for index in order]] = np.arange(1, len(order) + 1)
    # A region that lies between the voxels has no outline, and still decides the verdict.
    kept = [regions[index] for index in order] or list(regions[:1])
    return Outlines(kept, numbers[mask], numbers[np.where(mask, mask, whole)] if two_maps else None)
