"""Which of a study's series a model should judge, from their headers alone."""

import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from calfuse.datasets.entries import Entry
from calfuse.datasets.studies import Study, Volume, sort_entries
from calfuse.errors import CalfuseError
from calfuse.reading.kinds import NOT_SCANS, T1, Contrast, family
from calfuse.reading.orientation import PLANES

logger = logging.getLogger(__name__)

# A brain's width, length and height, and how far it may reach below the top of a study's field, in millimetres.
_BRAIN, _REACH = (140, 170, 130), 200
# A series that covers less than this share of what another does is only a part.
_PART = 0.6


@dataclass(frozen=True)
class Choice:
    """`judged` has the best first. It holds several where the headers cannot settle which would show a tumor."""

    judged: list[Volume]
    passed_over: dict[Volume, str]


def choose(volumes: Sequence[Volume], wanted: str = "auto", known: Collection[str] | None = None) -> Choice:
    """`wanted` is `auto`, `all`, or text to look for in the names. The model was made for the `known` kinds."""
    if wanted != "auto":
        lacking = [one for one in volumes if wanted != "all" and not _is_named(one, wanted)]
        return Choice(
            [one for one in volumes if one not in lacking], dict.fromkeys(lacking, f"its name lacks {wanted!r}")
        )
    reasons = {one: f"it is a {one.series.about.kind}" for one in volumes if one.series.about.kind in NOT_SCANS}
    scans = [one for one in volumes if one not in reasons]
    if not scans:
        return Choice([], reasons)
    cover = _coverage(scans)
    scans.sort(key=lambda one: (*_standing(one, known), -round(cover[one], 1), _detail(one)))
    best, judged = scans[0], _candidates(scans, cover, known)
    return Choice(judged, reasons | {one: _reason(one, best, cover) for one in scans if one not in judged})


def check_wanted(studies: Sequence[Study], wanted: str) -> None:
    volumes = [volume for study in studies for volume in study.volumes]
    if wanted not in ("auto", "all") and volumes and not any(_is_named(volume, wanted) for volume in volumes):
        names = list(dict.fromkeys(volume.series.about.series for volume in volumes))
        raise CalfuseError(f"No series matches {wanted!r}. There are: {', '.join(names[:20])}.")


def chosen_entries(entries: Sequence[Entry], wanted: str, known: Collection[str] | None = None) -> list[Entry]:
    """For fitting a model: the entries, less the series that `predict` would pass over."""
    studies = [] if wanted == "all" else [one for one in sort_entries(entries) if isinstance(one, Study)]
    check_wanted(studies, wanted)
    choices = [choose(study.volumes, wanted, known) for study in studies]
    passed = {(one.entry.files, one.entry.frame): one for choice in choices for one in choice.passed_over}
    if passed:
        used, left = ({one.series.about.kind or "unknown kind" for one in part} for part in _parts(choices))
        message = "Using each study's %s, and leaving out %d other series (%s). --series all uses every one."
        logger.info(message, " or ".join(sorted(used)), len(passed), ", ".join(sorted(left)))
    return [entry for entry in entries if entry.slice is not None or (entry.files, entry.frame) not in passed]


def _parts(choices: Sequence[Choice]) -> tuple[list[Volume], list[Volume]]:
    return [v for one in choices for v in one.judged], [v for one in choices for v in one.passed_over]


def _is_named(volume: Volume, text: str) -> bool:
    return text.casefold() in volume.series.about.series.casefold()


def _standing(volume: Volume, known: Collection[str] | None) -> tuple[bool, bool, int, int, bool]:
    """Lower is better: the head, a kind that the model knows, T1 before an unknown kind, contrast, and raw data."""
    about = volume.series.about
    kind = family(about.kind)
    order = [T1, ""].index(kind) if kind in (T1, "") else 2
    contrast = -about.contrast if kind == T1 else 0
    return about.elsewhere, bool(known) and kind not in (known or ()), order, contrast, _is_derived(volume)


def _is_derived(volume: Volume) -> bool:
    return "derivatives" in volume.entry.path.parts


def _coverage(volumes: Sequence[Volume]) -> dict[Volume, float]:
    """The share of a brain that each field of view could hold. A DICOM study's series also share their positions."""
    extents, tops = {}, {}
    for volume in volumes:
        grid = volume.series.grid
        extents[volume] = [float((grid.steps * grid.shape)[grid.cut(plane).acquired or 0]) for plane in PLANES]
        tops[volume] = grid.corners[:, 2].mean() + extents[volume][2] / 2
    for volume, extent in extents.items():
        if volume.series.dicom:
            extent[2] = max(0, min(extent[2], _REACH - (max(tops.values()) - tops[volume])))
    return {one: math.prod(min(1, a / b) for a, b in zip(extents[one], _BRAIN, strict=True)) for one in volumes}


def _detail(volume: Volume) -> tuple[float, bool]:
    grid = volume.series.grid
    return round(grid.thickness), grid.plane != "axial"


def _candidates(ranked: list[Volume], cover: dict[Volume, float], known: Collection[str] | None) -> list[Volume]:
    """The best; its equals, if nothing says which has contrast; and one of the whole brain, if it shows only a part."""
    best, about = ranked[0], ranked[0].series.about
    alike = [one for one in ranked if _standing(one, known)[:3] == _standing(best, known)[:3]]
    judged = [best]
    # An agent in the header settles it only if the scanner has not filled it in for the whole study.
    by_agent = about.contrast == Contrast.AGENT and Contrast.UNKNOWN not in {v.series.about.contrast for v in alike}
    if family(about.kind) in (T1, "") and (about.contrast == Contrast.UNKNOWN or by_agent):
        equals = [one for one in alike if _standing(one, known) == _standing(best, known)]
        judged = [one for one in equals if cover[one] >= _PART * cover[best]]
    widest = max(alike, key=cover.__getitem__)
    return [*judged, widest] if cover[best] < _PART * cover[widest] else judged


def _reason(volume: Volume, best: Volume, cover: dict[Volume, float]) -> str:
    about, preferred = volume.series.about, best.series.about
    if about.elsewhere and not preferred.elsewhere:
        return "it shows another part of the body"
    if about.kind != preferred.kind:
        return f"it is {about.kind or 'of an unknown kind'}, and {preferred.kind or 'another series'} was preferred"
    if family(about.kind) == T1 and about.contrast < preferred.contrast:
        denied = about.contrast == Contrast.DENIED
        return "it was taken without contrast" if denied else "another series states its contrast more plainly"
    if _is_derived(volume) and not _is_derived(best):
        return "it is derived from another scan"
    if round(cover[volume], 1) < round(cover[best], 1):
        return "it covers less of the brain"
    if _detail(volume) > _detail(best):
        return "another series has thinner slices, or is axial"
    return "an equal series comes first"
