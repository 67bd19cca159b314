"""Answers as rows of scans.csv, lesions.csv, predictions.csv, passed_over.csv and unreadable.csv."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import pandas as pd

from calfuse.datasets.columns import WORKING, given
from calfuse.datasets.entries import Entry
from calfuse.datasets.loading import load_slices
from calfuse.datasets.studies import Study
from calfuse.inference.answering import Answer, Case, answer_study
from calfuse.inference.finding import Lesion
from calfuse.inference.picked import run_model, slice_rows
from calfuse.inference.predictor import Predictor
from calfuse.predictions import Predictions

Row = dict[str, Any]
_SCAN_FIRST = ["path", "patient", "series", "prediction", "confidence"]
_SCAN_LAST = ["defer", "unfamiliar", "key_slice", "volume_ml", "mask", "reason"]
_SCAN_LAST += ["study", "date", "lesions", "side", "region", "longest_diameter_mm"]
# What `evaluate` adds.
SCORES = ["label", "key_slice_in_mask", "dice", "hd95_mm", "surface_dice", "reference_ml", "found", "missed", "false"]
_LESION = (
    "path patient lesion prediction confidence volume_ml longest_diameter_mm perpendicular_diameter_mm side region"
)
_LESION += " key_slice mni_x mni_y mni_z study series"


@dataclass(frozen=True)
class Rows:
    """One study's rows of each table, or many studies'. They are plain data, so that a stopped run can keep them."""

    scans: list[Row] = field(default_factory=list)
    lesions: list[Row] = field(default_factory=list)
    slices: list[Row] = field(default_factory=list)
    passed_over: list[Row] = field(default_factory=list)
    unreadable: list[Row] = field(default_factory=list)

    @classmethod
    def of(cls, answer: Answer) -> "Rows":
        """A scan that could not be read has a row too, with nothing but its path and the reason."""
        cases = answer.cases
        lost = answer.failed | {path: why for case in cases for path, why in case.scan.unreadable.items()}
        return cls(
            scans=[_scan(case, answer.study.key) for case in cases]
            + [{"path": str(path), "reason": why} for path, why in answer.failed.items()],
            lesions=[_lesion(case, one, answer.study.key) for case in cases for one in case.finding.lesions],
            slices=[row for case in cases for row in _slices(case)],
            passed_over=[
                {"path": str(volume.entry.path)}
                | {name: getattr(volume.series.about, name) for name in ("patient", "series", "kind")}
                | {"reason": reason}
                for volume, reason in answer.passed_over.items()
            ],
            unreadable=[{"path": str(path), "label": "", "problem": why} for path, why in lost.items()],
        )

    @classmethod
    def join(cls, parts: Iterable["Rows"]) -> "Rows":
        whole = cls()
        for part in parts:
            for table in fields(cls):
                getattr(whole, table.name).extend(getattr(part, table.name))
        return whole

    @property
    def single_slices(self) -> list[Row]:
        """Those that belong to no scan's verdict."""
        return [row for row in self.slices if "estimated" not in row]

    def predictions(self, classes: Sequence[str], more: pd.DataFrame | None = None) -> Predictions:
        """`more` has further columns, with a row for each slice."""
        table = pd.concat([pd.DataFrame(self.slices), more], axis=1)
        return Predictions.of(table, classes, list(table))

    def scans_table(self, classes: Sequence[str]) -> pd.DataFrame:
        table, columns = pd.DataFrame(self.scans), [*_SCAN_FIRST, *(f"p_{name}" for name in classes), *_SCAN_LAST]
        table = table.drop(columns="name", errors="ignore")  # It is for the report, and `mask` shows it.
        columns += [name for name in SCORES if name in table]
        table = table.reindex(columns=[*columns, *(name for name in table if name not in columns)])
        counts = [name for name in ("key_slice", "lesions", "found", "missed", "false") if name in table]
        return table.astype(dict.fromkeys(counts, "Int64") | {"defer": "boolean", "unfamiliar": "boolean"})

    def lesions_table(self) -> pd.DataFrame:
        table = pd.DataFrame(self.lesions)
        return table.reindex(columns=_LESION.split()).astype({f"mni_{axis}": "Int64" for axis in "xyz"})


def answer_all(items: Sequence[Entry | Study], predictor: Predictor, wanted: str = "auto") -> Rows:
    """The rows of every entry and study, in their order. It writes nothing."""
    picked = [item for item in items if isinstance(item, Entry)]
    slices = load_slices(picked, predictor.pipeline, thumbnails=False, required=False)
    by_entry = rows_by_entry(slice_rows(predictor, slices, run_model(predictor, slices))) if len(slices) else {}
    singles = (by_entry.get(position, Rows()) for position in range(len(picked)))
    parts = (
        next(singles) if isinstance(one, Entry) else Rows.of(answer_study(one, predictor, wanted)) for one in items
    )
    return Rows.join([*parts, Rows(unreadable=records(slices.unreadable))])


def rows_by_entry(table: pd.DataFrame) -> dict[int, Rows]:
    """An answered image table, by the position of each row's entry."""
    rows = records(table.drop(columns=[*WORKING, "split", "mask"]))
    return {entry: Rows(slices=[row]) for entry, row in zip(table["entry"], rows, strict=True)}


def _scan(case: Case, study: str) -> Row:
    finding, about = case.finding, case.scan.about
    largest = _measures(finding.lesions[0]) if finding.lesions else {}
    taken = {*_SCAN_FIRST, *_SCAN_LAST, *SCORES, "name"} - {"date"}
    return {
        "path": str(case.volume.entry.path),
        "patient": about.patient,
        "series": about.series,
        "prediction": finding.prediction,
        "confidence": finding.confidence,
        **{f"p_{name}": share for name, share in finding.probabilities.items()},
        "defer": finding.defer,
        "unfamiliar": finding.unfamiliar,
        "key_slice": finding.key_slice,
        "volume_ml": _rounded(finding.volume_ml, 2),
        "reason": "; ".join(finding.reasons),
        "study": study,
        "name": case.name,
        "date": about.date,
        "lesions": None if finding.mask is None else len(finding.lesions),
        **{name: largest.get(name) for name in ("side", "region", "longest_diameter_mm")},
        **{given(name) if name in taken else name: text for name, text in case.volume.entry.extra},
    }


def _lesion(case: Case, lesion: Lesion, study: str) -> Row:
    named = {"path": str(case.volume.entry.path), "patient": case.scan.about.patient, "lesion": lesion.number}
    answer = {name: getattr(lesion, name) for name in ("prediction", "confidence", "key_slice")}
    return named | answer | _measures(lesion) | {"study": study, "series": case.scan.about.series}


def _measures(lesion: Lesion) -> Row:
    return {
        "volume_ml": _rounded(lesion.volume_ml, 2),
        "longest_diameter_mm": _rounded(lesion.longest_diameter_mm, 1),
        "perpendicular_diameter_mm": _rounded(lesion.perpendicular_diameter_mm, 1),
        "side": lesion.side,
        "region": lesion.region,
        **{f"mni_{axis}": round(place) for axis, place in zip("xyz", lesion.mni, strict=False)},
    }


def _slices(case: Case) -> list[Row]:
    entry, rows = case.volume.entry, case.finding.slices.drop(columns=["peak_row", "peak_column"], errors="ignore")
    return records(rows.assign(patient=case.scan.about.patient, frame=entry.frame, **dict(entry.extra)))


def records(table: pd.DataFrame) -> list[Row]:
    """Rows of Python's own types, with None for an empty cell."""
    return table.astype(object).where(table.notna(), None).to_dict("records")


def _rounded(value: float | None, digits: int) -> float | None:
    return None if value is None else round(value, digits)
