"""Another tool's mask as a finding's outline, with the model's own finding as a second opinion."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage, special

from calfuse.calibration.scans import EDEMA_WEIGHT, MIN_CONFIDENCE
from calfuse.inference.description import Description
from calfuse.scans.masks.external import OUTLINED_BY_MASK
from calfuse.scans.masks.labels import Labels
from calfuse.scans.masks.mask import Mask
from calfuse.scans.masks.pairing import UNTYPED_TUMOR
from calfuse.scans.scan import Scan
from calfuse.studies.measuring.lesions import dice, number_lesions, with_sizes
from calfuse.studies.verdicts.finding import NONE_SEEN, POSSIBLE, TUMOR_SEEN, Candidate, Doubt, Finding, SecondOpinion
from calfuse.studies.verdicts.localize import with_place
from calfuse.studies.verdicts.regions import Region, central, nearest_indices, type_under
from calfuse.studies.verdicts.rule import Rule, sort_regions
from calfuse.studies.verdicts.verdict import RegionType, doubts_of_candidates, doubts_of_scan

# Where the model outlines the same lesion, the Dice under which the mask is disputed. scripts/second_opinion.py
# chooses it.
DISPUTED_BELOW = 0.4
_SEEN = 0.5


@dataclass(frozen=True, eq=False)
class ExternalMask:
    """`numbers` and `around` are the mask's outline and whole, by lesion. `tool` says whose it is."""

    mask: Mask
    numbers: np.ndarray
    around: np.ndarray
    measured: str
    tool: str

    @classmethod
    def of(cls, mask: Mask, scan: Scan, labels: Labels = (), tool: str = OUTLINED_BY_MASK) -> "ExternalMask":
        measured = labels if isinstance(labels, str) else " ".join(["values", *map(str, labels)]) if labels else ""
        return cls(mask, *number_lesions(mask.outline, mask.whole, scan.grid), measured, tool)


@dataclass(frozen=True)
class Overlay:
    """A mask against the model's lesions. `dice` is with those that it touches, and None if it touches none."""

    untouched: list[int]
    dice: float | None

    @classmethod
    def of(
        cls, outline: np.ndarray, whole: np.ndarray, own_cores: np.ndarray, own_whole: np.ndarray | None
    ) -> "Overlay":
        """A mask may be of the core or of the whole lesion, so the better fit counts."""
        own_whole = own_cores if own_whole is None else own_whole
        touched = np.setdiff1d(own_whole[whole], [0])
        untouched = np.setdiff1d(own_whole[own_whole > 0], touched).tolist()
        if not len(touched):
            return cls(untouched, None)
        pieces, near = ndimage.label(whole)[0], np.isin(own_whole, touched)
        same = np.isin(pieces, np.setdiff1d(pieces[near], [0]))
        theirs = near, near & (own_cores > 0)
        return cls(untouched, max(dice(one & same, own) for one in (outline, whole) for own in theirs))


def with_external_mask(own: Finding, given: ExternalMask, scan: Scan, description: Description, rule: Rule) -> Finding:
    """The mask says whether there is a tumor, and where. The model suggests a type for each lesion that it sees too."""
    scan, inference, mask = replace(scan, grid=own.grid), own.inference, given.mask
    whole = None if mask.whole is mask.outline else given.around
    drawn = given.numbers if given.numbers.any() else given.around
    own_regions = sort_regions(inference.regions, rule)[0]
    regions = [_region(drawn == number, own, own_regions) for number in range(1, drawn.max() + 1)]
    regions = [with_place(region, inference, description) for region in regions]
    types = [RegionType.of(region, description, rule) for region in regions]
    seen = [one for one in types if one.region.presence >= _SEEN]
    lesions = []
    for number, typed in enumerate(types[: given.numbers.max()], 1):
        typed = typed if typed in seen else replace(typed, name=UNTYPED_TUMOR, confidence=1)
        lesions.append(with_sizes(typed.lesion(number, given.measured), given.numbers, whole, scan))

    missed, disputes = _disputes(own, mask)
    outside = [one for one in own.candidates if not (one.voxel and mask.whole[one.voxel])]
    confirmed = len(seen) == len(regions) and not disputes
    finding = replace(
        own,
        doubts=(*(Doubt(text, affects_size=False) for text in disputes), *doubts_of_scan(scan, inference)),
        key_slice=lesions[0].key_slice if lesions else own.key_slice,
        lesions=lesions,
        leading=0,
        candidates=[replace(one, number=number) for number, one in enumerate(missed + outside, len(lesions) + 1)],
        mask=given.numbers,
        whole=whole,
        opinion=SecondOpinion(given.tool, _agreement(own, mask), bool(disputes), mask.parts, own.mask, confirmed),
    ).with_volumes()
    if not regions and own.presence == NONE_SEEN:
        return finding
    if not regions:
        return replace(finding, presence=POSSIBLE, type_confidence=None)

    finding = replace(finding, presence=TUMOR_SEEN, prediction=UNTYPED_TUMOR, type_confidence=None)
    if len(seen) < len(regions):
        unseen = f"{len(regions) - len(seen)} of the mask's {len(regions)} lesions" if seen else "a tumor in the mask"
        finding = finding.with_note(f"not confirmed: the model does not see {unseen}")
    doubts = [] if disputes else doubts_of_candidates(finding.candidates)
    for typed in seen[:1]:
        doubts += typed.doubts(scan, rule)
        finding = replace(finding, prediction=typed.name, type_confidence=typed.confidence)
        finding = replace(finding, tumor_probability=typed.region.presence, probabilities=typed.probabilities)
    return finding.with_doubts(*(replace(doubt, affects_size=False) for doubt in doubts))


def _region(inside: np.ndarray, own: Finding, seen: list[Region]) -> Region:
    """What the network saw under one lesion of the mask."""
    evidence = own.inference.evidence
    assert evidence is not None
    under, to_cells = np.zeros(evidence.map.shape, np.float32), np.linalg.inv(own.inference.from_cells)
    under[tuple(nearest_indices(to_cells, np.argwhere(inside), under.shape).T)] = 1
    strengths = {one: (under[one.start :][: len(one.strength)] * one.strength).max() for one in seen}
    touching = [one.presence for one, strength in strengths.items() if strength > one.strength.max() / 2]
    # Where no region lies, the map itself says how faint the place is.
    faint = min(float((under * special.expit(evidence.map)).max()), *(one.presence for one in seen), _SEEN / 2)
    presence = max(touching, default=faint)
    # The type is read where the network saw the lesion, if it did.
    strength = under * (special.expit(evidence.map if evidence.core is None else evidence.core) + EDEMA_WEIGHT)
    types = type_under(strength, evidence.types)
    return Region(0, under, None, types, thick=seen[0].thick, presence=max(presence, 1e-9))


def _disputes(own: Finding, mask: Mask) -> tuple[list[Candidate], list[str]]:
    """The model's lesions that the mask lacks, and its evidence against the mask. Seeing nothing is no evidence."""
    if own.mask is None:
        is_sure = own.presence == TUMOR_SEEN and own.tumor_probability >= MIN_CONFIDENCE
        return [], ["the mask is empty, and the model sees a tumor"] if is_sure and not mask.whole.any() else []
    overlay, missed = Overlay.of(mask.outline, mask.whole, own.mask, own.whole), []
    for number in overlay.untouched:
        lesion, voxels = own.lesions[number - 1], np.argwhere(own.mask == number)
        middle = tuple(central(voxels).tolist())
        missed.append(Candidate(0, lesion.presence, lesion.key_slice, middle, probably=lesion.prediction))
    sure = [one for one in missed if one.presence >= MIN_CONFIDENCE]
    disputes = [f"slice {one.key_slice} shows a lesion that the mask lacks" for one in sure[:1]]
    if overlay.dice is not None and overlay.dice < DISPUTED_BELOW:
        disputes.append(f"the model outlines the same lesion very differently, with a Dice of {overlay.dice:.2f}")
    return missed, disputes


def _agreement(own: Finding, mask: Mask) -> float:
    """The Dice with all of the model's cores or whole lesions, whichever fit better."""
    if own.mask is None:
        return float(mask.whole.any() == (own.presence == TUMOR_SEEN))
    outline = mask.outline if mask.outline.any() else mask.whole
    return max(dice(outline, one) for one in (own.mask, own.whole) if one is not None)
