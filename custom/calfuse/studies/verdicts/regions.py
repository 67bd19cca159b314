"""The regions of the evidence that may be tumors. Pure functions of small arrays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from nibabel.affines import apply_affine
from numpy.typing import ArrayLike
from scipy import ndimage, special

from calfuse.calibration.scans import EDEMA_WEIGHT

NOTHING = -20.0
# A spot this sure on one thick slice is never cleared.
_CLEAR, _THICK_MM = special.logit(0.9), 3.0
# A region of the map ends at even odds. One that never gets there ends at this logit.
_FAINT = -3.0
# A smaller core stays part of the lesion in whose edema it lies.
_OWN_CORE_ML = 0.5
# A mask numbers its lesions in 8 bits.
_MAX_REGIONS = 255


@dataclass(frozen=True)
class Evidence:
    """Logits on the cells of a stack's maps, by position: (K, h, w), and (K, types, h, w) for the type.

    `map` is the network's own, and `core` its second if it draws two. `tumor` is `map`, moved to the height of each
    slice's calibrated answer. All are means over the views, and `views` has each view's `map`. A network with no map
    has one cell for each slice.
    """

    map: np.ndarray
    tumor: np.ndarray
    types: np.ndarray
    thickness: float
    cell_ml: float
    core: np.ndarray | None
    views: np.ndarray


@dataclass(frozen=True, eq=False)
class Region:
    """`strength` and `core` are the maps' probabilities in the region's slices, from `start` on, and 0 outside it."""

    start: int
    strength: np.ndarray
    core: np.ndarray | None
    types: np.ndarray
    # Its highest logit, and that in each view. If the scan is not `thick`, also in the other planes that were read.
    peak: float = 0.0
    views: tuple[float, ...] = ()
    other_planes: tuple[float, ...] = ()
    thick: bool = True
    volume_ml: float = 1.0
    # None where that cannot be told.
    at_sella: bool | None = None
    may_be_gland: bool = False
    # The probability that it is a tumor, from the rule.
    presence: float = 0.0

    @property
    def key(self) -> int:
        """The position of the slice that shows most of it."""
        return self.start + int(self.strength.sum((1, 2)).argmax())

    @property
    def has_map(self) -> bool:
        return self.strength[0].size > 1

    @property
    def has_core(self) -> bool:
        return self.core is not None and self.core.max() >= 0.5

    @property
    def cells(self) -> np.ndarray:
        """The indices of its stronger part, the strongest first."""
        values = self.core if self.core is not None and self.has_core else self.strength
        inside = values >= values.max() / 2
        return (np.argwhere(inside) + [self.start, 0, 0])[np.argsort(-values[inside], kind="stable")]


def regions_of_map(evidence: Evidence) -> Iterator[Region]:
    """For a network that outlines. There is always one, since even a scan with no tumor has its likeliest place."""
    for slices, own in _pieces(evidence.map, _pieces_of_map(evidence)):
        views = evidence.views[:, slices][:, own].max(1)
        # Where nothing stands out, the likeliest place may be as wide as the head, which is no evidence.
        volume_ml = min(own.sum() * evidence.cell_ml, np.inf if views.mean() >= _FAINT else 1)
        region = _region(evidence, slices, ndimage.maximum_filter(own, 3))
        yield replace(region, peak=float(views.mean()), views=tuple(views.tolist()), volume_ml=volume_ml)


def regions_of_slices(evidence: Evidence, edge: float, span: float, core_ml: float) -> Iterator[Region]:
    """For any other network: where the slices' own answers reach the logit `edge` through `span` millimetres."""
    logits = join_slices(evidence.tumor, evidence.thickness, span)
    # A rule that asks for size would clear a small tumor, so a slice that shows one plainly counts as a view.
    clear = (evidence.tumor >= _CLEAR) & (not span or evidence.thickness >= _THICK_MM)
    labels = ndimage.label((logits >= min(edge, logits.max() - 1)) | clear)[0]
    for slices, own in _pieces(logits, labels):
        around = ndimage.maximum_filter(own, 3) & (own | (labels[slices] == 0))
        peak = core_score(logits[slices][around], core_ml / evidence.cell_ml)
        # With no span, a region ends where its outline does, and the cells around it say where between cells that is.
        region = _region(evidence, slices, own if span else around)
        yield replace(region, peak=peak, views=(float(evidence.tumor[slices][own & clear[slices]].max(initial=peak)),))


def _pieces(logits: np.ndarray, labels: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """The highest first: each piece's slices, with one more on either side, and its cells in those."""
    boxes = ndimage.find_objects(labels)
    peaks = ndimage.maximum(logits[labels > 0], labels[labels > 0], range(1, len(boxes) + 1))
    for index in np.argsort(peaks)[::-1][:_MAX_REGIONS]:
        slices = slice(max(0, boxes[index][0].start - 1), boxes[index][0].stop + 1)
        yield slices, labels[slices] == index + 1


def _region(evidence: Evidence, slices: slice, inside: np.ndarray) -> Region:
    strength = special.expit(evidence.map[slices]) * inside
    core = None if evidence.core is None else special.expit(evidence.core[slices]) * inside
    types = type_under(strength if core is None else core + EDEMA_WEIGHT * strength, evidence.types[slices])
    return Region(slices.start, strength, core, types)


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
    nearby = ndimage.maximum_filter(tumor, (1, 3, 3))
    return ndimage.median_filter(nearby, (window, 1, 1), mode="constant", cval=NOTHING)


def core_score(logits: np.ndarray, cells: float) -> float:
    """The logit that so many cells reach."""
    ranked = np.append(np.sort(logits)[::-1], min(logits.min(), 0) - 1)
    return float(np.interp(cells - 1, np.arange(len(ranked)), ranked))


def type_under(strength: np.ndarray, types: np.ndarray) -> np.ndarray:
    """Each slice's probabilities of the types under the region, averaged by how much of it the slice shows."""
    weights = strength.sum((1, 2), float) + 1e-30
    logits = np.einsum("khw,kthw->kt", strength, types) / weights[:, None]
    return weights @ special.softmax(logits.astype(float), 1) / weights.sum()


def nearest_indices(affine: np.ndarray, indices: ArrayLike, shape: Sequence[int]) -> np.ndarray:
    """Where `affine` takes these indices, within an array of that shape."""
    return np.rint(apply_affine(affine, indices)).astype(int).clip(0, np.subtract(shape, 1))


def central(places: np.ndarray) -> np.ndarray:
    """The one that lies nearest to the middle of them all."""
    return places[np.linalg.norm(places - places.mean(0), axis=1).round(6).argmin()]
