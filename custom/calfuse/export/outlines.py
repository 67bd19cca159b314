"""A scan's outline and verdict as files for the user's own tools."""

import gzip
import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import nibabel
import numpy as np
import pydicom
from PIL import Image

from calfuse.datasets.tables import write_table
from calfuse.errors import first_line
from calfuse.files import atomic_file
from calfuse.inference.scans import Case, Judgement
from calfuse.reading.dicom import frame_axes, frame_position, stored_spacing
from calfuse.reading.grid import Grid
from calfuse.reading.orientation import SIDES, upright
from calfuse.report.pictures import outlined
from calfuse.runs.folder import PREDICTIONS, SCANS

logger = logging.getLogger(__name__)

# What highdicom raises when a source lacks an attribute, or has one that breaks the standard.
_INCOMPLETE_HEADER = (AttributeError, KeyError, RuntimeError, TypeError, ValueError)


def write_judgement(judgement: Judgement, folder: Path) -> None:
    """The slices' answers go first, so that a failure among the outlines cannot cost them."""
    judgement.predictions.write(folder / PREDICTIONS)
    write_outlines(judgement.cases, judgement.predictions.classes, folder)
    for table, name in ((judgement.table(), SCANS), (judgement.passed_over, "passed_over.csv")):
        if len(table):
            write_table(table, folder / name)


def write_outlines(cases: Sequence[Case], classes: Sequence[str], folder: Path) -> None:
    """Fill `masks/` and `dicom/`, and each case's `mask` and `volume_ml`. One scan's masks are in memory at a time."""
    studies = defaultdict(list)
    for number, case in enumerate(cases, 1):
        name = _name(case, number)
        grid = case.slices.grids.get(case.slices.table["volume"][0])
        if case.cells is not None:
            image = nifti_mask(case)
            with atomic_file(folder / "masks" / f"{name}.nii.gz") as file:
                file.write(gzip.compress(image.to_bytes(), 1))
            millilitres = np.count_nonzero(image.dataobj) * case.slices.field("voxel")[0].prod() / 1000
            case.answer.update(mask=f"masks/{name}.nii.gz", volume_ml=round(float(millilitres), 1))
        if grid is None:
            studies[case.slices.table["study"][0] or number].append((name, case))
    for study in studies.values():
        _write_dicom(study, classes, folder / "dicom")


def nifti_mask(case: Case) -> nibabel.Nifti1Image:
    """On the input's own grid: a volume file's voxels, or a DICOM series' columns, rows and slices."""
    if grid := case.slices.grids.get(case.slices.table["volume"][0]):
        values = np.zeros(grid.shape, np.uint8)
        views = grid.slices(values)
        for number, outline in zip(case.slices.table["slice"], case.outlines(), strict=True):
            views[number][...] = outline
    else:
        frames = _frames(case)
        values = _as_stored(case, frames).T
        grid = Grid(values.shape, _affine(frames))
    # A scan that states no orientation gets a mask that states none, so that a viewer guesses the same for both.
    image = nibabel.Nifti1Image(values, None if case.slices.table["warning"][0] else grid.affine)
    image.header.set_zooms(grid.steps)
    image.header.set_xyzt_units("mm")
    image.header["descrip"] = "calfuse coarse outline. Research only"
    return image


def write_key_image(case: Case, number: int, folder: Path) -> None:
    """The key slice of a DICOM scan that was read with previews, with its outline drawn in."""
    from calfuse.export import dicom_objects

    with Image.open(case.previews()[case.key]) as preview:
        picture = preview.convert("RGB")
    if case.cells is not None:
        mask = Image.fromarray(list(case.outlines())[case.key]).convert("L").resize(picture.size)
        picture = outlined(picture, np.asarray(mask))
    _, right, down = SIDES[case.slices.table["plane"][0] or "axial"]
    image = dicom_objects.key_image(_frames(case)[case.key][0], np.asarray(picture), (right, down))
    dicom_objects.save(image, folder / "dicom" / f"{_name(case, number)}-key.dcm")


def _name(case: Case, number: int) -> str:
    return f"{number:03}-" + re.sub(r"[^\w-]+", "_", case.answer["series"], flags=re.ASCII)[:60]


def _frames(case: Case) -> list[tuple[pydicom.Dataset, int]]:
    """Each slice's header, and its frame in that file."""
    table = case.slices.table
    headers = {path: pydicom.dcmread(path, stop_before_pixels=True, force=True) for path in table["path"].unique()}
    return [
        (headers[row.path], row.slice if len(headers) == 1 and headers[row.path].get("NumberOfFrames") else 0)
        for row in table.itertuples()
    ]


def _as_stored(case: Case, frames: list[tuple[pydicom.Dataset, int]]) -> np.ndarray:
    values = np.zeros((len(frames), frames[0][0].Rows, frames[0][0].Columns), np.uint8)
    for stored, frame, outline in zip(values, frames, case.outlines(), strict=True):
        axes = frame_axes(*frame)
        (upright(stored, *axes) if axes else stored)[...] = outline
    return values


def _affine(frames: list[tuple[pydicom.Dataset, int]]) -> np.ndarray:
    down, right = frame_axes(*frames[0]) or (np.eye(3)[1], np.eye(3)[0])
    first, last = frame_position(*frames[0]), frame_position(*frames[-1])
    placed = first is not None and last is not None and len(frames) > 1
    step = (last - first) / (len(frames) - 1) if placed else np.cross(right, down)  # type: ignore[operator]
    rows, columns = stored_spacing(frames[0][0])
    in_patient = np.column_stack([right * columns, down * rows, step, np.zeros(3) if first is None else first])
    return np.diag([-1, -1, 1, 1]) @ np.vstack([in_patient, [0, 0, 0, 1]])


def _write_dicom(study: list[tuple[str, Case]], classes: Sequence[str], folder: Path) -> None:
    """A SEG for each series that has an outline, and one report for the study."""
    from calfuse.export import dicom_objects  # highdicom needs pydicom 3, which MONAI Label's environment lacks.

    findings = []
    for name, case in study:
        frames = _frames(case)
        finding = dicom_objects.Finding(case.answer, frames, frames[case.key])
        try:
            if case.cells is not None and (mask := _as_stored(case, frames)).any():
                finding = finding.with_segmentation(mask)
                dicom_objects.save(finding.segmentation, folder / f"{name}-seg.dcm")
        except _INCOMPLETE_HEADER as error:
            _note(case, f"no DICOM SEG could be made: {first_line(error)}")
        findings.append(finding)
    try:
        dicom_objects.save(dicom_objects.study_report(findings, classes), folder / f"{study[0][0]}-sr.dcm")
    except _INCOMPLETE_HEADER as error:
        _note(study[0][1], f"no DICOM SR could be made: {first_line(error)}")


def _note(case: Case, problem: str) -> None:
    logger.warning("Warning: for %s, %s", case.answer["path"], problem)
    case.answer["reason"] = "; ".join(filter(None, [case.answer["reason"], problem]))
