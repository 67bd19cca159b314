"""The list of cases in a report."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from calfuse.inference.description import Description
from calfuse.inference.finding import POSSIBLE, TUMOR_SEEN, Candidate
from calfuse.locations import THIRD_PARTY
from calfuse.measuring.follow_up import Change
from calfuse.measuring.lesions import Lesion
from calfuse.report.follow_up import describe_change
from calfuse.report.page import Section
from calfuse.report.phrases import describe_place, describe_size, describe_verdict, flags_of
from calfuse.report.pictures import Gallery, image_name, short_path
from calfuse.report.viewer_files import save_picture
from calfuse.results.records import ScanResult, Unreadable
from calfuse.scans.files import atomic_file, write_text
from calfuse.scans.formats.sidecars import stem

# So many single slices get Grad-CAM.
_MAX_PICTURES = 100


def cases_section(
    scans: Sequence[ScanResult | Unreadable],
    description: Description,
    folder: Path,
    gallery: Gallery | None,
    changes: Sequence[Change] = (),
) -> Section | None:
    """With no `gallery`, the page has no picture, and names each case only by its row in its table."""
    named = gallery is not None
    cases = [
        _case(scan, f"Scan {number}", named, description)
        if isinstance(scan, ScanResult)
        else _unread_case(scan, f"Scan {number}", named)
        for number, scan in enumerate(scans, 1)
    ]
    if not cases:
        return None
    if gallery and any(case["volumes"] for case in cases):
        with atomic_file(folder / "cases" / "niivue.js") as file:
            file.write((THIRD_PARTY / "niivue.umd.js").read_bytes())
        write_text(folder / "cases" / "NOTICES.txt", (THIRD_PARTY / "NOTICES.txt").read_text(encoding="utf-8"))
    _link_visits(cases, scans, changes)
    cases.sort(key=_urgency)
    if gallery:
        _explain_singles([case for case in cases if case["picture"]], folder, gallery)
    viewer = {
        "cases": cases,
        "classes": description.classes,
        "absent": description.absent,
        "shown": gallery is not None,
        # A page that is served cannot tell from its address where its masks lie.
        "folder": f"{folder.absolute().as_posix()}/" if gallery else "",
        # Reviews are kept under this, so that they stay with this folder and this model.
        "store": hashlib.sha256(ascii((folder, description.identity())).encode()).hexdigest()[:16],
    }
    return Section("Cases", viewer=viewer)


def _spot(spot: Lesion | Candidate, scan: ScanResult, model: Description) -> dict[str, Any]:
    """A lesion's or a candidate's button."""
    if isinstance(spot, Candidate):
        parts = [f"possible {spot.presence:.0%}", f"slice {spot.key_slice}"]
    else:
        parts = [f"tumor {spot.presence:.1%}"] if model.absent in model.classes else []
        parts += [f"most like {spot.prediction}", describe_size(spot, bool(scan.verdict.opinion))]
        if spot.longest_diameter_mm is not None:
            parts.append(f"{spot.longest_diameter_mm:.0f} × {spot.perpendicular_diameter_mm:.0f} mm")
    return {"number": spot.number, "text": f"{spot.number}: {', '.join(filter(None, [*parts, describe_place(spot)]))}"}


def _case(scan: ScanResult, anonymous: str, named: bool, model: Description) -> dict[str, Any]:
    verdict, label = scan.verdict, scan.scores.get("label")
    spots: list[Lesion | Candidate] = [*verdict.lesions, *verdict.candidates]
    case: dict[str, Any] = {
        "id": scan.name,
        "patient": anonymous,
        "prediction": verdict.prediction,
        "presence": verdict.presence.replace("_", " "),
        "type": verdict.prediction if verdict.presence == TUMOR_SEEN else None,
        "verdict": describe_verdict(verdict, model),
        "outlined": bool(verdict.lesions),
        "flags": flags_of(verdict),
        "reason": scan.reason(named),
        "volumes": named and not scan.is_slice,
        "picture": named and scan.is_slice,
        "spots": [_spot(spot, scan, model) for spot in spots],
        "confidence": verdict.confidence,
        "tumor_probability": verdict.tumor_probability,
        "volume_ml": verdict.volume_ml,
        "label": label,
        "dice": scan.scores.get("dice"),
        "missed": bool(scan.scores.get("missed"))
        or (label not in (None, model.absent) and verdict.presence != TUMOR_SEEN),
        "wrong": _is_wrong(scan, model),
    }
    if named:
        patient = short_path(image_name(vars(scan))) if scan.is_slice else scan.patient or stem(Path(scan.path))
        series = scan.patient if scan.is_slice else scan.series
        case |= {"patient": patient, "series": series.removeprefix(patient).lstrip("_- "), "date": scan.date}
        case["source"] = {name: getattr(scan, name) for name in ("path", "patient", "slice", "frame", "mask")}
    return case


def _unread_case(scan: Unreadable, anonymous: str, named: bool) -> dict[str, Any]:
    case: dict[str, Any] = {
        "id": hashlib.sha256(ascii(scan.path if named else anonymous).encode()).hexdigest()[:12],
        "patient": short_path(scan.path) if named else anonymous,
        "presence": "not read",
        "verdict": "not read",
        "reason": scan.problem if named else scan.anonymous_problem,
        "spots": [],
        **dict.fromkeys(["confidence", "volumes", "picture", "label"]),
    }
    return case | {"source": {"path": scan.path}} if named else case


def _is_wrong(scan: ScanResult, model: Description) -> bool:
    """A missed or false lesion, or another class than the label's. A label of `tumor` fits any type."""
    if (label := scan.scores.get("label")) is None:
        return False
    fits = scan.verdict.prediction == label if label in model.classes else scan.verdict.presence == TUMOR_SEEN
    return bool(scan.scores.get("missed") or scan.scores.get("false") or not fits)


def _explain_singles(cases: list[dict[str, Any]], folder: Path, gallery: Gallery) -> None:
    """Each gets its picture's legend. A model that draws no outline gets Grad-CAM on the first ones."""
    for place, case in enumerate(cases):
        case["picture"] = gallery.legend if gallery.outlines or place < _MAX_PICTURES else "The slice, as it was read."
        if not gallery.outlines and place < _MAX_PICTURES:
            for card in gallery.explained(pd.DataFrame([case["source"]]).convert_dtypes(), str):
                save_picture(card.pictures[-1], folder / "key_slices" / f"{case['id']}-0.png")


def _urgency(case: dict[str, Any]) -> tuple[float, ...]:
    """Unread scans, then tumors by size, then possible ones and other doubtful cases."""
    if case["confidence"] is None:
        return (0,)
    if case["presence"] == TUMOR_SEEN:
        return 1, -(case["volume_ml"] or 0), -case["confidence"]
    return 2, case["presence"] != POSSIBLE, not case["flags"], case["confidence"]


def _link_visits(
    cases: list[dict[str, Any]], scans: Sequence[ScanResult | Unreadable], changes: Sequence[Change]
) -> None:
    """Each scan can be shown beside the visit before it, and a first visit beside the next."""
    first = {
        scan.study: case for case, scan in zip(cases[::-1], scans[::-1], strict=True) if isinstance(scan, ScanResult)
    }
    for change in changes:
        earlier, later = first[change.earlier_study], first[change.later_study]
        text, forth, back = (
            f"Between visits: {describe_change(change)}",
            change.motion.tolist(),
            np.linalg.inv(change.motion).tolist(),
        )
        later["visit"] = {
            "id": earlier["id"],
            "which": "Earlier",
            "text": text,
            "motion": back,
            "back": forth,
        }
        earlier.setdefault("visit", {"id": later["id"], "which": "Later", "text": text, "motion": forth, "back": back})
        if "date" in later:
            earlier["date"], later["date"] = change.earlier, change.later
