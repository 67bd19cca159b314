"""The list of cases in a report."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from calfuse.files import atomic_file, write_text
from calfuse.inference.description import Description
from calfuse.inference.finding import POSSIBLE, SEEN
from calfuse.locations import THIRD_PARTY
from calfuse.reading.side_files import stem
from calfuse.report.case_files import save_picture
from calfuse.report.changes import Change
from calfuse.report.page import Section
from calfuse.report.phrases import FLAGS, size_of, verdict
from calfuse.report.pictures import Gallery, image_name, short
from calfuse.results.rows import Row, Rows

# So many single slices get Grad-CAM.
_MOST_PICTURES = 100


def cases_section(
    rows: Rows, description: Description, folder: Path, gallery: Gallery | None, changes: Sequence[Change] = ()
) -> Section | None:
    """With no `gallery`, the page has no picture, and names each case only by its row in its table."""
    spots = defaultdict(list)
    for row in [*rows.lesions, *rows.candidates]:
        spots[row["study"], row["path"], row["series"]].append(_spot(row, description))
    cases = [
        _case(row, f"Scan {number}", gallery is not None, description)
        | {"spots": spots[row.get("study"), row["path"], row.get("series")]}
        for number, row in enumerate(rows.scans, 1)
    ]
    if not cases:
        return None
    if gallery and any(case["volumes"] for case in cases):
        with atomic_file(folder / "cases" / "niivue.js") as file:
            file.write((THIRD_PARTY / "niivue.umd.js").read_bytes())
        write_text(folder / "cases" / "NOTICES.txt", (THIRD_PARTY / "NOTICES.txt").read_text(encoding="utf-8"))
    _link_visits(cases, rows.scans, changes)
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


def _spot(row: Row, model: Description) -> dict[str, Any]:
    """A lesion's or a candidate's button."""
    place = f"{row.get('side') or ''} {row.get('region') or ''}".strip()
    if "candidate" in row:
        parts = [f"possible {row['tumor_probability']:.0%}", f"slice {row['key_slice']}", place]
    else:
        longest, across = (row.get(f"{name}_diameter_mm") for name in ("longest", "perpendicular"))
        sure = (
            f"tumor {row['tumor_probability']:.1%}"
            if row.get("tumor_probability") and model.absent in model.classes
            else ""
        )
        size = "" if longest is None else f"{longest:.0f} × {across:.0f} mm"
        parts = [sure, f"most like {row['prediction']}", size_of(row), size, place]
    number = row.get("lesion") or row["candidate"]
    return {"number": number, "text": f"{number}: {', '.join(filter(None, parts))}"}


def _case(row: Row, anonymous: str, named: bool, model: Description) -> dict[str, Any]:
    single = bool(row.get("_single"))
    case: dict[str, Any] = {
        "id": row.get("name") or hashlib.sha256(ascii(row["path"] if named else anonymous).encode()).hexdigest()[:12],
        "patient": anonymous,
        "prediction": row.get("prediction"),
        "presence": row.get("presence", "not read").replace("_", " "),
        "type": row["prediction"] if row.get("presence") == SEEN else None,
        "verdict": verdict(row, model) if "presence" in row else "not read",
        "outlined": bool(row.get("lesions")),
        "flags": ", ".join(flag for flag in FLAGS if row.get(flag)),
        "reason": (row.get("reason") or "") if named else row.get("_reason", ""),
        "volumes": named and "name" in row and not single,
        "picture": named and single,
        **{name: row.get(name) for name in ("confidence", "tumor_probability", "volume_ml", "label", "dice")},
        "missed": bool(row.get("missed")) or (row.get("label") not in (None, model.absent) and row["presence"] != SEEN),
        "wrong": _is_wrong(row, model),
    }
    if named:
        file = short(image_name(row))
        patient = (row.get("patient") or stem(Path(row["path"]))) if case["volumes"] else file
        series = row["series"] if case["volumes"] else row.get("patient") or ""
        case |= {"patient": patient, "series": series.removeprefix(patient).lstrip("_- "), "date": row.get("date")}
        case["source"] = {name: row.get(name) for name in ("path", "patient", "slice", "frame", "mask")}
    return case


def _is_wrong(row: Row, model: Description) -> bool:
    """A missed or false lesion, or another class than the label's. A label of `tumor` fits any type."""
    if "label" not in row:
        return False
    fits = row["prediction"] == row["label"] if row["label"] in model.classes else row["presence"] == SEEN
    return bool(row.get("missed") or row.get("false") or not fits)


def _explain_singles(cases: list[dict[str, Any]], folder: Path, gallery: Gallery) -> None:
    """Each gets its picture's legend. A model that draws no outline gets Grad-CAM on the first ones."""
    for place, case in enumerate(cases):
        case["picture"] = gallery.legend if gallery.outlines or place < _MOST_PICTURES else "The slice, as it was read."
        if not gallery.outlines and place < _MOST_PICTURES:
            for card in gallery.explained(pd.DataFrame([case["source"]]).convert_dtypes(), str):
                save_picture(card.pictures[-1], folder / "key_slices" / f"{case['id']}-0.png")


def _urgency(case: dict[str, Any]) -> tuple[float, ...]:
    """Unread scans, then tumors by size, then possible ones and other doubtful cases."""
    if case["confidence"] is None:
        return (0,)
    if case["presence"] == SEEN:
        return 1, -(case["volume_ml"] or 0), -case["confidence"]
    return 2, case["presence"] != POSSIBLE, not case["flags"], case["confidence"]


def _link_visits(cases: list[dict[str, Any]], scans: Sequence[Row], changes: Sequence[Change]) -> None:
    """Each scan can be shown beside the visit before it, and a first visit beside the next."""
    first = {row["study"]: case for case, row in reversed(list(zip(cases, scans, strict=False))) if "study" in row}
    for change in changes:
        earlier, later = first[change.earlier_study], first[change.later_study]
        text, forth, back = (
            f"Between visits: {change.summary}",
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
