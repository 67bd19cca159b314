"""One study's answer as files for the user's own tools, and the tables of all of them."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from calfuse.catalog.listing import STUDIES
from calfuse.catalog.outputs import STUDY_FOLDERS
from calfuse.errors import first_line
from calfuse.export.masks import save_mask
from calfuse.inference.description import Description
from calfuse.inference.studies import Answer, Case
from calfuse.report.pictures import key_slice
from calfuse.results import folder as run
from calfuse.results.rows import Row, Rows
from calfuse.tables import write_table

logger = logging.getLogger(__name__)

# What highdicom raises when a source lacks an attribute, or has one that breaks the standard.
_INCOMPLETE_HEADER = (AttributeError, KeyError, RuntimeError, TypeError, ValueError)


def write_answer(answer: Answer, description: Description, folder: Path) -> Rows:
    """Fill `masks/`, `whole_masks/` and `dicom/`. The rows returned name those files."""
    rows = Rows.of(answer)
    judged = list(zip(answer.cases, rows.scans, strict=False))
    for case, row in judged:
        if case.finding.mask is not None and not case.scan.context:
            row["mask"] = save_mask(case.finding.mask, case.scan, folder, f"masks/{case.name}")
            rows.files.append(row["mask"])
            if case.finding.whole is not None and case.finding.whole.any():
                rows.files.append(save_mask(case.finding.whole, case.scan, folder, f"whole_masks/{case.name}"))
    dicom = [(case, row) for case, row in judged if (series := case.acquisition.series) and series.dicom]
    if dicom and not answer.study.is_slice:
        rows.files.extend(_write_dicom(dicom, description, folder, answer.study.key))
    return rows


def remove_files(key: str, folder: Path) -> None:
    """Whatever was written for the study that has this key."""
    for path in (path for name in STUDY_FOLDERS for path in (folder / name).glob(f"{key}*")):
        path.unlink()


def write_key_image(case: Case, folder: Path) -> None:
    """The key slice of a DICOM scan, with its outline drawn in."""
    from calfuse.export import dicom_headers, dicom_images

    number = case.finding.key_slice
    path = next(one.path for one in case.scan.sources if one and one.path and one.number == number)
    picture = np.asarray(key_slice(case.scan, case.finding, number))
    image = dicom_images.key_image(dicom_headers.read_source(path), picture, case.scan.grid.plane)
    dicom_headers.save(image, folder / "dicom" / f"{case.name}-key.dcm")


def write_tables(rows: Rows, classes: Sequence[str], folder: Path) -> None:
    """All but predictions.csv. One that has no rows is not written, and an earlier one goes."""
    tables = {
        run.SCANS: rows.scans_table(classes) if rows.scans else None,
        run.LESIONS: rows.lesions_table() if any(row.get("lesions") is not None for row in rows.scans) else None,
        run.CANDIDATES: rows.candidates_table() if rows.candidates else None,
        run.SHRUNK: pd.DataFrame(rows.shrunk) if rows.shrunk else None,
        run.PASSED_OVER: pd.DataFrame(rows.passed_over) if rows.passed_over else None,
        STUDIES: rows.studies_table() if rows.studies else None,
        run.UNREADABLE: pd.DataFrame(rows.unreadable)[["path", "label", "problem"]] if rows.unreadable else None,
        run.LABEL_VOLUMES: pd.DataFrame(rows.label_volumes) if rows.label_volumes else None,
    }
    for name, table in tables.items():
        if table is None:
            (folder / name).unlink(missing_ok=True)
        else:
            write_table(table, folder / name)


def _write_dicom(cases: list[tuple[Case, Row]], description: Description, folder: Path, study: str) -> Iterator[str]:
    """A SEG for each series that has a lesion, a report of those lesions, and the verdict. Yields their names."""
    # highdicom needs pydicom 3, which MONAI Label's environment lacks.
    from calfuse.export import dicom_headers, dicom_images, dicom_reports

    judged, types = [], len(description.types)
    for case, row in cases:
        headers, made = dicom_headers.source_headers(case.scan), None
        try:
            made = dicom_images.segmentation(case.scan, case.finding, headers, types) if case.finding.lesions else None
        except _INCOMPLETE_HEADER as error:
            _note(row, "SEG", error)
        if made:
            dicom_headers.save(made, folder / (name := f"dicom/{case.name}-seg.dcm"))
            yield name
        judged.append(dicom_reports.Judged(case.scan, case.finding, headers, made))
    reports = {"sr": dicom_reports.lesion_report} if any(one.segmentation for one in judged) else {}
    for ending, make in (reports | {"verdict": dicom_reports.verdict_report}).items():
        try:
            report = make(judged, description.classes, types)
        except _INCOMPLETE_HEADER as error:
            _note(cases[0][1], "SR", error)
            return
        dicom_headers.save(report, folder / (name := f"dicom/{study}-{ending}.dcm"))
        yield name


def _note(row: Row, kind: str, error: Exception) -> None:
    lacking = getattr(error, "name", None) if isinstance(error, AttributeError) else None
    problem = f"no DICOM {kind} could be made: " + (f"its header has no {lacking}" if lacking else first_line(error))
    logger.warning("Warning: for %s, %s", row["path"], problem)
    row["reason"] = "; ".join(filter(None, [row["reason"], problem]))
    row["_reason"] = "; ".join(filter(None, [row["_reason"], f"no DICOM {kind} could be made"]))
