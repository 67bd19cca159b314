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
from PIL import Image

from calfuse.files import atomic_file, write_text
from calfuse.inference.answering import Case
from calfuse.inference.description import Description
from calfuse.inference.tables import Row, Rows
from calfuse.locations import in_package
from calfuse.measuring.coarse import places_of
from calfuse.reading.scan import Scan
from calfuse.reading.side_files import stem
from calfuse.report.changes import Change
from calfuse.report.page import Section
from calfuse.report.pictures import Gallery, image_name, key_slice, short
from calfuse.report.wording import without_names
from calfuse.transforms.head import Survey, finite

# The viewer's copy of a scan has at most so many voxels a side. Single slices past the second count get no picture.
_MOST_VOXELS, _MOST_PICTURES = 320, 100
_MOST_SINGLES = 5000
_LESION = [
    "lesion",
    "prediction",
    "confidence",
    "volume_ml",
    "longest_diameter_mm",
    "perpendicular_diameter_mm",
    "side",
    "region",
]


def write_pictures(case: Case, folder: Path, reference: np.ndarray | None = None) -> None:
    """The viewer's copy of the scan, and a key slice for each lesion, or one for a scan that has none."""
    scan, finding = case.scan, case.finding
    keys = {lesion.number: lesion.key_slice for lesion in finding.lesions} or {0: finding.key_slice}
    for number, key in keys.items():
        outline = finding.mask == number if number and finding.mask is not None else None
        _save(key_slice(scan, outline, key), folder / "key_slices" / f"{case.name}-{number}.png")
    overlays = {"outline": finding.mask, "reference": reference}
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


def cases_section(
    rows: Rows, about: Description, folder: Path, gallery: Gallery | None, changes: Sequence[Change] = ()
) -> Section | None:
    """With no `gallery`, the page has no picture, and names each case only by its row in its table."""
    lesions = defaultdict(list)
    for row in rows.lesions:
        lesions[row["study"], row["path"], row["series"]].append({name: row.get(name) for name in _LESION})
    cases = [
        _case(row, f"Scan {number}", gallery is not None)
        | {"lesions": lesions[row.get("study"), row["path"], row.get("series")]}
        for number, row in enumerate(rows.scans, 1)
    ]
    cases += _singles(rows, about.absent, folder, gallery)
    if not cases:
        return None
    if gallery and any(case["volumes"] for case in cases):
        with atomic_file(folder / "cases" / "niivue.js") as file:
            file.write(in_package("nilearn", "_assets/js/niivue.umd.js").read_bytes())
    _link_visits(cases, rows.scans, changes)
    viewer = {
        "cases": sorted(cases, key=lambda case: _urgency(case, about.absent)),
        "classes": about.classes,
        "absent": about.absent,
        "shown": gallery is not None,
        # Reviews are kept under this, so that they stay with this folder and this model.
        "store": hashlib.sha256(ascii((folder, about.identity())).encode()).hexdigest()[:16],
    }
    more = f" The first {_MOST_SINGLES:,} single slices are listed." if len(rows.single_slices) > _MOST_SINGLES else ""
    return Section("Cases", more.strip(), viewer=viewer)


def _case(row: Row, anonymous: str, named: bool) -> dict[str, Any]:
    case: dict[str, Any] = {
        "id": row.get("name")
        or hashlib.sha256(ascii(image_name(row) if named else anonymous).encode()).hexdigest()[:12],
        "patient": anonymous,
        "prediction": row.get("prediction") or "not read",
        "flags": ", ".join(flag for flag in ("defer", "unfamiliar") if row.get(flag)),
        "reason": (row.get("reason") or "") if named else without_names(row.get("reason") or ""),
        "volumes": named and "name" in row,
        "lesions": [],
        **{name: row.get(name) for name in ("confidence", "volume_ml", "label", "dice")},
    }
    if named:
        patient = row.get("patient") or (stem(Path(row["path"])) if "name" in row else short(image_name(row)))
        series = (row.get("series") or "") if "name" in row else short(image_name(row))
        case |= {"patient": patient, "series": series.removeprefix(patient).lstrip("_- "), "date": row.get("date")}
        case["source"] = {name: row.get(name) for name in ("path", "patient", "slice", "frame", "mask")}
    return case


def _singles(rows: Rows, absent: str, folder: Path, gallery: Gallery | None) -> list[dict[str, Any]]:
    numbered = [(number, row) for number, row in enumerate(rows.slices, 1) if "estimated" not in row]
    pairs = [(_case(row, f"Slice {number}", gallery is not None), row) for number, row in numbered]
    pairs = sorted(pairs, key=lambda pair: _urgency(pair[0], absent))[:_MOST_SINGLES]
    if gallery:
        for case, row in pairs[:_MOST_PICTURES]:
            for card in gallery.explained(pd.DataFrame([row]).convert_dtypes(), str):
                _save(card.pictures[-1], folder / "key_slices" / f"{case['id']}-0.png")
                case["picture"] = gallery.legend
    return [case for case, _ in pairs]


def _urgency(case: dict[str, Any], absent: str) -> tuple[float, ...]:
    """Unread scans, then tumors by size, then doubtful cases."""
    if case["confidence"] is None:
        return (0,)
    if case["prediction"] != absent:
        return 1, -(case["volume_ml"] or 0), -case["confidence"]
    return 2 if case["flags"] else 3, case["confidence"]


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
