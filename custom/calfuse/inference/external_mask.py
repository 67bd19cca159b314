"""Another tool's mask as a finding's outline, with the model's own finding as a second opinion."""

from dataclasses import dataclass, replace

import numpy as np
from nibabel.affines import apply_affine
from scipy import special

from calfuse.calibration.tumor_types import EDEMA_WEIGHT
from calfuse.inference.description import Description
from calfuse.inference.finding import NONE_SEEN, POSSIBLE, TUMOR_SEEN, Candidate, Doubt, Finding, SecondOpinion
from calfuse.inference.localize import exclude_pituitary_outside_sella
from calfuse.inference.regions import Region, find_regions, type_under
from calfuse.inference.rule import Rule
from calfuse.inference.verdict import (
    RegionType,
    doubts_of_candidates,
    doubts_of_scan,
    doubts_of_type,
)
from calfuse.measuring.lesions import Lesion, dice, number_lesions, with_sizes
from calfuse.scans.masks.external import OUTLINED_BY_MASK
from calfuse.scans.masks.labels import Labels
from calfuse.scans.masks.mask import Mask
from calfuse.scans.scan import Scan

# The agreement under which a mask is disputed, where the model read three planes and where it read one.
# scripts/second_opinion.py chooses them.
DISPUTED_BELOW = {True: 0.75, False: 0.55}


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


def agreement(mask: np.ndarray, core: np.ndarray, whole: np.ndarray | None) -> float:
    """A mask may be of the core or of the whole lesion, so the outline that it fits better counts."""
    return max(dice(mask, own) for own in (core, whole) if own is not None)


def lesions_outside(mask: np.ndarray, lesions: np.ndarray) -> list[int]:
    """The numbers of the lesions that the mask does not touch."""
    return np.setdiff1d(lesions[lesions > 0], lesions[mask]).tolist()


def with_external_mask(own: Finding, given: ExternalMask, scan: Scan, description: Description, rule: Rule) -> Finding:
    """The mask says whether there is a tumor, and where. The model says how likely that is, and suggests its type."""
    scan, inference, mask = replace(scan, grid=own.grid), own.inference, given.mask
    whole = None if mask.whole is mask.outline else given.around
    drawn = given.numbers if given.numbers.any() else given.around
    seen = find_regions(inference.evidence, rule)
    regions = [_region(drawn == number, own, seen) for number in range(1, drawn.max() + 1)]
    regions = [exclude_pituitary_outside_sella(region, scan, inference, description) for region in regions]
    lesions = []
    for number, region in enumerate(regions[: given.numbers.max()], 1):
        typed = RegionType.of(region, description, rule.typing)
        lesion = Lesion(number, typed.name, region.presence * typed.confidence, region.presence, 0)
        lesions.append(with_sizes(replace(lesion, measured=given.measured), given.numbers, whole, scan))

    missed = _missed(own, mask.whole)
    outside = [one for one in own.candidates if not (one.voxel and mask.whole[one.voxel])]
    opinion, disputes = _opinion(own, given, missed)
    finding = replace(
        own,
        doubts=(*(Doubt(text, affects_size=False) for text in disputes), *doubts_of_scan(scan, inference)),
        key_slice=lesions[0].key_slice if lesions else own.key_slice,
        lesions=lesions,
        leading=0,
        candidates=[replace(one, number=number) for number, one in enumerate(missed + outside, len(lesions) + 1)],
        mask=given.numbers,
        whole=whole,
        opinion=opinion,
    ).with_volumes()
    if not regions:
        presence = NONE_SEEN if own.presence == NONE_SEEN else POSSIBLE
        return replace(finding, presence=presence, prediction=description.absent, type_confidence=None)

    typed = RegionType.of(regions[0], description, rule.typing)
    doubts = doubts_of_type(typed.name, regions[0], scan, inference, rule.typing) + doubts_of_candidates(outside)
    return replace(
        finding.with_doubts(*(replace(doubt, affects_size=False) for doubt in doubts)),
        presence=TUMOR_SEEN,
        prediction=typed.name,
        tumor_probability=regions[0].presence,
        probabilities=typed.probabilities,
        type_confidence=typed.confidence,
    )


def _region(inside: np.ndarray, own: Finding, seen: list[Region]) -> Region:
    """What the network saw under one lesion of the mask."""
    evidence = own.inference.evidence
    cells = np.rint(apply_affine(np.linalg.inv(own.inference.from_cells), np.argwhere(inside))).astype(int)
    under = np.zeros(evidence.map.shape, np.float32)
    under[tuple(cells.clip(0, np.array(under.shape) - 1).T)] = 1
    touching = [one for one in seen if (under[one.start :][: len(one.strength)] * one.strength).any()]
    presence = max((one.presence for one in touching), default=min(one.presence for one in seen))
    # The type is read where the network saw the lesion, if it did.
    strength = under * (special.expit(evidence.map if evidence.core is None else evidence.core) + EDEMA_WEIGHT)
    return Region(0.0, max(presence, 1e-9), 0, under, None, type_under(strength, evidence.types))


def _missed(own: Finding, mask: np.ndarray) -> list[Candidate]:
    """The model's lesions that the mask lacks."""
    missed, lesions = [], own.mask if own.whole is None else own.whole
    for number in lesions_outside(mask, lesions) if lesions is not None else ():
        lesion, voxels = own.lesions[number - 1], np.argwhere(own.mask == number)
        middle = voxels[np.linalg.norm(voxels - voxels.mean(0), axis=1).argmin()]
        missed.append(Candidate(0, lesion.presence, lesion.key_slice, tuple(middle.tolist())))
    return missed


def _opinion(own: Finding, given: ExternalMask, missed: list[Candidate]) -> tuple[SecondOpinion, list[str]]:
    mask = given.mask
    disputes = [f"slice {missed[0].key_slice} shows a lesion that the mask lacks"] if missed else []
    if own.mask is None:
        agreed = float(mask.whole.any() == (own.presence == TUMOR_SEEN))
    else:
        agreed = agreement(mask.outline if mask.outline.any() else mask.whole, own.mask, own.whole)
    if not mask.whole.any():
        if own.presence != NONE_SEEN and not disputes:
            disputes.append(f"the mask is empty, and slice {own.key_slice} shows what may be a tumor")
    elif own.presence != TUMOR_SEEN:
        disputes.append("the model outlines no tumor")
    elif agreed < DISPUTED_BELOW[own.inference.evidence.voted]:
        disputes.append(f"the mask and the model's outline differ, with a Dice of {agreed:.2f}")
    return SecondOpinion(given.tool, agreed, bool(disputes), mask.parts, own.mask), disputes
