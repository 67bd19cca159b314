"""Any tools' masks against a reference, scored as `evaluate` scores calfuse's own."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
from nibabel.affines import from_matvec

from calfuse.errors import CalfuseError, explained
from calfuse.evaluation.predictions import group_numbers
from calfuse.evaluation.summary import Summary
from calfuse.scans.catalog.classes import class_key
from calfuse.scans.catalog.columns import users_column
from calfuse.scans.catalog.series_selection import select_series
from calfuse.scans.catalog.sources import find_unlabelled
from calfuse.scans.catalog.studies import find_studies
from calfuse.scans.masks.labels import Labels, checked_labels, readable_masks
from calfuse.scans.masks.mask import Mask
from calfuse.scans.masks.mask_sets import CaseMask
from calfuse.scans.masks.segments import Segments, read_segments
from calfuse.scans.scan import Scan, check_grid
from calfuse.studies.measuring.coarse_head import CoarseHead, Midline, find_midline, voxel_positions
from calfuse.studies.measuring.lesions import connected_lesions, diameters
from calfuse.studies.measuring.registration import has_sides
from calfuse.studies.results.records import Row
from calfuse.studies.results.tables import SCAN_COLUMNS
from calfuse.studies.scoring.scan_scores import score_mask
from calfuse.studies.scoring.scan_summary import estimate, summarise_outlines
from calfuse.studies.verdicts.study_loop import read_acquisition

Cases = Mapping[str, CaseMask]
_FIRST = ["model", "case", "dice", "hd95_mm", "volume_ml", "reference_ml", "found", "missed", "false"]
_PAIRED = ("dice", "surface_dice", "hd95_mm", "found", "false")
# Two Dice scores that differ by less are a tie.
TIE = 0.01


@dataclass(frozen=True)
class Lead:
    """The first tool's Dice less the second's, on the cases with a tumor that both have."""

    first: str
    second: str
    mean: Summary
    wins: int
    losses: int


@dataclass(frozen=True, eq=False)
class WorstCase:
    """A tool's lowest Dice, with the slice in which its outline and the reference differ most."""

    tool: str
    case: str
    dice: float
    outline: np.ndarray
    reference: np.ndarray


@dataclass(frozen=True)
class ToolComparison:
    """`cases` has a row for each tool and case. `leads` set the tool with the highest mean Dice against each other."""

    cases: pd.DataFrame
    unmatched: pd.DataFrame
    summaries: dict[str, Summary]
    differences: pd.DataFrame
    leads: list[Lead]
    reference_labels: set[Labels]
    worst: list[WorstCase]


def compare_tools(reference: Cases, tools: Mapping[str, Cases], by: str | None) -> ToolComparison:
    cases, unmatched = _score_cases(reference, tools)
    by_tool = {str(name): rows.reset_index(drop=True) for name, rows in cases.groupby("model", sort=False)}
    summaries = {name: summarise_outlines(rows, by) for name, rows in by_tool.items()}
    differences = []
    for first, second in combinations(by_tool, 2):
        for metric in _PAIRED:
            mean = _paired(by_tool[first], by_tool[second], metric)[1]
            differences.append((first, second, metric, mean["value"], *(mean["interval"] or (None, None)), mean["n"]))
    best = max(by_tool, key=lambda name: summaries[name]["dice"] or 0)
    paired = pd.DataFrame(differences, columns=["first", "second", "metric", "difference", "low", "high", "n"])
    leads = [lead(best, other, *_paired(by_tool[best], by_tool[other], "dice")) for other in by_tool if other != best]
    labels = {case.labels for case in reference.values() if case.mask}
    worst = [_worst(name, rows, tools[name], reference) for name, rows in by_tool.items() if rows["dice"].notna().any()]
    return ToolComparison(cases, unmatched, summaries, paired, leads, labels, worst)


def _worst(tool: str, rows: pd.DataFrame, masks: Cases, reference: Cases) -> WorstCase:
    case, dice = rows.sort_values("dice")[["case", "dice"]].iloc[0]
    onto, outline, true = _on_one_grid(masks[case], reference[case], _segments(reference[case]))
    ours, theirs = onto.grid.stack(outline), onto.grid.stack(true.outline)
    key = (ours != theirs).sum((1, 2)).argmax() if dice < 1 else theirs.sum((1, 2)).argmax()
    return WorstCase(tool, case, dice, ours[key], theirs[key])


def _on_one_grid(theirs: CaseMask, truth: CaseMask, reference: Segments | None) -> tuple[Scan, np.ndarray, Mask]:
    """An empty scan on that grid, the tool's outline, and the reference."""
    segments = _segments(theirs)
    onto = segments.scan if reference is None else _holding(reference, segments)
    outline = _placed(theirs, segments, onto).outline
    true = _placed(truth, reference, onto) if reference else Mask(np.zeros_like(outline), np.zeros_like(outline))
    return onto, outline, true


def lead(first: str, second: str, gaps: pd.Series, mean: Summary) -> Lead:
    """With the tool that is ahead on their common cases first."""
    if (mean["value"] or 0) < 0:
        interval = mean["interval"] and (-mean["interval"][1], -mean["interval"][0])
        return lead(second, first, -gaps, mean | {"value": -mean["value"], "interval": interval})
    return Lead(first, second, mean | {"n": int(gaps.count())}, int((gaps >= TIE).sum()), int((gaps <= -TIE).sum()))


def _paired(first: pd.DataFrame, second: pd.DataFrame, metric: str) -> tuple[pd.Series, Summary]:
    both = first.merge(second, on=["case", "patient"])
    gaps = both[f"{metric}_x"] - both[f"{metric}_y"]
    return gaps, estimate(gaps, group_numbers(both["patient"]), np.mean)


def _score_cases(reference: Cases, tools: Mapping[str, Cases]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The scores of each tool and case, and the cases that could not be scored."""
    rows: list[Row] = []
    unmatched = [(tool, one, "the reference lacks it") for tool in tools for one in tools[tool] if one not in reference]
    for case, truth in reference.items():
        read, midline = cache(partial(_segments, truth)), _midline(truth.scan)
        for tool, own in tools.items():
            try:
                scores = _scores(own.get(case, CaseMask(None)), truth, read() if truth.mask else None, midline)
                rows.append(scores | {"model": tool, "case": case, "patient": truth.patient})
            except CalfuseError as error:
                unmatched.append((tool, case, str(error)))
    if empty := [tool for tool in tools if tool not in {row["model"] for row in rows}]:
        case, problem = next((case, problem) for tool, case, problem in unmatched if tool == empty[0])
        raise CalfuseError(
            f"No mask of {empty[0]} could be scored. For {case}, {problem}; the reference has cases such as "
            f"{next(iter(reference))}. Give a table with the columns case and mask if the names differ."
        )
    cases = pd.DataFrame(rows).sort_values("model", key=lambda names: names.map(list(tools).index), kind="stable")
    cases = cases[[*_FIRST, *(name for name in cases if name not in _FIRST)]].reset_index(drop=True)
    cases = cases.astype(dict.fromkeys(["dice", "hd95_mm", "surface_dice"], float))
    return cases, pd.DataFrame(unmatched, columns=["model", "case", "problem"])


def with_checked_labels(cases: Cases, given: Labels) -> dict[str, CaseMask]:
    asked = {name: case.labels or given for name, case in cases.items()}
    checked = {}
    for labels in set(asked.values()):
        paths = (case.mask for name, case in cases.items() if case.mask and asked[name] == labels)
        checked[labels] = checked_labels(labels, readable_masks(paths))
    return {name: replace(case, labels=checked[asked[name]]) for name, case in cases.items()}


def _scores(theirs: CaseMask, truth: CaseMask, reference: Segments | None, midline: Midline | None) -> Row:
    """On the reference's grid, after the user's own cells."""
    onto, outline, true = _on_one_grid(theirs, truth, reference)
    if truth.label and class_key(truth.label) != "no_tumor" and not true.whole.any():
        raise CalfuseError(f"the reference is labelled {truth.label}, but its mask is empty")
    outline = true.counted(outline)
    scores: Row = {**score_mask(outline, true.outline, onto.grid).as_row()}
    if outline.any() and onto.grid.sized:
        lesions = connected_lesions(outline, onto.grid)
        largest = lesions == np.bincount(lesions[lesions > 0]).argmax()
        scores["longest_diameter_mm"] = round(diameters(largest, onto.grid)[0], 1)
        scores |= {"side": midline.side(voxel_positions(largest, onto.grid))} if midline else {}
    extra = dict(truth.extra)
    if "presence" in extra or "key_slice" in extra:  # In calfuse's own table, these are its measures.
        extra = {name: text for name, text in extra.items() if name not in SCAN_COLUMNS - {"date"}}
    return {users_column(name) if name in scores else name: text for name, text in extra.items()} | scores


def _holding(reference: Segments, other: Segments) -> Scan:
    """The reference's grid. One that ends where its segments do is widened to hold the other's too."""
    scan, grid = reference.scan, reference.scan.grid
    if not (reference.cropped and other.values):
        return scan
    index = grid.index_of(voxel_positions(other.scan.voxels, other.scan.grid, 10**7))
    first, last = np.floor(np.minimum(index.min(0), 1)) - 1, np.ceil(np.maximum(index.max(0) + 2, grid.shape))
    shape = tuple((last - first).astype(int).tolist())
    wider = replace(grid, shape=shape, affine=grid.affine @ from_matvec(np.eye(3), first))
    check_grid(wider, 4)
    return Scan.of_volume(np.zeros(wider.shape, np.uint8), wider, scan.metadata)


def _midline(path: Path | None) -> Midline | None:
    """Of the case's scan, if a table names one that can be read."""
    try:
        studies = find_studies(find_unlabelled(path)) if path else []
        scans = [read_acquisition(one) for study in studies[:1] for one in select_series(study.acquisitions).judged[:1]]
    except CalfuseError:
        return None
    return find_midline(CoarseHead.of(scans[0].voxels, scans[0].grid)) if scans and has_sides(scans[0].grid) else None


def _segments(case: CaseMask) -> Segments:
    if case.mask is None:
        raise CalfuseError("the tool has no mask")
    with explained(case.mask.name):
        return read_segments(case.mask)


def _placed(case: CaseMask, segments: Segments, onto: Scan) -> Mask:
    assert case.mask
    with explained(case.mask.name):
        return Mask.of(segments, case.labels, onto)
