"""A finding, or any mask, against its label and its reference mask."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from monai.metrics import compute_dice, compute_hausdorff_distance, compute_surface_dice
from scipy import ndimage

from calfuse.datasets.decoding import digests_of, thumbnail
from calfuse.evaluation.audit.fingerprints import Fingerprints
from calfuse.scans.grid import Grid
from calfuse.scans.masks.mask import Mask
from calfuse.scans.scan import to_8_bit
from calfuse.studies.measuring.lesions import MIN_DICE, connected_lesions, match_lesions
from calfuse.studies.results.records import Results, Row, ScanResult
from calfuse.studies.verdicts.finding import INDETERMINATE, Finding
from calfuse.studies.verdicts.study_loop import Case

SURFACE_TOLERANCE_MM = 2.0

warnings.filterwarnings("ignore", ".*always_return_as_numpy")  # MONAI warns of its own use of an old argument.


@dataclass(frozen=True)
class Overlap:
    """With an empty reference there is no Dice. An empty outline of a tumor has a Dice of 0, and no HD95.

    `found` and `missed` count true lesions, and `false` counts outlined ones that belong to no found lesion.
    A grid that states no spacing gives nothing in millimetres.
    """

    dice: float
    hd95_mm: float
    surface_dice: float
    volume_ml: float
    reference_ml: float
    found: int
    missed: int
    false: int

    def as_row(self) -> dict[str, float | None]:
        """Rounded as the tables show it, so that a figure from a table is the figure that was reported."""
        return {
            name: None if math.isnan(value) else round(value, 4 if "dice" in name else 2)
            for name, value in vars(self).items()
        }


def score_mask(mask: np.ndarray, reference: np.ndarray, grid: Grid, distances: bool = True) -> Overlap:
    """Both are boolean, and on `grid`. The `distances` between their surfaces take most of the time."""
    box = (ndimage.find_objects((mask | reference).view(np.uint8)) or [(slice(0, 1),) * 3])[0]
    mask, reference = mask[box], reference[box]
    dice = surface_dice = 0.0 if reference.any() else math.nan
    hd95 = math.nan
    if mask.any() and reference.any():
        ours, true = (torch.from_numpy(np.pad(one, 1))[None, None] for one in (mask, reference))
        options: dict[str, Any] = {"include_background": True, "spacing": grid.steps.tolist()}
        dice = float(compute_dice(ours, true))
        if distances and grid.sized:
            hd95 = float(compute_hausdorff_distance(ours, true, percentile=95, **options))
            surface_dice = float(compute_surface_dice(ours, true, [SURFACE_TOLERANCE_MM], **options))
    ml, true_ml = (float(one.sum()) * grid.voxel_ml for one in (mask, reference))
    if not grid.sized:
        hd95 = surface_dice = ml = true_ml = math.nan
    return Overlap(dice, hd95, surface_dice, ml, true_ml, *_count_lesions(mask, reference, grid))


def _count_lesions(mask: np.ndarray, reference: np.ndarray, grid: Grid) -> tuple[int, int, int]:
    outlined, true = connected_lesions(mask, grid), connected_lesions(reference, grid)
    matches = match_lesions(outlined, true)
    outlined_count, true_count = (len(np.unique(one[one > 0])) for one in (outlined, true))
    return len(matches), true_count - len(matches), outlined_count - len(set().union(*matches.values()))


def with_scores(results: Results, cases: Sequence[Case], absent: str) -> Results:
    """A study's results with their labels and scores."""
    scans = [_scored(scan, case, absent) for scan, case in zip(results.judged, cases, strict=False)]
    truths = [row for case in cases for row in _slice_truths(case, absent)]
    slices = [row | truth for row, truth in zip(results.slices, truths, strict=True)]
    return replace(results, scans=[*scans, *results.scans[len(cases) :]], slices=slices)


def label_of(case: Case, absent: str) -> str:
    """A whole scan has a tumor only where its mask has one. A slice's own label stands."""
    by_mask = case.acquisition.entry.label_from_mask or not case.acquisition.is_slice
    return absent if by_mask and not case.truth.whole.any() else case.acquisition.entry.label


def outline_scores(finding: Finding, truth: Mask, distances: bool = True) -> Row:
    if finding.mask is None:
        return {}
    scores = score_mask(truth.counted(finding.mask) > 0, truth.outline, finding.grid, distances).as_row()
    if finding.whole is not None:
        of_whole = score_mask(truth.counted(finding.whole) > 0, truth.whole, finding.grid, distances=False)
        scores["whole_dice"] = of_whole.as_row()["dice"]
    return scores


def is_called(scans: pd.DataFrame, absent: str) -> pd.Series:
    """Whether a tumor is reported. A possible one is not."""
    return ~scans["prediction"].isin([absent, INDETERMINATE])


def is_found(scans: pd.DataFrame, absent: str) -> pd.Series:
    """Where the model outlines, a tumor is found only if a true lesion is, by its core or as a whole."""
    if "found" not in scans:
        return is_called(scans, absent)
    return scans["found"].gt(0).astype(bool) | (scans.reindex(columns=["whole_dice"])["whole_dice"] >= MIN_DICE)


def is_negative(scans: pd.DataFrame, absent: str) -> pd.Series:
    """None seen, with no flag. A possible tumor is always deferred."""
    return (scans["prediction"] == absent) & ~(scans["defer"] | scans["unfamiliar"]).astype(bool)


def is_right(scans: pd.DataFrame, classes: Sequence[str], absent: str) -> pd.Series:
    """A tumor must be found, and get its type if the label gives one. A scan with none must not be called a tumor."""
    has_type = ~scans["label"].isin(classes) | (scans["label"] == scans["prediction"])
    return (is_found(scans, absent) & has_type).where(scans["label"] != absent, ~is_called(scans, absent))


def fingerprints(case: Case) -> Fingerprints:
    """In the order of the case's slices. A guessed patient is the wider guess, as in training."""
    scan, entry, patient = case.scan, case.acquisition.entry, case.acquisition.identity.patient
    in_volume = scan.grid.depth > 1 or scan.context is not None
    table = {
        "path": [str(source.path) for source in scan.sources if source],
        "slice": pd.array([number if in_volume else None for number in scan.slices], "Int64"),
        "patient": (patient.guessed and entry.likely_patient) or patient.value,
        "volume": entry.volume if in_volume else "",
        "digest": list(digests_of(scan).values()),
    }
    return Fingerprints(pd.DataFrame(table), np.stack([thumbnail(to_8_bit(one)) for one in scan.slices.values()]))


def _scored(scan: ScanResult, case: Case, absent: str) -> ScanResult:
    finding, reference, label = case.finding, case.truth.outline, label_of(case, absent)
    scores: Row = {"label": label}
    if reference.any():
        scores["key_slice_in_mask"] = bool(case.scan.by_number(reference)[finding.key_slice].any())
    if reference.any() or label == absent:
        scores |= outline_scores(finding, case.truth)
        scan = replace(scan, **_lesion_probabilities(finding, case.truth))
        scan = replace(scan, missed_ml=[float(one.sum() * finding.grid.voxel_ml) for one in case.missed_lesions()])
    masks, labels = case.acquisition.entry.masks, case.acquisition.entry.mask_labels
    named = labels if isinstance(labels, str) else " ".join(map(str, labels))
    return replace(scan, scores=scores, reference_mask=str(masks[0]) if len(masks) == 1 else "", reference_labels=named)


def _slice_truths(case: Case, absent: str) -> list[Row]:
    label, rows = label_of(case, absent), []
    peaks = case.finding.slices.reindex(columns=["peak_row", "peak_column"]).to_numpy(float)
    for plane, peak in zip(case.scan.by_number(case.truth.outline).values(), peaks, strict=True):
        place = np.rint(np.nan_to_num(peak)).astype(int).clip(0, np.array(plane.shape) - 1)
        hit = bool(plane[tuple(place)]) if plane.any() and np.isfinite(peak).all() else None
        rows.append({"label": label if plane.any() or len(peaks) == 1 else absent, "peak_in_mask": hit})
    return rows


def _lesion_probabilities(finding: Finding, truth: Mask) -> Row:
    """The probabilities at which true lesions were found, and false ones reported."""
    if finding.mask is None or not (mask := truth.counted(finding.mask)).any():
        return {}
    outlined = connected_lesions(mask > 0, finding.grid)
    pairs = np.unique([outlined[outlined > 0], mask[outlined > 0]], axis=1).T
    presence = {piece: finding.lesions[number - 1].presence for piece, number in pairs}
    matches = match_lesions(outlined, connected_lesions(truth.outline, finding.grid)).values()
    false = sorted(presence.keys() - set().union(*matches))
    return {
        "true_positives": [max(presence[piece] for piece in one) for one in matches],
        "false_positives": [presence[piece] for piece in false],
        "false_lesions": sorted({int(number) for piece, number in pairs if piece in false}),
    }
