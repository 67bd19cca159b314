"""`report --masks`: any tools' masks against a reference, scored as `evaluate` scores calfuse's own."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from nibabel.affines import apply_affine, from_matvec

from calfuse.catalog.choosing import choose
from calfuse.catalog.classes import class_key
from calfuse.catalog.columns import check_column, given
from calfuse.catalog.lists import labels_in
from calfuse.catalog.mask_sets import CaseMask, find_masks
from calfuse.catalog.sources import find_unlabelled
from calfuse.catalog.studies import find_studies
from calfuse.errors import CalfuseError
from calfuse.inference.studies import read
from calfuse.measuring.alignment import has_sides
from calfuse.measuring.coarse import Coarse, places_of
from calfuse.measuring.midline import Midline, find_midline
from calfuse.measuring.pieces import pieces
from calfuse.measuring.sizes import diameters
from calfuse.reading.labels import Labels, as_labels, readable, settled
from calfuse.reading.masks import Mask
from calfuse.reading.scan import Scan, check_grid
from calfuse.reading.segments import Segments, read_segments
from calfuse.report.outlines import write_outline_report
from calfuse.report.page import REPORT
from calfuse.report.summary import METRICS
from calfuse.results.folder import check_unused, claim
from calfuse.results.rows import SCAN_COLUMNS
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
    names, own = _names(chosen.masks), chosen.tool_labels or {}
    if strangers := sorted(own.keys() - set(names)):
        raise CalfuseError(f"tool_labels names {strangers[0]}, and the tools are {', '.join(names)}.")
    reference = _with_labels(find_masks(chosen.reference, split, chosen.encoding), as_labels(chosen.mask_labels))
    check_column(chosen.by, (dict(case.extra) for case in reference.values()))
    tools = {
        name: _with_labels(
            find_masks(path, split, chosen.encoding),
            labels_in({"mask_labels": own[name]}) if name in own else as_labels(chosen.mask_labels),
        )
        for name, path in zip(names, chosen.masks, strict=True)
    }
    unmatched = [
        (tool, case, "the reference lacks it")
        for tool, cases in tools.items()
        for case in cases
        if case not in reference
    ]
    rows: list[dict[str, object]] = []
    for case, truth in reference.items():
        scored, problems = _score_case(case, truth, tools)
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
    labels = {case.labels for case in reference.values() if case.mask}
    with claim(folder, outputs):
        write_table(cases, folder / _CASES)
        if len(lacking):
            write_table(lacking, folder / _UNMATCHED)
        sentences, page = write_outline_report(
            folder, cases, lacking, chosen.by, chosen.note, chosen.show_images, labels
        )
    logger.info("%s\nCases: %s\nReport: %s", "\n".join(sentences), folder / _CASES, page)


def _with_labels(cases: Mapping[str, CaseMask], given: Labels) -> dict[str, CaseMask]:
    asked = {name: case.labels or given for name, case in cases.items()}
    masks = {
        one: [case.mask for name, case in cases.items() if case.mask and asked[name] == one]
        for one in {*asked.values()}
    }
    checked = {labels: settled(labels, readable(paths)) for labels, paths in masks.items()}
    return {name: replace(case, labels=checked[asked[name]]) for name, case in cases.items()}


def _score_case(
    case: str, truth: CaseMask, tools: Mapping[str, Mapping[str, CaseMask]]
) -> tuple[list[dict[str, object]], list[tuple[str, str, str]]]:
    """A row for each tool that could be scored, on the reference's grid, and the problem of each other."""
    rows: list[dict[str, object]] = []
    problems = []
    try:
        reference = _segments(truth) if truth.mask else None
    except CalfuseError as error:
        return [], [(tool, case, str(error)) for tool in tools]
    midline, extra = _midline(truth.scan), dict(truth.extra)
    if "presence" in extra or "key_slice" in extra:  # In calfuse's own table, these are its measures.
        extra = {name: text for name, text in extra.items() if name not in SCAN_COLUMNS - {"date"}}
    for tool, cases in tools.items():
        try:
            if case not in cases or cases[case].mask is None:
                raise CalfuseError("the tool has no mask")
            scores = _scores(cases[case], truth, reference, midline)
        except CalfuseError as error:
            problems.append((tool, case, str(error)))
            continue
        own = {given(name) if name in scores else name: text for name, text in extra.items()}
        rows.append(own | {"model": tool, "case": case, **scores, "patient": truth.patient})
    return rows, problems


def _scores(
    theirs: CaseMask, truth: CaseMask, reference: Segments | None, midline: Midline | None
) -> dict[str, object]:
    segments = _segments(theirs)
    onto = segments.scan if reference is None else _holding(reference, segments)
    outline = _placed(theirs, segments, onto).outline
    true = _placed(truth, reference, onto) if reference else Mask(np.zeros_like(outline), np.zeros_like(outline))
    if truth.label and class_key(truth.label) != "no_tumor" and not true.whole.any():
        raise CalfuseError(f"the reference is labelled {truth.label}, but its mask is empty")
    outline = outline if true.ignored is None else outline & ~true.ignored
    scores: dict[str, object] = {**score_mask(outline, true.outline, onto.grid).as_row()}
    if outline.any() and onto.grid.sized:
        lesions = pieces(outline, onto.grid)
        largest = lesions == np.bincount(lesions[lesions > 0]).argmax()
        scores["longest_diameter_mm"] = round(diameters(largest, onto.grid)[0], 1)
        scores |= {"side": midline.side(places_of(largest, onto.grid))} if midline else {}
    return scores


def _holding(reference: Segments, other: Segments) -> Scan:
    """The reference's grid. One that ends where its segments do is widened to hold the other's too."""
    scan, grid = reference.scan, reference.scan.grid
    if not (reference.cropped and other.values):
        return scan
    index = apply_affine(np.linalg.inv(grid.affine), places_of(other.scan.voxels, other.scan.grid, 10**7))
    first, last = np.floor(np.minimum(index.min(0), 1)) - 1, np.ceil(np.maximum(index.max(0) + 2, grid.shape))
    wider = replace(
        grid, shape=tuple((last - first).astype(int).tolist()), affine=grid.affine @ from_matvec(np.eye(3), first)
    )
    check_grid(wider, 4)
    return Scan.of_volume(np.zeros(wider.shape, np.uint8), wider, scan.metadata)


def _midline(path: Path | None) -> Midline | None:
    """Of the case's scan, if a table names one that can be read."""
    try:
        studies = find_studies(find_unlabelled(path)) if path else []
        scans = [read(one) for study in studies[:1] for one in choose(study.acquisitions).judged[:1]]
    except CalfuseError:
        return None
    return find_midline(Coarse.of(scans[0].voxels, scans[0].grid)) if scans and has_sides(scans[0].grid) else None


def _segments(case: CaseMask) -> Segments:
    assert case.mask
    try:
        return read_segments(case.mask)
    except CalfuseError as error:
        raise CalfuseError(f"{case.mask.name} {error}") from error


def _placed(case: CaseMask, segments: Segments, onto: Scan) -> Mask:
    assert case.mask
    try:
        return Mask.of(segments, case.labels, onto)
    except CalfuseError as error:
        raise CalfuseError(f"{case.mask.name} {error}") from error


def _names(paths: Sequence[Path]) -> list[str]:
    """What tells the tools apart."""
    folders = [path.parent if path.name in ("masks", "scans.csv") else path for path in paths]
    folders = folders if len(set(folders)) == len(paths) else list(paths)
    common = os.path.commonpath([folder.parent for folder in folders])
    return [folder.relative_to(common).as_posix() for folder in folders]
