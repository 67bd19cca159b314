"""One study's findings as masks and DICOM objects, for the user's own tools."""

import gzip
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from PIL import Image

from calfuse.errors import CalfuseError, first_line
from calfuse.inference.description import Description
from calfuse.scans.catalog.folders import STUDY_FOLDERS
from calfuse.scans.files import atomic_file
from calfuse.scans.masks.segments import OWN_MASK
from calfuse.scans.scan import Scan
from calfuse.studies.results.records import Results, ScanResult
from calfuse.studies.verdicts.study_loop import Case, JudgedStudy

logger = logging.getLogger(__name__)

# What highdicom raises when a source lacks an attribute, or has one that breaks the standard.
_INCOMPLETE_HEADER = (AttributeError, KeyError, RuntimeError, TypeError, ValueError)


def write_findings(judged: JudgedStudy, description: Description, folder: Path) -> Results:
    """Fill `masks/`, `whole_masks/` and `dicom/`. The results name those files."""
    results, dicom = Results.of(judged), []
    for place, (case, scan) in enumerate(zip(judged.cases, results.judged, strict=True)):
        finding = case.finding
        if finding.mask is not None and not case.scan.context:
            scan = replace(scan, mask=save_mask(finding.mask, case.scan, folder, f"masks/{case.name}"))
            results.scans[place] = scan
            results.files.append(scan.mask)
            if finding.whole is not None and finding.whole.any():
                results.files.append(save_mask(finding.whole, case.scan, folder, f"whole_masks/{case.name}"))
        if case.acquisition.series and case.acquisition.series.dicom:
            dicom.append((case, scan))
    if dicom and not judged.study.is_slice:
        results.files.extend(_write_dicom(dicom, description, folder, judged.study.key))
    return results


@contextmanager
def _noting_failure(scan: ScanResult, kind: str) -> Iterator[None]:
    try:
        yield
    except CalfuseError:  # The disk is at fault, and not the header.
        raise
    except _INCOMPLETE_HEADER as error:
        lacking = error.name if isinstance(error, AttributeError) else None
        cause = scan.export_problems[kind] = f"its header has no {lacking}" if lacking else first_line(error)
        logger.warning("Warning: for %s, no DICOM %s could be made: %s", scan.path, kind, cause)


def remove_files(key: str, folder: Path) -> None:
    """Whatever was written for the study that has this key."""
    for path in (path for name in STUDY_FOLDERS for path in (folder / name).glob(f"{key}*")):
        path.unlink()


def _write_dicom(
    cases: list[tuple[Case, ScanResult]], description: Description, folder: Path, study: str
) -> Iterator[str]:
    """A SEG and its report for each series that has a lesion, and the study's verdict. Yields their names."""
    # highdicom needs pydicom 3, which MONAI Label's environment lacks.
    from calfuse.studies.results import dicom_images, dicom_reports

    def saved(made: Any, name: str) -> str:
        dicom_images.save(made, folder / f"dicom/{name}.dcm")
        return f"dicom/{name}.dcm"

    series = []
    for case, scan in cases:
        judged = dicom_reports.Judged(case.scan, case.finding, dicom_images.source_headers(case.scan), None)
        series.append(judged)
        if case.finding.lesions:
            with _noting_failure(scan, "SEG"):
                segmentation = dicom_images.segmentation(case.scan, case.finding, judged.headers)
                judged = replace(judged, segmentation=segmentation)
        if judged.segmentation:
            yield saved(judged.segmentation, f"{case.name}-seg")
            with _noting_failure(scan, "SR"):
                yield saved(dicom_reports.lesion_report(judged, description.classes), f"{case.name}-sr")
    with _noting_failure(cases[0][1], "SR"):
        yield saved(dicom_reports.verdict_report(series, description.classes), f"{study}-verdict")


def nifti_mask(mask: np.ndarray, scan: Scan) -> nibabel.Nifti1Image:
    """On the input's own grid: a volume file's voxels, or a DICOM series' columns, rows and slices.

    Libraries disagree on which of NIfTI's two forms counts, and on its units, so the mask states what its scan does.
    """
    image, source = nibabel.Nifti1Image(mask, None, dtype=mask.dtype), scan.header
    unset: tuple[Any, int] = (None, 0)
    header, sform, qform = image.header, unset, unset
    header.set_zooms(scan.grid.steps if source is None else np.abs(source["pixdim"][1:4]))
    if source is not None:
        sform, qform = source.get_sform(coded=True), source.get_qform(coded=True)
    elif scan.grid.placed:
        sform = scan.grid.affine, 1
    header.set_sform(sform[0], int(sform[1]))
    if qform[1]:
        header.set_qform(qform[0], int(qform[1]))
    elif sform[1]:
        header.set_qform(_without_shear(sform[0], scan.grid.axis), int(sform[1]))
    header["xyzt_units"] = nibabel.nifti1.unit_codes["mm"] if source is None else source["xyzt_units"]
    header["descrip"] = f"{OWN_MASK} lesion numbers. Research only"
    return nibabel.Nifti1Image(mask, header.get_best_affine() if sform[1] or qform[1] else None, header)


def save_mask(mask: np.ndarray, scan: Scan, folder: Path, stem: str) -> str:
    """A single slice's is a PNG of the upright slice. Returns the file's name."""
    name = f"{stem}.png" if scan.grid.depth == 1 else f"{stem}.nii.gz"
    with atomic_file(folder / name) as file:
        if scan.grid.depth == 1:
            Image.fromarray(scan.grid.stack(mask)[0]).save(file, "PNG")
        else:
            file.write(gzip.compress(nifti_mask(mask, scan).to_bytes(), 1, mtime=0))
    return name


def _without_shear(affine: np.ndarray, slice_axis: int) -> np.ndarray:
    """ITK opens no sheared grid. Like its own DICOM reader, this keeps the first slice and each voxel's volume."""
    order = [*(axis for axis in range(3) if axis != slice_axis), slice_axis]
    directions, lengths = np.linalg.qr(affine[:3, order])
    square = affine.copy()
    square[:3, order] = directions * np.diag(lengths)
    return square
