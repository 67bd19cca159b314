"""Regions as masks on the scan's own grid."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from calfuse.scans.preprocessing.pipeline import onto_box
from calfuse.studies.verdicts.infer import Inference
from calfuse.studies.verdicts.regions import Region
from calfuse.studies.verdicts.rule import Rule

# The guided filter's box, and its regularisation for a scan that is divided by its median.
_BOX_MM, _REGULARISATION = 7, 0.01


@dataclass(frozen=True)
class Outlines:
    """`regions` are in the order of their numbers in the masks, which is by size. One map gives no `whole`."""

    regions: list[Region]
    mask: np.ndarray
    whole: np.ndarray | None


def draw_outlines(regions: Sequence[Region], inference: Inference, size: int, rule: Rule) -> Outlines:
    """The mask holds each lesion's core, or all of it where it has none."""
    view, two_maps = inference.view, inference.regions[0].core is not None
    mask, whole = (np.zeros(view.shape, np.uint8) for _ in range(2))

    def paint(target: np.ndarray, number: int, start: int, cells: np.ndarray, level: float) -> None:
        positions, stack = slice(start, start + len(cells)), view.stack(target)
        values, box = onto_box(cells / (cells.max() + 1e-30), inference.affines[positions], size, stack.shape[1:])
        if inference.guide is not None and values.any():
            steps = np.array([view.thickness, *view.spacing])
            values = guided_filter(values, view.stack(inference.guide)[positions, *box], steps)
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
