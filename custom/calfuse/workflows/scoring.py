"""A labelled study: judged as `predict` would, and then held against its label and its mask."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from calfuse.audit.fingerprints import Fingerprints
from calfuse.datasets.decoding import digests_of
from calfuse.datasets.outlines import mask_for
from calfuse.datasets.studies import Volume
from calfuse.datasets.thumbnails import thumbnail
from calfuse.inference.answering import Case
from calfuse.inference.tables import Row, Rows
from calfuse.measuring.overlap import match, pieces, score_mask
from calfuse.reading.scan import Scan, to_8_bit


@dataclass
class References:
    """Reads a volume together with its mask, so that a mask that does not fit costs no pass of the network."""

    masks: dict[Volume, np.ndarray] = field(default_factory=dict)

    def read(self, volume: Volume) -> Scan:
        scan = volume.read()
        self.masks[volume] = mask_for(scan, volume.entry.masks, volume.entry.mask_labels)
        return scan


@dataclass(frozen=True)
class Scored:
    """A study's rows with their labels and scores, and its slices' fingerprints in the same order.

    `found_at` and `false_at` are the probabilities at which true lesions were found, and false ones reported.
    """

    rows: Rows
    images: list[Fingerprints]
    found_at: list[float]
    false_at: list[float]


def score_study(cases: Sequence[Case], rows: Rows, references: References, absent: str) -> Scored:
    scans, slices, found_at, false_at = list(rows.scans), [], list[float](), list[float]()
    for number, case in enumerate(cases):
        truth = references.masks[case.volume]
        label = label_of(case.volume, truth, absent)
        scans[number] = scans[number] | {"label": label} | _outline_scores(case, truth)
        slices += _slice_truths(case, truth, label, absent)
        found, false = _lesion_probabilities(case, truth)
        found_at, false_at = found_at + found, false_at + false
    labelled = [row | known for row, known in zip(rows.slices, slices, strict=True)]
    scored = Rows(scans, rows.lesions, labelled, rows.passed_over, rows.unreadable)
    return Scored(scored, [fingerprints(case.volume, case.scan) for case in cases], found_at, false_at)


def label_of(volume: Volume, truth: np.ndarray, absent: str) -> str:
    return volume.entry.label if truth.any() else absent


def slice_labels(scan: Scan, truth: np.ndarray, label: str, absent: str) -> list[str]:
    return [label if plane.any() else absent for plane in scan.by_number(truth).values()]


def fingerprints(volume: Volume, scan: Scan) -> Fingerprints:
    sources, digests = [source for source in scan.sources if source], digests_of(scan)
    table = pd.DataFrame({"path": [str(one.path) for one in sources], "slice": pd.array(list(scan.slices), "Int64")})
    table = table.assign(patient=scan.about.patient, volume=volume.entry.volume, digest=list(digests.values()))
    return Fingerprints(table, np.stack([thumbnail(to_8_bit(values)) for values in scan.slices.values()]))


def _outline_scores(case: Case, truth: np.ndarray) -> Row:
    finding, scores = case.finding, Row()
    if truth.any():
        scores["key_slice_in_mask"] = bool(case.scan.by_number(truth)[finding.key_slice].any())
    if finding.mask is not None:
        overlap = score_mask(finding.mask > 0, truth, finding.grid).as_row()
        scores |= overlap
    return scores


def _slice_truths(case: Case, truth: np.ndarray, label: str, absent: str) -> list[Row]:
    peaks = case.finding.slices.reindex(columns=["peak_row", "peak_column"]).to_numpy(float)
    labels, rows = slice_labels(case.scan, truth, label, absent), []
    for plane, name, peak in zip(case.scan.by_number(truth).values(), labels, peaks, strict=True):
        scored = name != absent and np.isfinite(peak).all()
        place = np.rint(np.nan_to_num(peak)).astype(int).clip(0, np.array(plane.shape) - 1)
        rows.append({"label": name, "peak_in_mask": bool(plane[tuple(place)]) if scored else None})
    return rows


def _lesion_probabilities(case: Case, truth: np.ndarray) -> tuple[list[float], list[float]]:
    mask, lesions = case.finding.mask, case.finding.lesions
    if mask is None or not mask.any():
        return [], []
    outlined = pieces(mask > 0, case.scan.grid)
    inside = outlined > 0
    presence = {
        piece: lesions[number - 1].presence for piece, number in np.unique([outlined[inside], mask[inside]], axis=1).T
    }
    matches = match(outlined, pieces(truth, case.scan.grid)).values()
    false = presence.keys() - set().union(*matches)
    return [max(presence[piece] for piece in one) for one in matches], [presence[piece] for piece in sorted(false)]
