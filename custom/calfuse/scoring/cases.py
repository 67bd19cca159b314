"""A finding against its label and its mask. `evaluate` and `calibrate` both score by this."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from calfuse.audit.fingerprints import Fingerprints
from calfuse.datasets.decoding import digests_of
from calfuse.datasets.thumbnails import thumbnail
from calfuse.inference.finding import Finding
from calfuse.inference.studies import Case
from calfuse.measuring.pieces import LEAST_DICE, match, pieces
from calfuse.reading.scan import to_8_bit
from calfuse.results.rows import Row, Rows
from calfuse.scoring.overlap import score_mask


def with_scores(rows: Rows, cases: Sequence[Case], absent: str) -> Rows:
    """A study's rows with their labels and scores."""
    scans = [row | _scan_scores(case, absent) for row, case in zip(rows.scans, cases, strict=False)]
    truths = [row for case in cases for row in _slice_truths(case, absent)]
    slices = [row | truth for row, truth in zip(rows.slices, truths, strict=True)]
    return replace(rows, scans=scans + rows.scans[len(cases) :], slices=slices)


def whole_of(case: Case) -> np.ndarray | None:
    return case.reference if case.whole_reference is None else case.whole_reference


def label_of(case: Case, absent: str) -> str:
    """A whole scan has a tumor only where its mask has one. A slice's own label stands."""
    entry, reference = case.acquisition.entry, whole_of(case)
    by_mask = entry.label_from_mask or not case.acquisition.is_slice
    return absent if by_mask and not (reference is not None and reference.any()) else entry.label


def outline_scores(finding: Finding, reference: np.ndarray, whole: np.ndarray | None, distances: bool = True) -> Row:
    """With no `whole`, the one reference stands for that too."""
    if finding.mask is None:
        return {}
    scores = score_mask(finding.mask > 0, reference, finding.grid, distances).as_row()
    if finding.whole is not None:
        of_whole = score_mask(finding.whole > 0, reference if whole is None else whole, finding.grid, distances=False)
        scores["whole_dice"] = of_whole.as_row()["dice"]
    return scores


def is_found(scans: pd.DataFrame, absent: str) -> pd.Series:
    """Where the model outlines, a tumor is found only if a true lesion is, by its core or as a whole."""
    if "found" not in scans:
        return scans["prediction"] != absent
    return scans["found"].gt(0).astype(bool) | (scans.reindex(columns=["whole_dice"])["whole_dice"] >= LEAST_DICE)


def is_cleared(scans: pd.DataFrame, absent: str) -> pd.Series:
    """None seen, with no flag. A possible tumor is always deferred."""
    return (scans["prediction"] == absent) & ~(scans["defer"] | scans["unfamiliar"]).astype(bool)


def is_right(scans: pd.DataFrame, classes: Sequence[str], absent: str) -> pd.Series:
    """A tumor must be found, and get its type if the label gives one. A scan with none must be called free."""
    present = is_found(scans, absent).where(scans["label"] != absent, scans["prediction"] == absent)
    return present & (~scans["label"].isin(classes) | (scans["label"] == scans["prediction"]))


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


def _scan_scores(case: Case, absent: str) -> Row:
    finding, reference, label = case.finding, case.reference, label_of(case, absent)
    assert reference is not None
    scores: Row = {"label": label}
    if case.ignored is not None and finding.mask is not None:
        whole = None if finding.whole is None else finding.whole * ~case.ignored
        finding = replace(finding, mask=finding.mask * ~case.ignored, whole=whole)
    if reference.any():
        scores["key_slice_in_mask"] = bool(case.scan.by_number(reference)[finding.key_slice].any())
    if reference.any() or label == absent:
        scores |= outline_scores(finding, reference, case.whole_reference) | _lesion_probabilities(finding, reference)
    return scores


def _slice_truths(case: Case, absent: str) -> list[Row]:
    assert case.reference is not None
    label, rows = label_of(case, absent), []
    peaks = case.finding.slices.reindex(columns=["peak_row", "peak_column"]).to_numpy(float)
    for plane, peak in zip(case.scan.by_number(case.reference).values(), peaks, strict=True):
        place = np.rint(np.nan_to_num(peak)).astype(int).clip(0, np.array(plane.shape) - 1)
        hit = bool(plane[tuple(place)]) if plane.any() and np.isfinite(peak).all() else None
        rows.append({"label": label if plane.any() or len(peaks) == 1 else absent, "peak_in_mask": hit})
    return rows


def _lesion_probabilities(finding: Finding, reference: np.ndarray) -> Row:
    """The probabilities at which true lesions were found, and false ones reported."""
    mask, lesions = finding.mask, finding.lesions
    if mask is None or not mask.any():
        return {}
    outlined = pieces(mask > 0, finding.grid)
    pairs = np.unique([outlined[outlined > 0], mask[outlined > 0]], axis=1).T
    presence = {piece: lesions[number - 1].presence for piece, number in pairs}
    matches = match(outlined, pieces(reference, finding.grid)).values()
    false = sorted(presence.keys() - set().union(*matches))
    return {
        "_found_at": [max(presence[piece] for piece in one) for one in matches],
        "_false_at": [presence[piece] for piece in false],
    }
