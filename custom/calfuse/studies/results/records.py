"""What is kept of each judged study. The tables, the report and the follow-up are all made from these records."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any

import pandas as pd

from calfuse.errors import anonymous
from calfuse.scans.catalog.studies import Acquisition
from calfuse.studies.verdicts.finding import Verdict
from calfuse.studies.verdicts.study_loop import Case, JudgedStudy

Row = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class ScanResult:
    """One scan's verdict, with what is known of the scan. `name` starts the names of its files."""

    path: str
    study: str
    name: str
    verdict: Verdict
    patient: str = ""
    patient_is_guessed: bool = False
    date: str = ""
    session: str = ""
    series: str = ""
    sequence: str = ""
    slice: int | None = None
    frame: int | None = None
    is_slice: bool = False
    # With `predict --masks`, whose outline it has.
    outlined_by: str = ""
    # The user's own columns.
    extra: dict[str, str] = field(default_factory=dict)
    # Its mask's file, from the output folder.
    mask: str = ""
    # By the kind of DICOM object, why it could not be made.
    export_problems: dict[str, str] = field(default_factory=dict)
    # From `evaluate`, by their columns in scans.csv.
    scores: Row = field(default_factory=dict)
    # From `evaluate`, the reference mask's file, and which of its labels count.
    reference_mask: str = ""
    reference_labels: str = ""
    # From `evaluate`, the probabilities of its true positive lesions, and of its false positive ones.
    true_positives: list[float] = field(default_factory=list)
    false_positives: list[float] = field(default_factory=list)
    # From `evaluate`, the volumes of the reference's missed lesions, and the numbers of those with a false positive.
    missed_ml: list[float] = field(default_factory=list)
    false_lesions: list[int] = field(default_factory=list)
    # From the follow-up: by a lesion's number in the mask, its number through all of the patient's visits.
    tracks: dict[int, int] = field(default_factory=dict)

    @classmethod
    def of(cls, case: Case, study: str) -> "ScanResult":
        entry, identity, metadata = case.acquisition.entry, case.acquisition.identity, case.scan.metadata
        return cls(
            path=str(entry.path),
            study=study,
            name=case.name,
            verdict=case.finding.without_arrays(),
            patient=metadata.patient,
            patient_is_guessed=identity.patient.guessed,
            date=metadata.date,
            session=identity.visit.value,
            series=metadata.series,
            sequence=metadata.sequence,
            slice=entry.slice,
            frame=entry.frame,
            is_slice=case.acquisition.is_slice,
            outlined_by=entry.outlined_by,
            extra=dict(entry.extra),
        )

    def reason(self, named: bool = True) -> str:
        """Unless it is `named`, it quotes nothing from the scan's header."""
        failures = [
            f"no DICOM {kind} could be made" + (f": {cause}" if named else "")
            for kind, cause in self.export_problems.items()
        ]
        return "; ".join([*self.verdict.reasons, *failures])


@dataclass(frozen=True)
class Unreadable:
    """`problem` follows the file's name. `anonymous_problem` says the same without quoting the file."""

    path: str
    label: str
    problem: str
    anonymous_problem: str

    @classmethod
    def of(cls, path: object, label: str, problem: str) -> "Unreadable":
        return cls(str(path), label, problem, anonymous(problem))


@dataclass(frozen=True)
class PassedOver:
    path: str
    patient: str
    series: str
    sequence: str
    reason: str

    @classmethod
    def of(cls, one: Acquisition, reason: str) -> "PassedOver":
        return cls(str(one.entry.path), one.identity.patient.value, one.name, one.sequence, reason)


@dataclass(frozen=True)
class Results:
    """The records of one study or of many. `scans` has one for each series that was to be judged."""

    scans: list[ScanResult | Unreadable] = field(default_factory=list)
    passed_over: list[PassedOver] = field(default_factory=list)
    # This also has the single files that a readable series lacks.
    unreadable: list[Unreadable] = field(default_factory=list)
    # The rows of predictions.csv, studies.csv and shrunk.csv.
    slices: list[Row] = field(default_factory=list)
    studies: list[Row] = field(default_factory=list)
    shrunk: list[Row] = field(default_factory=list)
    # The files that were written, from the output folder, and the inputs that they were made from.
    files: list[str] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, judged: JudgedStudy) -> "Results":
        failed = [Unreadable.of(one.entry.path, one.entry.label, why) for one, why in judged.failed.items()]
        gaps = [Unreadable.of(path, "", why) for case in judged.cases for path, why in case.scan.unreadable.items()]
        return cls(
            scans=[*(ScanResult.of(case, judged.study.key) for case in judged.cases), *failed],
            passed_over=[PassedOver.of(one, reason) for one, reason in judged.passed_over.items()],
            unreadable=failed + gaps,
            slices=[row for case in judged.cases for row in _slice_rows(case)],
        )

    @classmethod
    def join(cls, parts: Iterable["Results"]) -> "Results":
        whole = cls()
        for part in parts:
            for table in fields(cls):
                getattr(whole, table.name).extend(getattr(part, table.name))
        return whole

    @property
    def judged(self) -> list[ScanResult]:
        return [scan for scan in self.scans if isinstance(scan, ScanResult)]

    @property
    def volumes(self) -> list[ScanResult]:
        """The results that are not of single slices."""
        return [scan for scan in self.judged if not scan.is_slice]

    @property
    def problems(self) -> dict[str, str]:
        """By path, why a file could not be read."""
        return {one.path: one.problem for one in self.unreadable}


def records(table: pd.DataFrame) -> list[Row]:
    """Rows of Python's own types, with None for an empty cell."""
    return [dict(zip(table, cells, strict=True)) for cells in table.to_numpy(object, na_value=None).tolist()]


def _slice_rows(case: Case) -> list[Row]:
    entry = case.acquisition.entry
    known = {"patient": case.scan.metadata.patient, "frame": entry.frame, **dict(entry.extra)}
    if case.scan.grid.depth == 1 and not case.scan.context:
        known["slice"] = None
    table = case.finding.slices.drop(columns=["peak_row", "peak_column"], errors="ignore")
    return [row | known for row in records(table)]
