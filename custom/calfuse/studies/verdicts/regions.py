"""The regions of the evidence that may be tumors. Pure functions of small arrays."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage, special

from calfuse.calibration.tumor_types import EDEMA_WEIGHT
from calfuse.studies.verdicts.rule import Rule

NOTHING = -20.0
# A spot this sure is never cleared, however little of it there is.
_CLEAR, _THICK_MM = special.logit(0.9), 3.0
# A region of the map ends at even odds. One that never gets there ends at this logit.
_FAINT = -3.0
# A smaller core stays part of the lesion in whose edema it lies.
_OWN_CORE_ML = 0.5
_MAX_REGIONS = 50


@dataclass(frozen=True)
class Evidence:
    """Logits on the cells of a stack's maps, by position: (K, h, w), and (K, types, h, w) for the type.

    `map` is the network's own, and `core` its second if it draws two. `tumor` is `map`, moved to the height of each
    slice's calibrated answer. A network with no map has one cell for each slice. For a scan that was read in three
    planes, `confirmations` has the other two's peak logits, by the centre of each likely region.
    """

    map: np.ndarray
    tumor: np.ndarray
    types: np.ndarray
    thickness: float
    cell_ml: float
    core: np.ndarray | None = None
    confirmations: dict[tuple[int, ...], list[float]] | None = None

    @property
    def voted(self) -> bool:
        return self.confirmations is not None


@dataclass(frozen=True, eq=False)
class Region:
    """`strength` and `core` are the maps' probabilities in the region's slices, from `start` on, and 0 outside it."""

    score: float
    presence: float
    start: int
    strength: np.ndarray
    core: np.ndarray | None
    types: np.ndarray

    @property
    def key(self) -> int:
        """The position of the slice that shows most of it."""
        return self.start + int(self.strength.sum((1, 2)).argmax())

    @property
    def has_core(self) -> bool:
        return self.core is not None and self.core.max() >= 0.5

    @property
    def cells(self) -> np.ndarray:
        """The indices of its stronger part, the strongest first."""
        values = self.core if self.core is not None and self.has_core else self.strength
        inside = values >= values.max() / 2
        return (np.argwhere(inside) + [self.start, 0, 0])[np.argsort(-values[inside], kind="stable")]

    @property
    def centre(self) -> tuple[int, ...]:
        """The index of the strong cell that lies nearest to the middle of them all."""
        cells = self.cells
        return tuple(cells[np.linalg.norm(cells - cells.mean(0), axis=1).argmin()].tolist())


def find_regions(evidence: Evidence, rule: Rule) -> list[Region]:
    """Highest score first. There is always one, since even a scan with no tumor has its likeliest place."""
    find = _regions_by_peak if rule.scoring.by_peak else _regions_by_slices
    return sorted(find(evidence, rule), key=lambda region: -region.score)


def weak_regions(regions: list[Region], evidence: Evidence, rule: Rule) -> list[Region]:
    """Those that are too weak to outline, and too strong to clear."""
    weak = [one for one in regions if rule.detection.possible_above <= one.presence < 0.5]
    if rule.scoring.by_peak or weak or regions[0].presence >= 0.5:
        return weak
    return [replace(one, presence=regions[0].presence) for one in _clear_spots(evidence, rule)]


def _regions_by_peak(evidence: Evidence, rule: Rule) -> Iterator[Region]:
    """For a network that outlines: each piece of its map, scored by its peak."""
    labels = _pieces_of_map(evidence)
    for number, score, slices in _highest_pieces(evidence.map, labels):
        own = labels[slices] == number
        if not evidence.voted:
            # Where nothing stands out, the likeliest place may be as wide as the head, which is no evidence.
            volume_ml = min(own.sum() * evidence.cell_ml, np.inf if score >= _FAINT else 1)
            score += rule.scoring.size_weight * np.log(volume_ml)
        score = _voted(score, evidence, labels, number)
        yield _region(evidence, rule, slices, ndimage.maximum_filter(own, 3), score)


def _regions_by_slices(evidence: Evidence, rule: Rule) -> Iterator[Region]:
    """For any other network: where the slices' own answers hold through `span` millimetres, or over `core_ml`."""
    scoring = rule.scoring
    logits = join_slices(evidence.tumor, evidence.thickness, scoring.span)
    edge = max(rule.detection.threshold, 0) - 1 if scoring.span else special.logit(rule.outlining.level)
    labels = ndimage.label(logits >= min(edge, logits.max() - 1))[0]
    for number, _, slices in _highest_pieces(logits, labels):
        own = labels[slices] == number
        around = ndimage.maximum_filter(own, 3) & (own | (labels[slices] == 0))
        score = _voted(core_score(logits[slices][around], scoring.core_ml / evidence.cell_ml), evidence, labels, number)
        # With no span, a region ends where its outline does, and the cells around it say where between cells that is.
        yield _region(evidence, rule, slices, own if scoring.span else around, score)


def _clear_spots(evidence: Evidence, rule: Rule) -> list[Region]:
    """A rule that asks for size would clear a small tumor, however plainly the network saw it."""
    if rule.scoring.span and evidence.thickness < _THICK_MM:
        return []
    seen = evidence.tumor if rule.scoring.span else np.maximum(evidence.map, evidence.tumor)
    spots = find_regions(replace(evidence, map=seen), Rule.of(by_peak=True, threshold=_CLEAR))
    return [one for one in spots if one.presence >= 0.5]


def _highest_pieces(logits: np.ndarray, labels: np.ndarray) -> Iterator[tuple[int, float, slice]]:
    """Each piece's number, its peak, and its slices with one more on either side."""
    boxes = ndimage.find_objects(labels)
    peaks = ndimage.maximum(logits[labels > 0], labels[labels > 0], range(1, len(boxes) + 1))
    for index in np.argsort(peaks)[::-1][:_MAX_REGIONS]:
        yield index + 1, peaks[index], slice(max(0, boxes[index][0].start - 1), boxes[index][0].stop + 1)


def _voted(score: float, evidence: Evidence, labels: np.ndarray, number: int) -> float:
    """The mean of a piece's score and its peaks in the other planes, if those were read."""
    confirmed = (peaks for centre, peaks in (evidence.confirmations or {}).items() if labels[centre] == number)
    return float(np.mean([score, *next(confirmed, [])]))


def _region(evidence: Evidence, rule: Rule, slices: slice, inside: np.ndarray, score: float) -> Region:
    strength = special.expit(evidence.map[slices]) * inside
    core = None if evidence.core is None else special.expit(evidence.core[slices]) * inside
    types = type_under(strength if core is None else core + EDEMA_WEIGHT * strength, evidence.types[slices])
    return Region(score, rule.detection.probability(score, evidence.voted), slices.start, strength, core, types)


def _pieces_of_map(evidence: Evidence) -> np.ndarray:
    """Numbered from 1. Two clear cores in one field of edema are two lesions, and each takes what is nearer to it."""
    labels, count = ndimage.label(evidence.map >= 0)
    for number, box in enumerate(ndimage.find_objects(labels) if evidence.core is not None else (), 1):
        assert evidence.core is not None
        core = np.where(labels[box] == number, evidence.core[box], NOTHING)
        cores = ndimage.label(core >= 0)[0]
        clear = np.unique(cores[core >= _CLEAR])
        if len(clear := clear[np.bincount(cores[core >= 0])[clear] * evidence.cell_ml >= _OWN_CORE_ML]) > 1:
            width = np.sqrt(1000 * evidence.cell_ml / evidence.thickness)
            steps = (evidence.thickness, width, width)
            nearest = cores[tuple(ndimage.distance_transform_edt(~np.isin(cores, clear), steps, False, True))]
            for other in clear[1:]:
                count += 1
                labels[box][(labels[box] == number) & (nearest == other)] = count
    faint = ndimage.label(evidence.map >= min(_FAINT, evidence.map.max() - 1))[0]
    # A faint piece that holds no likely one is a region of its own.
    alone = np.setdiff1d(np.arange(1, faint.max() + 1), faint[labels > 0])
    numbers = np.zeros(faint.max() + 1, int)
    numbers[alone] = np.arange(count + 1, count + 1 + len(alone))
    return labels + numbers[faint]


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
