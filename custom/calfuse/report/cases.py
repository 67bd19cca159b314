"""The list of cases in a report, and the files behind its viewer.

Each scan's voxels lie in a script of their own under cases/, which a page opened from disk can load on demand.
"""

import base64
import gzip
import hashlib
import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import pandas as pd
from nibabel.affines import apply_affine
from PIL import Image

from calfuse.files import atomic_file, write_text
from calfuse.inference.description import Description
from calfuse.inference.finding import POSSIBLE, SEEN, Candidate, Lesion
from calfuse.inference.studies import Case
from calfuse.locations import in_package
from calfuse.measuring.coarse import places_of
from calfuse.preprocessing.head import Survey, finite
from calfuse.reading.scan import Scan
from calfuse.reading.side_files import stem
from calfuse.report.changes import Change
from calfuse.report.page import Section
from calfuse.report.phrases import size_of, verdict, without_names
from calfuse.report.pictures import Gallery, image_name, key_slice, short
from calfuse.results.rows import Row, Rows

# The viewer's copy of a scan has at most so many voxels a side. So many single slices get Grad-CAM.
_MOST_VOXELS, _MOST_PICTURES = 320, 100


def write_pictures(case: Case, folder: Path) -> list[str]:
    """A key slice for each lesion and candidate, or else one, and the viewer's copy of a scan. Returns their names."""
    scan, finding = case.scan, case.finding
    spots: list[Lesion | Candidate] = [*finding.lesions, *finding.candidates] if scan.grid.depth > 1 else []
    keys = {spot.number: spot.key_slice for spot in spots} or {0: finding.key_slice}
    names = [f"key_slices/{case.name}-{number}.png" for number in keys]
    for name, (number, key) in zip(names, keys.items(), strict=True):
        _save(key_slice(scan, finding, key, number), folder / name)
    if scan.grid.depth == 1:
        return names
    overlays = {"whole": finding.whole, "outline": finding.mask, "reference": case.reference}
    content = {
        "scan": _encoded(_in_8_bits(scan), scan),
        "overlays": {
            name: _encoded(_reduced(mask, scan) > 0, scan)
            for name, mask in overlays.items()
            if mask is not None and mask.any()
        },
        "centres": {number: _centre(case, number, key) for number, key in keys.items()},
        "fromStack": (scan.grid.affine @ scan.grid.from_stack).tolist(),
        "toStack": np.linalg.inv(scan.grid.affine @ scan.grid.from_stack).tolist(),
        "numbers": [source and source.number for source in scan.sources],
        "placed": scan.grid.placed,
    }
    write_text(folder / "cases" / f"{case.name}.js", f"caseLoaded({json.dumps(case.name)}, {json.dumps(content)});\n")
    return [*names, f"cases/{case.name}.js"]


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
            file.write(in_package("nilearn", "_assets/js/niivue.umd.js").read_bytes())
    _link_visits(cases, rows.scans, changes)
    cases.sort(key=_urgency)
    if gallery:
        _explain_singles([case for case in cases if case["picture"]], folder, gallery)
    viewer = {
        "cases": cases,
        "classes": description.classes,
        "absent": description.absent,
        "shown": gallery is not None,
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
        "flags": ", ".join(flag for flag in ("defer", "unfamiliar") if row.get(flag)),
        "reason": (row.get("reason") or "") if named else without_names(row.get("reason") or ""),
        "volumes": named and "name" in row and not single,
        "picture": named and single,
        **{name: row.get(name) for name in ("confidence", "tumor_probability", "volume_ml", "label", "dice")},
    }
    if named:
        file = short(image_name(row))
        patient = row.get("patient") or (stem(Path(row["path"])) if case["volumes"] else file)
        series = row["series"] if case["volumes"] else file
        case |= {"patient": patient, "series": series.removeprefix(patient).lstrip("_- "), "date": row.get("date")}
        case["source"] = {name: row.get(name) for name in ("path", "patient", "slice", "frame", "mask")}
    return case


def _explain_singles(cases: list[dict[str, Any]], folder: Path, gallery: Gallery) -> None:
    """Each gets its picture's legend. A model that draws no outline gets Grad-CAM on the first ones."""
    for place, case in enumerate(cases):
        case["picture"] = gallery.legend if gallery.outlines or place < _MOST_PICTURES else "The slice, as it was read."
        if not gallery.outlines and place < _MOST_PICTURES:
            for card in gallery.explained(pd.DataFrame([case["source"]]).convert_dtypes(), str):
                _save(card.pictures[-1], folder / "key_slices" / f"{case['id']}-0.png")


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
        text = f"Between visits: {change.summary}"
        later["visit"] = {
            "id": earlier["id"],
            "which": "Earlier",
            "text": text,
            "motion": np.linalg.inv(change.motion).tolist(),
        }
        earlier.setdefault(
            "visit", {"id": later["id"], "which": "Later", "text": text, "motion": change.motion.tolist()}
        )
        if "date" in later:
            earlier["date"], later["date"] = change.earlier, change.later


def _centre(case: Case, number: int, key: int) -> list[float]:
    """In millimetres: the lesion's voxel nearest its middle on its key slice, or with no lesion that slice's middle."""
    scan, marked = case.scan, np.zeros(case.scan.grid.shape, bool)
    if voxel := next((one.voxel for one in case.finding.candidates if one.number == number), ()):
        return apply_affine(scan.grid.affine, voxel).round(2).tolist()
    inside = scan.by_number(case.finding.mask)[key] == number if number and case.finding.mask is not None else None
    scan.by_number(marked)[key][...] = inside if inside is not None and inside.any() else True
    places = places_of(marked, scan.grid, 10**6)
    return places[np.linalg.norm(places - places.mean(0), axis=1).argmin()].round(2).tolist()


def _every(scan: Scan) -> np.ndarray:
    return -(-np.array(scan.grid.shape) // _MOST_VOXELS)


def _reduced(values: np.ndarray, scan: Scan) -> np.ndarray:
    return values[tuple(slice(None, None, step) for step in _every(scan))]


def _in_8_bits(scan: Scan) -> np.ndarray:
    low, high = Survey(list(scan.slices.values())).window(99.9)
    return ((finite(_reduced(scan.voxels, scan)) - low) * (255 / (high - low))).clip(0, 255)


def _encoded(values: np.ndarray, scan: Scan) -> str:
    image = nibabel.Nifti1Image(values.astype(np.uint8), scan.grid.affine @ np.diag([*_every(scan), 1]))
    image.header.set_intent("label" if values.dtype == bool else "none")
    return base64.b64encode(gzip.compress(image.to_bytes(), 1, mtime=0)).decode()


def _save(picture: Image.Image, path: Path) -> None:
    with atomic_file(path) as file:
        picture.save(file, "PNG", compress_level=3)
