"""Which of a study's series to judge, from their headers alone. One is passed over only on evidence."""

import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from calfuse.errors import CalfuseError
from calfuse.scans.catalog.entries import Entry
from calfuse.scans.catalog.studies import Acquisition, Study, find_studies
from calfuse.scans.grid import PLANES
from calfuse.scans.sequences import NOT_MRI, NOT_SCANS, T1, Contrast, base_sequence

logger = logging.getLogger(__name__)

# A brain's width, length and height, and how far it may reach below the top of a study's field, in millimetres.
_BRAIN, _REACH = (140, 170, 130), 200
# A series that covers less than this share of what another does is only a part.
_PART = 0.6
TABLE_SAYS_SO = "the table says so"


@dataclass(frozen=True)
class SeriesSelection:
    """`judged` has every series that could be the contrast T1, the likeliest first. The others have their reasons."""

    judged: list[Acquisition]
    passed_over: dict[Acquisition, str]


def select_series(
    acquisitions: Sequence[Acquisition], wanted: str = "auto", known: Collection[str] | None = None
) -> SeriesSelection:
    """`wanted` is `auto`, `all`, a sequence, or a part of a name. The model was made for the `known` sequences."""
    reasons = {one: reason for one in acquisitions if (reason := _ruled_out(one, wanted, known))}
    if wanted != "auto":
        return SeriesSelection([one for one in acquisitions if one not in reasons], reasons)
    own_choice, refused = _likeliest(acquisitions, reasons, known), _refused_by_table(acquisitions)
    return _likeliest(acquisitions, refused | reasons, known) if refused.keys() & own_choice.judged else own_choice


def _likeliest(
    acquisitions: Sequence[Acquisition], reasons: dict[Acquisition, str], known: Collection[str] | None
) -> SeriesSelection:
    scans = [one for one in acquisitions if one not in reasons]
    if len(scans) < 2:
        return SeriesSelection(scans, reasons)
    cover = _coverage(scans)
    scans.sort(key=lambda one: (_standing(one, known), _contrast_rank(one), -round(cover[one], 1), _detail(one)))
    if any(one.entry.forced for one in scans):
        unwanted = {one: "the table chooses another" for one in scans if not one.entry.stated.judged}
        return SeriesSelection([one for one in scans if one not in unwanted], reasons | unwanted)
    best = scans[0]
    alike = [one for one in scans if _standing(one, known) == _standing(best, known)]
    if base_sequence(best.sequence) in (T1, "", *(known or ())):
        judged = [one for one in alike if not _lacks_contrast(one, best)]
    else:
        judged = [best]
    if max(map(cover.__getitem__, judged)) < _PART * cover[widest := max(alike, key=cover.__getitem__)]:
        judged.append(widest)
    return SeriesSelection(judged, reasons | {one: _reason(one, best) for one in scans if one not in judged})


def check_series_setting(studies: Sequence[Study], wanted: str) -> None:
    scans = [one for study in studies if not study.is_slice for one in study.acquisitions if one.series]
    if wanted not in ("auto", "all") and scans and not any(_is_named(one, wanted) for one in scans):
        names = list(dict.fromkeys(one.name for one in scans))
        raise CalfuseError(f"No series matches {wanted!r}. There are: {', '.join(names[:20])}.")


def selected_entries(entries: Sequence[Entry], wanted: str, known: Collection[str] | None = None) -> list[Entry]:
    """For training: of each study the likeliest series, and its equals if no name says which has contrast."""
    studies = [] if wanted == "all" else find_studies([entry for entry in entries if entry.slice is None])
    check_series_setting(studies, wanted)
    used, left = list[Acquisition](), list[Acquisition]()
    for study in (study for study in studies if not study.is_slice):
        judged = select_series(study.acquisitions, wanted, known).judged
        own = [one for one in judged if wanted != "auto" or one.entry.forced or _is_as_likely(one, judged[0])]
        used += own
        left += [one for one in study.acquisitions if one not in own]
    if left:
        sequences = (sorted({one.sequence or "unknown sequence" for one in part}) for part in (used, left))
        message = "Using each study's %s, and leaving out %d other series (%s). --series all uses every one."
        logger.info(message, " or ".join(next(sequences)), len(left), ", ".join(next(sequences)))
    passed = {(one.entry.files, one.entry.frame) for one in left}
    return [entry for entry in entries if entry.slice is not None or (entry.files, entry.frame) not in passed]


def is_never_judged(sequence: str, known: Collection[str] | None) -> bool:
    """Unless the user asks. With None, there is no model yet, and one may be trained on any modality."""
    return sequence in NOT_SCANS or (sequence in NOT_MRI and known is not None and sequence not in known)


def _refused_by_table(acquisitions: Sequence[Acquisition]) -> dict[Acquisition, str]:
    """A table's `judged` cells are final. Only a corrected sequence, with no such cell changed, reopens the choice."""
    cells_changed = any(one.entry.forced or one.entry.exclusion == TABLE_SAYS_SO for one in acquisitions)
    if any(one.is_corrected for one in acquisitions) and not cells_changed:
        return {}
    return {one: TABLE_SAYS_SO for one in acquisitions if one.entry.stated.judged is False}


def _ruled_out(one: Acquisition, wanted: str, known: Collection[str] | None) -> str:
    """A sequence that is only guessed rules nothing out. Such a file is judged if its study has nothing better."""
    if one.entry.exclusion or one.entry.forced or wanted == "all":
        return one.entry.exclusion
    if wanted != "auto" and one.series and not one.is_slice:
        return "" if _is_named(one, wanted) else f"neither its name nor its sequence is {wanted!r}"
    is_certain = not one.identity.sequence.guessed
    return describe_sequence(one.sequence) if is_certain and is_never_judged(one.sequence, known) else ""


def describe_sequence(sequence: str) -> str:
    return f"it is {'' if sequence.startswith('another') else 'a '}{sequence}"


def _is_named(one: Acquisition, text: str) -> bool:
    return text.casefold() in one.name.casefold() or text.casefold() == one.sequence.casefold()


def _standing(one: Acquisition, known: Collection[str] | None) -> tuple[bool, ...]:
    """False is better: a scan, of the head, and of a sequence that is or may be the model's."""
    sequence, elsewhere = base_sequence(one.sequence), bool(one.series and one.series.metadata.elsewhere)
    preferred = known if known and T1 not in known else [T1]
    is_foreign = bool(known and sequence) and sequence not in (known or ())
    return sequence in NOT_SCANS, elsewhere, sequence not in ("", *preferred), is_foreign


def _contrast_rank(one: Acquisition) -> tuple[int, bool]:
    """Lower is better. A T1 goes before a series of unknown sequence that says as much of its contrast."""
    return -one.identity.contrast if base_sequence(one.sequence) in (T1, "") else -Contrast.STATED - 1, not one.sequence


def _is_as_likely(one: Acquisition, best: Acquisition) -> bool:
    unsettled = base_sequence(best.sequence) in (T1, "") and Contrast.DENIED < best.identity.contrast < Contrast.AFTER
    return one is best or (unsettled and _contrast_rank(one) == _contrast_rank(best))


def _lacks_contrast(one: Acquisition, best: Acquisition) -> bool:
    """Whether it is a T1 with no sign of contrast, beside a T1 with more. In a file's name, "post" may mean surgery."""
    own, other = one.identity.contrast, best.identity.contrast
    if other == Contrast.AFTER and one.identity.study.guessed and best.identity.sequence.guessed:
        return False
    return one.sequence == T1 and base_sequence(best.sequence) == T1 and own < min(other, Contrast.AGENT)


def _coverage(scans: Sequence[Acquisition]) -> dict[Acquisition, float]:
    """The share of a brain that each field of view could hold. A DICOM study's series also share their positions."""
    grids = {one: one.series.grid for one in scans if one.series}
    extents = {
        one: [float((grid.steps * grid.shape)[grid.cut(plane).acquired or 0]) for plane in PLANES]
        for one, grid in grids.items()
    }
    tops = {one: grid.corners[:, 2].mean() + extents[one][2] / 2 for one, grid in grids.items()}
    for one, extent in extents.items():
        if one.series and one.series.dicom:
            extent[2] = max(0, min(extent[2], _REACH - (max(tops.values()) - tops[one])))
    shares = {one: math.prod(min(1, a / b) for a, b in zip(extents[one], _BRAIN, strict=True)) for one in grids}
    return dict.fromkeys(scans, 0.0) | shares


def _detail(one: Acquisition) -> tuple[float, bool]:
    return (round(one.series.grid.thickness), one.series.grid.plane != "axial") if one.series else (math.inf, True)


def _reason(one: Acquisition, best: Acquisition) -> str:
    if one.sequence in NOT_SCANS:
        return describe_sequence(one.sequence)
    if one.series and one.series.metadata.elsewhere:
        return "it shows another part of the body"
    if one.sequence != best.sequence:
        own = one.sequence or "of an unknown sequence"
        return f"it is {own}, and {best.sequence or 'another series'} was preferred"
    return "it was taken without contrast" if one.sequence == T1 else "another series of its sequence was preferred"
