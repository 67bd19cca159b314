"""The list of cases in a report."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from calfuse.calibration.scans import UNNAMED
from calfuse.inference.description import Description
from calfuse.report.page import Page, Section, render
from calfuse.report.phrases import sentence
from calfuse.report.pictures import Gallery, image_name, short_path
from calfuse.scans.formats.sidecars import stem
from calfuse.scans.masks.pairing import UNTYPED_TUMOR
from calfuse.studies.measuring.follow_up import FollowUp
from calfuse.studies.measuring.lesions import Lesion
from calfuse.studies.pages.follow_up import describe_change
from calfuse.studies.pages.viewer_files import save_picture
from calfuse.studies.results.records import ScanResult, Unreadable
from calfuse.studies.verdicts.finding import (
    NONE_SEEN,
    POSSIBLE,
    TUMOR_SEEN,
    UNSTATED,
    Candidate,
    Verdict,
    describe_place,
    describe_type,
)

# So many single slices get Grad-CAM.
_MAX_PICTURES = 100


def cases_section(
    page: Page, scans: Sequence[ScanResult | Unreadable], description: Description, followed: FollowUp | None = None
) -> Section | None:
    """With no gallery, it names each case only by its row in its table."""
    folder, gallery, named = page.folder, page.gallery, page.gallery is not None
    if not scans:
        return None
    cases = [_case(scan, f"Scan {number}", named, description) for number, scan in enumerate(scans, 1)]
    if followed:
        _link_visits(cases, scans, followed)
    cases.sort(key=_urgency)
    if gallery:
        _explain_singles([case for case in cases if case["picture"]], folder, gallery)
    viewer = {
        "cases": cases,
        "verdicts": [[name, name.replace("_", " ")] for name in description.classes] + [[UNNAMED, "other tumor"]],
        "labelled": any(case["label"] for case in cases),
        "absent": description.absent,
        "shown": gallery is not None,
        # A page that is served cannot tell from its address where its masks lie.
        "folder": f"{folder.absolute().as_posix()}/" if gallery else "",
        # Reviews are kept under this, so that they stay with this folder and this model.
        "store": hashlib.sha256(ascii((folder, description.identity())).encode()).hexdigest()[:16],
    }
    return Section("Cases", html=render(Path(__file__).with_name("viewer") / "cases.html", viewer=viewer))


def _spot(spot: Lesion | Candidate, scan: ScanResult, model: Description) -> dict[str, Any]:
    """A lesion's or a candidate's button. A lesion that is followed through visits goes by its track's number."""
    shown_as = scan.tracks.get(spot.number, spot.number)
    if isinstance(spot, Candidate):
        name, parts = "Candidate", [describe_place(spot), f"slice {spot.key_slice}", f"probability {spot.presence:.0%}"]
        parts.append(spot.probably and f"perhaps {spot.probably}")
    else:
        name = f"Lesion {shown_as}"
        parts = [describe_place(spot), describe_size(spot, bool(scan.verdict.opinion))]
        if spot.longest_diameter_mm is not None:
            parts.append(f"{spot.longest_diameter_mm:.0f} × {spot.perpendicular_diameter_mm:.0f} mm")
        if len(scan.verdict.lesions) > 1:
            parts += [f"probability {spot.presence:.0%}"] if model.absent in model.classes else []
            parts.append(describe_type(spot.prediction))
    name += " (false positive)" if spot.number in scan.false_lesions else ""
    text = f"{name}: {', '.join(filter(None, parts))}".removesuffix(": ")
    return {"number": spot.number, "shown_as": shown_as, "is_candidate": isinstance(spot, Candidate), "text": text}


def _missed_spot(place: int, volume_ml: float, scan: ScanResult) -> dict[str, Any]:
    size = f": {format_ml(volume_ml)}" if scan.scores.get("reference_ml") else ""
    return {"number": -place, "text": f"Missed lesion of the reference{size}"}


def _case(scan: ScanResult | Unreadable, anonymous: str, named: bool, model: Description) -> dict[str, Any]:
    """`summary` is its line in the list, and `lines` are its findings."""
    if isinstance(scan, Unreadable):
        return _unread_case(scan, anonymous, named)
    verdict, label, dice = scan.verdict, scan.scores.get("label"), scan.scores.get("dice")
    spots: list[Lesion | Candidate] = [*verdict.lesions, *verdict.candidates]
    summary = [verdict.presence.replace("_", " ") or verdict.prediction]
    if verdict.presence == TUMOR_SEEN:
        summary += [verdict.prediction] if verdict.prediction != UNTYPED_TUMOR else []
        summary += [describe_place(lesion) for lesion in verdict.lesions[verdict.leading :][:1]]
        summary += [format_ml(verdict.volume_ml)] if verdict.volume_ml else []
    scored = "" if dice is None else f"Dice {dice:.2f}"
    lines = [describe_verdict(verdict), ": ".join(filter(None, [", ".join(verdict.flags), scan.reason(named)]))]
    lines += [", ".join(filter(None, [f"the reference is {label}", scored]))] if label else []
    case: dict[str, Any] = {
        "id": scan.name,
        "patient": anonymous,
        "summary": ", ".join(filter(None, [*summary, scored, *verdict.flags])),
        "lines": [sentence(line) for line in lines if line],
        "prediction": verdict.prediction,
        "presence": verdict.presence,
        "flags": bool(verdict.flags),
        "volumes": named and not scan.is_slice,
        "picture": named and scan.is_slice,
        "spots": [_spot(spot, scan, model) for spot in spots]
        + [_missed_spot(place, size, scan) for place, size in enumerate(scan.missed_ml, 1)],
        "confidence": 1 - verdict.tumor_probability if verdict.presence == POSSIBLE else verdict.confidence,
        "volume_ml": verdict.volume_ml,
        "label": label,
        "dice": dice,
        "missed": bool(scan.scores.get("missed"))
        or (label not in (None, model.absent) and verdict.presence in (POSSIBLE, NONE_SEEN)),
        "wrong": _is_wrong(scan, model),
    }
    if named:
        patient = short_path(image_name(vars(scan))) if scan.is_slice else scan.patient or stem(Path(scan.path))
        series = scan.patient if scan.is_slice else scan.series
        case |= {"patient": patient, "series": series, "date": scan.date or scan.session}
        # What a review exports. Where there is a label, the mask is the reference and never the model's.
        mask = scan.reference_mask if label else scan.mask if verdict.lesions else ""
        case["source"] = {name: getattr(scan, name) for name in ("path", "patient", "slice", "frame")}
        case["source"] |= {"mask": mask, "mask_labels": scan.reference_labels}
    return case


def _unread_case(scan: Unreadable, anonymous: str, named: bool) -> dict[str, Any]:
    case: dict[str, Any] = {
        "id": hashlib.sha256(ascii(scan.path if named else anonymous).encode()).hexdigest()[:12],
        "patient": short_path(scan.path) if named else anonymous,
        "summary": "not read",
        "lines": [sentence(f"it {scan.problem if named else scan.anonymous_problem}")],
        "spots": [],
        **dict.fromkeys(["confidence", "volumes", "picture", "label"]),
    }
    return case | {"source": {"path": scan.path}} if named else case


def _is_wrong(scan: ScanResult, model: Description) -> bool:
    """A missed or false lesion, or another class than the label's. A label of `tumor` fits any type."""
    if (label := scan.scores.get("label")) is None:
        return False
    is_called = scan.verdict.presence == TUMOR_SEEN
    fits = scan.verdict.prediction == label if label in model.types else is_called == (label != model.absent)
    return bool(scan.scores.get("missed") or scan.scores.get("false") or not fits)


def _explain_singles(cases: list[dict[str, Any]], folder: Path, gallery: Gallery) -> None:
    """Each gets its picture's legend. A model that draws no outline gets Grad-CAM on the first ones."""
    for place, case in enumerate(cases):
        is_marked = not gallery.shows_attention or place < _MAX_PICTURES
        case["picture"] = (is_marked and gallery.legend) or "The slice, as it was read."
        if gallery.shows_attention and place < _MAX_PICTURES:
            for card in gallery.explained(pd.DataFrame([case["source"]]).convert_dtypes(), str):
                save_picture(card.pictures[-1], folder / "key_slices" / f"{case['id']}-0.png")


def _urgency(case: dict[str, Any]) -> tuple[float, ...]:
    """Unread scans, then tumors by size, then possible ones and other doubtful cases."""
    if case["confidence"] is None:
        return (0,)
    if case["presence"] == TUMOR_SEEN:
        return 1, -(case["volume_ml"] or 0), -case["confidence"]
    return 2, case["presence"] != POSSIBLE, not case["flags"], case["confidence"]


def _link_visits(cases: list[dict[str, Any]], scans: Sequence[ScanResult | Unreadable], followed: FollowUp) -> None:
    """Each scan can be shown beside the visit before it or the baseline, and a first visit beside the next."""
    first = {case["id"]: case for case in cases}
    first |= {scan.study: first[scan.name] for scan in scans[::-1] if isinstance(scan, ScanResult)}
    for change in followed.changes:
        earlier, later = first[change.earlier_study], first[change.later_study]
        text, back = f"Between visits: {describe_change(change)}.", np.linalg.inv(change.motion)
        later["visit"] = {"id": earlier["id"], "which": "Earlier", "text": text, "motion": back.tolist()}
        earlier.setdefault("visit", {"id": later["id"], "which": "Later", "motion": change.motion.tolist()})
        if (before := earlier.get("baseline", earlier["visit"]))["which"] != "Later":
            later["baseline"] = {"id": before["id"], "which": "Baseline", "motion": (before["motion"] @ back).tolist()}
    for point in followed.tracks:
        if not point.lesion:  # It has no button, and would otherwise look cured.
            first[point.study]["lines"].append(f"Lesion {point.track}: {point.reason}.")


def describe_verdict(verdict: Verdict) -> str:
    """A scan's presence, and then its type."""
    if verdict.presence == UNSTATED:
        return f"{verdict.prediction} ({verdict.confidence:.1%})"
    probability = f"{verdict.tumor_probability:.1%}"
    typed = [] if verdict.prediction == UNTYPED_TUMOR else [describe_type(verdict.prediction, verdict.type_confidence)]
    if verdict.opinion and verdict.presence == TUMOR_SEEN:
        agreement = [f"Dice with the model's outline {verdict.opinion.agreement:.2f}"] if typed else []
        return ", ".join(["tumor in the mask", *typed, *agreement])
    if verdict.presence == TUMOR_SEEN:
        return ", ".join([f"tumor ({probability})", *typed])
    seen = f"possible tumor ({probability})"
    if verdict.presence != POSSIBLE:
        seen = f"no tumor seen (probability of one {probability})"
    return f"the mask is empty; {seen}" if verdict.opinion else seen


def describe_size(sized: Verdict | Lesion, is_external: bool) -> str:
    """A scan's or a lesion's millilitres, and what they are of."""
    if sized.volume_ml is None:
        return ""
    size = format_ml(sized.volume_ml)
    whole = f", {'whole lesion' if is_external else 'with edema'} {format_ml(sized.whole_ml)}" if sized.whole_ml else ""
    if sized.measured == "whole":
        return f"whole lesion {size}" + ("" if is_external else ", with no core")
    if sized.measured in ("core", "enhancing"):
        return f"{sized.measured} {size}{whole}"
    return size + {"": "", "mixed": ", partly with no core"}.get(sized.measured, f" of {sized.measured}") + whole


def format_ml(volume_ml: float) -> str:
    return f"{volume_ml:.{2 if volume_ml < 10 else 1}f} ml"
