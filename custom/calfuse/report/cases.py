"""The list of patients that opens a report, and the data behind its viewer.

Each scan's pictures lie in a script of their own under cases/, which a page opened from disk can load on demand.
"""

import base64
import json
from pathlib import Path
from typing import Any

import contourpy
import numpy as np
import pandas as pd

from calfuse.datasets.masks import stem
from calfuse.files import write_text
from calfuse.inference.scans import Case, Judgement
from calfuse.reading.orientation import SIDES
from calfuse.report.page import Section
from calfuse.report.pictures import short


def cases_section(judgement: Judgement, absent: str, folder: Path, shown: bool) -> Section | None:
    """Unless `shown`, the page has no picture, and names each scan only by its row in scans.csv."""
    rows = [_row(number, case, judgement, absent, shown) for number, case in enumerate(judgement.cases, 1)]
    for number, case in enumerate(judgement.cases if shown else [], 1):
        write_text(folder / "cases" / f"{number}.js", f"showPictures({number}, {json.dumps(_pictures(case))});\n")
    for number, lost in enumerate(judgement.failed.itertuples(), len(rows) + 1):
        named = {"patient": short(lost.path), "reason": lost.reason} if shown else {"patient": f"Scan {number}"}
        rows.append({"number": number, "prediction": "not read", "order": [0, 0], **named})
    rows.sort(key=lambda row: row.pop("order"))
    text = "Unread scans come first, then tumors by size, then doubtful scans. A heading sorts, and a row opens."
    return Section("Patients", text, cases=rows) if rows else None


def _row(number: int, case: Case, judgement: Judgement, absent: str, named: bool) -> dict[str, Any]:
    answer, table = case.answer, judgement.predictions.table.iloc[case.rows]
    flags = [flag for flag in ("defer", "unfamiliar") if answer[flag]]
    known = f"p_{absent}" in table
    along = 1 - table[f"p_{absent}"] if known else table[f"p_{answer['prediction']}"]
    volume = answer.get("volume_ml") if pd.notna(answer.get("volume_ml")) else None
    urgent = answer["prediction"] != absent
    return {
        "number": number,
        "patient": (answer["patient"] or stem(Path(answer["path"]))) if named else f"Scan {number}",
        "series": answer["series"] if named else case.slices.table["kind"][0],
        **{name: answer[name] for name in ("prediction", "confidence")},
        "volume": volume,
        "flags": ", ".join(flags),
        "reason": answer["reason"] * named,
        "slices": table["slice"].tolist(),
        "key": case.key,
        "along": np.where(case.slices.shows_head(), along.round(3), 0).tolist(),
        "measure": "tumor" if known else answer["prediction"],
        "pictures": named,
        "order": [1, -(volume or 0)] if urgent else [2 + (not flags), answer["confidence"]],
    }


def _pictures(case: Case) -> dict[str, Any]:
    table = case.slices.table
    (height, width), voxel = case.slices.field("shape")[0].tolist(), case.slices.field("voxel")[0].tolist()
    return {
        "images": [base64.b64encode(file.read_bytes()).decode() for file in case.previews()],
        "outlines": [] if case.cells is None else [_path(mask) for mask in case.outlines()],
        "size": [width, height],
        "aspect": width * voxel[1] / (height * voxel[0]),
        "sides": SIDES.get(table["plane"][0], ("", ""))[:2],
    }


def _path(mask: np.ndarray) -> str:
    """As an SVG path, in pixels of the slice."""
    lines = contourpy.contour_generator(z=np.pad(mask, 1).astype(np.float32)).lines(0.5) if mask.any() else []
    return "".join("M" + " ".join(f"{x - 0.5:g},{y - 0.5:g}" for x, y in line[::2]) + "Z" for line in lines)  # type: ignore[misc]
