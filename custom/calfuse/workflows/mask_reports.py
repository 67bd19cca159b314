"""`report --masks`: any tools' masks against a reference, scored as `evaluate` scores calfuse's own."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from calfuse.catalog.columns import check_column
from calfuse.catalog.mask_sets import CaseMask, find_masks
from calfuse.errors import CalfuseError
from calfuse.reading.masks import onto_scan, read_mask
from calfuse.reading.scan import Scan
from calfuse.report.outlines import write_outline_report
from calfuse.report.page import REPORT
from calfuse.report.summary import METRICS
from calfuse.results.folder import check_unused, claim
from calfuse.scoring.overlap import score_mask
from calfuse.settings.records import Reporting
from calfuse.tables import write_table

logger = logging.getLogger(__name__)

_CASES, _UNMATCHED = "cases.csv", "unmatched.csv"
_FIRST = ["model", "case", "dice", "hd95_mm", "volume_ml", "reference_ml", "found", "missed", "false"]


def report_masks(chosen: Reporting) -> None:
    if not chosen.masks or not chosen.reference:
        raise CalfuseError("Masks are scored with both --masks and --reference, each a folder or a table.")
    folder, outputs = chosen.output_dir, (_CASES, METRICS, REPORT)
    check_unused(folder, outputs)
    split = chosen.split.replace("auto", "all")
    reference = find_masks(chosen.reference, split, chosen.encoding)
    check_column(chosen.by, (dict(case.extra) for case in reference.values()))
    tools = {
        name: find_masks(path, split, chosen.encoding)
        for name, path in zip(_names(chosen.masks), chosen.masks, strict=True)
    }
    unmatched = [
        (tool, case, "the reference lacks it")
        for tool, cases in tools.items()
        for case in cases
        if case not in reference
    ]
    rows: list[dict[str, object]] = []
    for case, truth in reference.items():
        scored, problems = _score_case(case, truth, tools, chosen.mask_labels or ())
        rows, unmatched = rows + scored, unmatched + problems
    if empty := [tool for tool in tools if tool not in {row["model"] for row in rows}]:
        case, problem = next((case, problem) for tool, case, problem in unmatched if tool == empty[0])
        raise CalfuseError(
            f"No mask of {empty[0]} could be scored. For {case}, {problem}; the reference has cases such as "
            f"{next(iter(reference))}. Give a table with the columns case and mask if the names differ."
        )
    cases = pd.DataFrame(rows).sort_values("model", key=lambda names: names.map(list(tools).index), kind="stable")
    cases = cases[[*_FIRST, *(name for name in cases if name not in _FIRST)]].reset_index(drop=True)
    cases = cases.astype(dict.fromkeys(["dice", "hd95_mm", "surface_dice"], float))
    lacking = pd.DataFrame(unmatched, columns=["model", "case", "problem"])
    with claim(folder, outputs):
        write_table(cases, folder / _CASES)
        if len(lacking):
            write_table(lacking, folder / _UNMATCHED)
        sentences, page = write_outline_report(folder, cases, lacking, chosen.by, chosen.note, chosen.show_images)
    logger.info("%s\nCases: %s\nReport: %s", "\n".join(sentences), folder / _CASES, page)


def _score_case(
    case: str, truth: CaseMask, tools: Mapping[str, Mapping[str, CaseMask]], labels: Sequence[int]
) -> tuple[list[dict[str, object]], list[tuple[str, str, str]]]:
    """A row for each tool that could be scored, on the reference's grid, and the problem of each other."""
    rows: list[dict[str, object]] = []
    problems = []
    try:
        reference = _read(truth.mask, labels) if truth.mask else None
    except CalfuseError as error:
        return [], [(tool, case, str(error)) for tool in tools]
    for tool, cases in tools.items():
        try:
            if case not in cases or (path := cases[case].mask) is None:
                raise CalfuseError("the tool has no mask")
            mask = _read(path, labels, reference)
        except CalfuseError as error:
            problems.append((tool, case, str(error)))
            continue
        overlap = score_mask(mask.voxels, reference.voxels if reference else np.zeros_like(mask.voxels), mask.grid)
        rows.append(dict(truth.extra) | {"model": tool, "case": case, **overlap.as_row(), "patient": truth.patient})
    return rows, problems


def _read(path: Path, labels: Sequence[int], onto: Scan | None = None) -> Scan:
    try:
        mask = read_mask(path, labels)
        return replace(onto, voxels=onto_scan(mask, onto)) if onto else mask
    except CalfuseError as error:
        raise CalfuseError(f"{path.name} {error}") from error


def _names(paths: Sequence[Path]) -> list[str]:
    """What tells the tools apart."""
    folders = [path.parent if path.name in ("masks", "scans.csv") else path for path in paths]
    folders = folders if len(set(folders)) == len(paths) else list(paths)
    common = os.path.commonpath([folder.parent for folder in folders])
    return [folder.relative_to(common).as_posix() for folder in folders]
