"""Another tool's mask as a finding's outline, with the model's own finding as a second opinion."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from nibabel.affines import apply_affine
from scipy import special

from calfuse.catalog.given_masks import GIVEN
from calfuse.inference.description import Description
from calfuse.inference.finding import NONE_SEEN, POSSIBLE, SEEN, Candidate, Finding, Lesion, SecondOpinion
from calfuse.inference.flags import doubts_of_others, doubts_of_scan, doubts_of_type, strangeness
from calfuse.inference.outlines import with_sizes
from calfuse.inference.regions import Region, find_regions, type_under
from calfuse.inference.rule import Rule
from calfuse.inference.sella import where_it_can_be
from calfuse.maps import REST_WEIGHT
from calfuse.measuring.pieces import dice, numbered
from calfuse.reading.labels import Labels
from calfuse.reading.masks import Mask
from calfuse.reading.scan import Scan

# The agreement under which a mask is disputed, where the model read three planes and where it read one.
# scripts/second_opinion.py chooses them.
DISPUTED_BELOW = {True: 0.75, False: 0.55}


@dataclass(frozen=True, eq=False)
class Given:
    """`numbers` and `around` are the mask's outline and whole, by lesion. `tool` says whose it is."""

    mask: Mask
    numbers: np.ndarray
    around: np.ndarray
    measured: str
    tool: str

    @classmethod
    def of(cls, mask: Mask, scan: Scan, labels: Labels = (), tool: str = GIVEN) -> "Given":
        measured = labels if isinstance(labels, str) else " ".join(["values", *map(str, labels)]) if labels else ""
        return cls(mask, *numbered(mask.outline, mask.whole, scan.grid), measured, tool)


def agreement(mask: np.ndarray, core: np.ndarray, whole: np.ndarray | None) -> float:
    """A mask may be of the core or of the whole lesion, so the outline that it fits better counts."""
    return max(dice(mask, own) for own in (core, whole) if own is not None)


def lacking(mask: np.ndarray, lesions: np.ndarray) -> list[int]:
    """The numbers of the lesions that the mask does not touch."""
    return np.setdiff1d(lesions[lesions > 0], lesions[mask]).tolist()


def with_given(own: Finding, given: Given, scan: Scan, description: Description, rule: Rule) -> Finding:
    """Whether there is a tumor, and where, is the mask's word. How likely that is, and its type, is the model's."""
    scan, inference, mask = replace(scan, grid=own.grid), own.inference, given.mask
    numbers, around = given.numbers, given.around
    whole, seen = None if mask.whole is mask.outline else around, find_regions(inference.evidence, rule)
    drawn = numbers if numbers.any() else around
    regions = [_region(drawn == number, own, seen) for number in range(1, drawn.max() + 1)]
    regions = [where_it_can_be(region, scan, inference, description) for region in regions]
    lesions = []
    for number, region in enumerate(regions[: numbers.max()], 1):
        confidence = region.presence * float(rule.trusted(region.types).max())
        lesion = Lesion(number, description.types[region.types.argmax()], confidence, region.presence, 0)
        lesions.append(with_sizes(replace(lesion, measured=given.measured), numbers, whole, scan))

    missed = _missed(own, mask.whole)
    outside = [one for one in own.candidates if not (one.voxel and mask.whole[one.voxel])]
    candidates = [replace(one, number=number) for number, one in enumerate(missed + outside, len(lesions) + 1)]
    opinion, disputes = _opinion(own, given, missed)
    doubts = disputes + doubts_of_scan(scan, inference)
    answer: dict[str, Any] = {
        "presence": POSSIBLE if candidates or own.presence != NONE_SEEN else NONE_SEEN,
        "type_confidence": None,
    }
    answer |= {"prediction": description.absent, "defer": own.defer or bool(doubts)}
    if regions:
        leading, trusted = regions[0], rule.trusted(regions[0].types)
        shares = dict(zip(description.types, (leading.presence * trusted).tolist(), strict=True))
        prediction = description.types[leading.types.argmax()]
        doubts += doubts_of_type(prediction, leading, scan, inference, rule) + doubts_of_others(outside)
        answer = {
            "presence": SEEN,
            "prediction": prediction,
            "tumor_probability": leading.presence,
            "probabilities": {name: shares.get(name, 1 - leading.presence) for name in description.classes},
            "type_confidence": float(trusted.max()),
            "defer": bool(doubts),
        }
    return replace(
        own,
        **answer,
        reasons=tuple(
            dict.fromkeys(filter(None, [strangeness(inference.flags, rule), *doubts, scan.metadata.warning]))
        ),
        key_slice=lesions[0].key_slice if lesions else own.key_slice,
        lesions=lesions,
        leading=0,
        candidates=candidates,
        mask=numbers,
        whole=whole,
        opinion=opinion,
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
    strength = under * (special.expit(evidence.map if evidence.core is None else evidence.core) + REST_WEIGHT)
    return Region(0.0, max(presence, 1e-9), 0, under, None, type_under(strength, evidence.types))


def _missed(own: Finding, mask: np.ndarray) -> list[Candidate]:
    """The model's lesions that the mask lacks."""
    missed, lesions = [], own.mask if own.whole is None else own.whole
    for number in lacking(mask, lesions) if lesions is not None else ():
        lesion, voxels = own.lesions[number - 1], np.argwhere(own.mask == number)
        middle = voxels[np.linalg.norm(voxels - voxels.mean(0), axis=1).argmin()]
        missed.append(Candidate(0, lesion.presence, lesion.key_slice, tuple(middle.tolist())))
    return missed


def _opinion(own: Finding, given: Given, missed: list[Candidate]) -> tuple[SecondOpinion, list[str]]:
    mask = given.mask
    disputes = [f"slice {missed[0].key_slice} shows a lesion that the mask lacks"] if missed else []
    if own.mask is None:
        agreed = float(mask.whole.any() == (own.presence == SEEN))
    else:
        agreed = agreement(mask.outline if mask.outline.any() else mask.whole, own.mask, own.whole)
    if not mask.whole.any():
        if own.presence != NONE_SEEN and not disputes:
            disputes.append(f"the mask is empty, and slice {own.key_slice} shows what may be a tumor")
    elif own.presence != SEEN:
        disputes.append("the model outlines no tumor")
    elif agreed < DISPUTED_BELOW[own.inference.evidence.voted]:
        disputes.append(f"the mask and the model's outline differ, with a Dice of {agreed:.2f}")
    return SecondOpinion(given.tool, agreed, bool(disputes), mask.parts, own.mask), disputes
