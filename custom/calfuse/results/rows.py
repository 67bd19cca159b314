"""Answers as rows of scans.csv, lesions.csv, predictions.csv and the other tables."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import pandas as pd

from calfuse.catalog.columns import given
from calfuse.catalog.listing import COLUMNS, SELECTORS
from calfuse.catalog.studies import Acquisition
from calfuse.errors import anonymous
from calfuse.inference.finding import Candidate, Lesion
from calfuse.inference.studies import Answer, Case
from calfuse.results.slices import slices_table

Row = dict[str, Any]
_SCAN_FIRST = ["path", "patient", "series", "prediction", "confidence"]
_SCAN_LAST = ["defer", "unfamiliar", "key_slice", "volume_ml", "mask", "reason"]
_SCAN_LAST += ["study", "date", "lesions", "side", "region", "longest_diameter_mm", "coverage"]
_SCAN_LAST += ["presence", "tumor_probability", "type_confidence", "measured", "whole_ml"]
# What a scan's row carries for the report and the follow-up, and scans.csv leaves out.
_UNSHOWN = ["name", "_single", "_visit", "_guessed", "_found_at", "_false_at", "_reason"]
# What `predict --masks` adds.
_OPINION = ["outlined_by", "agreement", "disputed"]
# What `evaluate` adds.
SCORES = ["label", "key_slice_in_mask", "dice", "hd95_mm", "surface_dice", "reference_ml", "found", "missed", "false"]
SCORES += ["whole_dice"]
SCAN_COLUMNS = {*_SCAN_FIRST, *_SCAN_LAST, *_OPINION, *SCORES, *_UNSHOWN}
_LESION = (
    "path patient lesion prediction confidence volume_ml longest_diameter_mm perpendicular_diameter_mm side region"
)
_LESION += " key_slice mni_x mni_y mni_z study series tumor_probability type_confidence measured whole_ml"
_CANDIDATE = "path patient candidate tumor_probability key_slice side region mni_x mni_y mni_z study series"


@dataclass(frozen=True)
class Rows:
    """One study's rows of each table, or many studies'. They are plain data, so that a stopped run can keep them."""

    scans: list[Row] = field(default_factory=list)
    lesions: list[Row] = field(default_factory=list)
    candidates: list[Row] = field(default_factory=list)
    slices: list[Row] = field(default_factory=list)
    passed_over: list[Row] = field(default_factory=list)
    unreadable: list[Row] = field(default_factory=list)
    studies: list[Row] = field(default_factory=list)
    shrunk: list[Row] = field(default_factory=list)
    label_volumes: list[Row] = field(default_factory=list)
    # What was written for them, from the output folder, and what they were made from.
    files: list[str] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, answer: Answer) -> "Rows":
        """A scan that could not be read has a row too, with nothing but its path and the reason."""
        cases, failed = answer.cases, [(one.entry, why) for one, why in answer.failed.items()]
        lost = [(entry.path, entry.label, why) for entry, why in failed]
        lost += [(path, "", why) for case in cases for path, why in case.scan.unreadable.items()]
        return cls(
            scans=[_scan(case, answer.study.key) for case in cases]
            + [{"path": str(entry.path), "reason": why, "_reason": anonymous(why)} for entry, why in failed],
            lesions=[_lesion(case, one, answer.study.key) for case in cases for one in case.finding.lesions],
            candidates=[_candidate(case, one, answer.study.key) for case in cases for one in case.finding.candidates],
            slices=[row for case in cases for row in _slices(case)],
            passed_over=[_passed_over(one, reason) for one, reason in answer.passed_over.items()],
            unreadable=[
                {"path": str(path), "label": label, "problem": why, "_problem": anonymous(why)}
                for path, label, why in lost
            ],
            label_volumes=[row for case in cases for row in _label_volumes(case, answer.study.key)],
        )

    @classmethod
    def join(cls, parts: Iterable["Rows"]) -> "Rows":
        whole = cls()
        for part in parts:
            for table in fields(cls):
                getattr(whole, table.name).extend(getattr(part, table.name))
        return whole

    @property
    def whole_scans(self) -> "Rows":
        """The verdicts that are not of single slices."""
        scans = [row for row in self.scans if "prediction" in row and not row.get("_single")]
        return Rows(scans, self.lesions, self.candidates)

    def slices_table(self, classes: Sequence[str], more: pd.DataFrame | None = None) -> pd.DataFrame:
        """`more` has further columns, with a row for each slice."""
        table = pd.concat([pd.DataFrame(self.slices), more], axis=1)
        return slices_table(table, classes, list(table))

    def scans_table(self, classes: Sequence[str]) -> pd.DataFrame:
        table, columns = pd.DataFrame(self.scans), [*_SCAN_FIRST, *(f"p_{name}" for name in classes), *_SCAN_LAST]
        table = table.drop(columns=_UNSHOWN, errors="ignore")
        columns += [name for name in (*_OPINION, *SCORES) if name in table]
        table = table.reindex(columns=[*columns, *(name for name in table if name not in columns)])
        counts = [
            name for name in ("key_slice", "lesions", "slice", "frame", "found", "missed", "false") if name in table
        ]
        flags = [name for name in ("defer", "unfamiliar", "disputed") if name in table]
        return table.astype(dict.fromkeys(counts, "Int64") | dict.fromkeys(flags, "boolean"))

    def studies_table(self) -> pd.DataFrame:
        table = pd.DataFrame(self.studies).astype({"slice": "Int64", "frame": "Int64"})
        first = [*COLUMNS, *(name for name in SELECTORS if table[name].notna().any())]
        return table[[*first, *(name for name in table if name not in (*COLUMNS, *SELECTORS))]]

    def lesions_table(self) -> pd.DataFrame:
        return _placed(self.lesions, _LESION + " outlined_by" * any("outlined_by" in row for row in self.scans))

    def candidates_table(self) -> pd.DataFrame:
        return _placed(self.candidates, _CANDIDATE)


def _placed(rows: list[Row], columns: str) -> pd.DataFrame:
    return pd.DataFrame(rows).reindex(columns=columns.split()).astype({f"mni_{axis}": "Int64" for axis in "xyz"})


def _scan(case: Case, study: str) -> Row:
    finding, metadata, opinion = case.finding, case.scan.metadata, case.finding.opinion
    entry, identity = case.acquisition.entry, case.acquisition.identity
    leading = _measures(finding.lesions[finding.leading]) if finding.lesions else {}
    taken = SCAN_COLUMNS - {"date"}
    return {
        "path": str(case.acquisition.entry.path),
        "patient": metadata.patient,
        "series": metadata.series,
        "prediction": finding.prediction,
        "confidence": finding.confidence,
        **{name: getattr(finding, name) for name in ("presence", "tumor_probability", "type_confidence", "measured")},
        "whole_ml": _rounded(finding.whole_ml, 2),
        **{f"p_{name}": share for name, share in finding.probabilities.items()},
        "defer": finding.defer,
        "unfamiliar": finding.unfamiliar,
        "key_slice": finding.key_slice,
        "volume_ml": _rounded(finding.volume_ml, 2),
        "reason": "; ".join(finding.reasons),
        "_reason": "; ".join(finding.reasons),
        "study": study,
        "name": case.name,
        "date": metadata.date,
        "lesions": None if finding.mask is None else len(finding.lesions),
        **{name: leading.get(name) for name in ("side", "region", "longest_diameter_mm")},
        "coverage": finding.coverage,
        **({"outlined_by": entry.outlined_by} if entry.outlined_by else {}),
        **({"agreement": round(opinion.agreement, 3), "disputed": opinion.disputed} if opinion else {}),
        **{name: number for name in ("slice", "frame") if (number := getattr(entry, name)) is not None},
        "_single": case.acquisition.is_slice,
        "_visit": identity.visit.value,
        "_guessed": identity.patient.guessed,
        **{given(name) if name in taken else name: text for name, text in case.acquisition.entry.extra},
    }


def _lesion(case: Case, lesion: Lesion, study: str) -> Row:
    answer = {name: getattr(lesion, name) for name in ("prediction", "confidence", "type_confidence", "measured")}
    whose = {"outlined_by": tool} if (tool := case.acquisition.entry.outlined_by) else {}
    return _spot(case, lesion, study) | {"lesion": lesion.number} | answer | _measures(lesion) | whose


def _label_volumes(case: Case, study: str) -> list[Row]:
    opinion, grid = case.finding.opinion, case.finding.grid
    named = {"path": str(case.acquisition.entry.path), "patient": case.scan.metadata.patient, "study": study}
    return (
        [
            named
            | {"name": part.name, "values": " ".join(map(str, part.values))}
            | {
                "volume_ml": round(part.voxels * grid.voxel_ml, 2),
                "counted": part.counted,
                "outlined_by": opinion.outlined_by,
            }
            for part in opinion.parts
        ]
        if opinion and case.finding.volume_ml is not None
        else []
    )


def _candidate(case: Case, candidate: Candidate, study: str) -> Row:
    return _spot(case, candidate, study) | {"candidate": candidate.number}


def _spot(case: Case, spot: Lesion | Candidate, study: str) -> Row:
    metadata = case.scan.metadata
    return {
        "path": str(case.acquisition.entry.path),
        "patient": metadata.patient,
        "study": study,
        "series": metadata.series,
        "tumor_probability": spot.presence,
        **{name: getattr(spot, name) for name in ("key_slice", "side", "region")},
        **{f"mni_{axis}": round(place) for axis, place in zip("xyz", spot.mni, strict=False)},
    }


def _measures(lesion: Lesion) -> Row:
    return {
        "volume_ml": _rounded(lesion.volume_ml, 2),
        "whole_ml": _rounded(lesion.whole_ml, 2),
        "longest_diameter_mm": _rounded(lesion.longest_diameter_mm, 1),
        "perpendicular_diameter_mm": _rounded(lesion.perpendicular_diameter_mm, 1),
        "side": lesion.side,
        "region": lesion.region,
    }


def _slices(case: Case) -> list[Row]:
    entry = case.acquisition.entry
    known = {"patient": case.scan.metadata.patient, "frame": entry.frame, **dict(entry.extra)}
    known |= {"slice": None} if case.scan.grid.depth == 1 and not case.scan.context else {}
    rows = records(case.finding.slices)
    return [{name: row[name] for name in row if name not in ("peak_row", "peak_column")} | known for row in rows]


def _passed_over(one: Acquisition, reason: str) -> Row:
    named = {"path": str(one.entry.path), "patient": one.identity.patient.value, "series": one.name}
    return named | {"kind": one.kind, "reason": reason}


def records(table: pd.DataFrame) -> list[Row]:
    """Rows of Python's own types, with None for an empty cell."""
    return [dict(zip(table, cells, strict=True)) for cells in table.to_numpy(object, na_value=None).tolist()]


def _rounded(value: float | None, digits: int) -> float | None:
    return None if value is None else round(value, digits)
