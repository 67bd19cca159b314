"""The third step of `judge`: the regions of the evidence that may be tumors. Pure functions of small arrays."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage, special

from calfuse.inference.rule import Rule

NOTHING = -20.0
# A spot this sure on a slice this thick would have been a tumor, had a second slice shown it.
_CLEAR, _THICK_MM = special.logit(0.9), 3.0
_MOST_REGIONS = 50


@dataclass(frozen=True)
class Evidence:
    """Logits on the cells of a stack's maps, by position: (K, h, w), and (K, types, h, w) for the type.

    `map` is the network's own. `tumor` is the same, moved to the height of each slice's calibrated answer. A network
    with no map has one cell for each slice.
    """

    map: np.ndarray
    tumor: np.ndarray
    types: np.ndarray
    thickness: float
    cell_ml: float


@dataclass(frozen=True)
class Region:
    """`strength` is the map's probability in the region's slices, from `start` on, and 0 outside the region."""

    score: float
    start: int
    strength: np.ndarray
    types: np.ndarray

    @property
    def key(self) -> int:
        """The position of the slice that shows most of it."""
        return self.start + int(self.strength.sum((1, 2)).argmax())


def find_regions(evidence: Evidence, rule: Rule) -> list[Region]:
    """Highest score first. There is always one, since even a scan with no tumor has its likeliest place."""
    joined = join_slices(evidence.tumor, evidence.thickness, rule.span)
    labels, count = ndimage.label(joined >= min(rule.edge, joined.max() - 1))
    peaks = ndimage.maximum(joined, labels, range(1, count + 1))
    boxes, regions = ndimage.find_objects(labels), []
    for number in np.argsort(peaks)[::-1][:_MOST_REGIONS]:
        slices = slice(max(0, boxes[number][0].start - 1), boxes[number][0].stop + 1)
        own = labels[slices] == number + 1
        around = ndimage.binary_dilation(own, np.ones((3, 3, 3))) & (own | (labels[slices] == 0))
        # With no span, a region ends where its outline does, and the cells around it say where between cells that is.
        strength = special.expit(evidence.map[slices]) * (own if rule.span else around)
        score = core_score(joined[slices][around], rule.core_ml / evidence.cell_ml)
        regions.append(Region(score, slices.start, strength, type_under(strength, evidence.types[slices])))
    return sorted(regions, key=lambda region: -region.score)


def join_slices(tumor: np.ndarray, thickness: float, span: float) -> np.ndarray:
    """What holds at each place through most of `span` millimetres, moving by a cell at most from slice to slice."""
    if not span:
        return tumor
    reach = max(1, round((span / thickness - 1) / 2))
    window = min(2 * reach + 1, len(tumor) - 1 + len(tumor) % 2)
    return ndimage.median_filter(
        ndimage.maximum_filter(tumor, (1, 3, 3)), (window, 1, 1), mode="constant", cval=NOTHING
    )


def core_score(logits: np.ndarray, cells: float) -> float:
    """The logit that so many cells reach."""
    ranked = np.append(np.sort(logits)[::-1], min(logits.min(), 0) - 1)
    return float(np.interp(cells - 1, np.arange(len(ranked)), ranked))


def type_under(strength: np.ndarray, types: np.ndarray) -> np.ndarray:
    """Each slice's probabilities of the types under the region, averaged by how much of it the slice shows."""
    weights = strength.sum((1, 2), float) + 1e-30
    logits = np.einsum("khw,kthw->kt", strength, types) / weights[:, None]
    return weights @ special.softmax(logits.astype(float), 1) / weights.sum()


def lone_spot(evidence: Evidence) -> int | None:
    """The position of a thick slice that shows a clear tumor, for a scan in which no region counts."""
    peaks = evidence.tumor.max((1, 2))
    return int(peaks.argmax()) if evidence.thickness >= _THICK_MM and peaks.max() >= _CLEAR else None
