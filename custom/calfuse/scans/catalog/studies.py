"""Entries sorted into studies, from their headers alone. A guess may keep scans apart, and never hides one."""

import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from calfuse.errors import CalfuseError
from calfuse.scans.catalog.entries import Entry
from calfuse.scans.catalog.identity import BIDS, GUESS, HEADER, PIXELS, Fact, Identity, identify
from calfuse.scans.catalog.names import series_name
from calfuse.scans.formats.dicom_series import is_damaged
from calfuse.scans.formats.reader import PICTURES, describe, file_digest, file_format
from calfuse.scans.formats.sidecars import file_metadata, stem
from calfuse.scans.scan import Metadata, Series
from calfuse.scans.sequences import CONTRAST_T1, NO_IMAGE, NOT_SCANS, T1, base_sequence, sequence_from_name

_ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".7z", ".rar")


@dataclass(frozen=True, eq=False)
class Acquisition:
    """A scan of a study, before it is decoded. It has no `series` if it is a picture, or its header has a `problem`."""

    entry: Entry
    identity: Identity
    series: Series | None = None
    problem: str = ""

    @property
    def sequence(self) -> str:
        return self.identity.sequence.value

    @property
    def name(self) -> str:
        """A description for people."""
        own = self.series.metadata.series if self.series else ""
        by_path = self.entry.path.name if self.entry.series else stem(self.entry.path)
        return f"{own or by_path} {self.entry.channel}".strip()

    @property
    def is_corrected(self) -> bool:
        """Whether a table gives it another sequence than its file does."""
        return bool(self.entry.stated.sequence and self.series and self.sequence != self.series.metadata.sequence)

    @property
    def is_slice(self) -> bool:
        """Whether it is a picture, a file of one slice, or one slice picked from a volume."""
        if self.entry.slice is not None:
            return True
        if self.series:
            return self.series.grid.depth == 1 == len(self.series.files)
        return file_format(self.entry.path) in PICTURES


@dataclass(frozen=True, eq=False)
class Study:
    """One visit of one patient, or one slice. `key` names nobody, and does not depend on where the set lies."""

    key: str
    acquisitions: list[Acquisition]

    @property
    def is_slice(self) -> bool:
        return self.acquisitions[0].is_slice


def find_studies(entries: Sequence[Entry], base: Path | None = None) -> list[Study]:
    """Each study stands where its first file did. Keys hold paths from `base`."""
    acquisitions = _without_strays([_acquisition(entry) for entry in entries])
    names = _with_unread_files(acquisitions, _joined_by_day(acquisitions, [_study_of(one) for one in acquisitions]))
    groups: dict[str, dict[object, Acquisition]] = defaultdict(dict)
    times: Counter[str] = Counter()
    for one, name in zip(acquisitions, names, strict=True):
        # A slice is a study each time that it is listed. Two T1s of one sequence may be two visits, or two people.
        if one.is_slice or (one.identity.study.guessed and not one.entry.stated.study and _repeats(one, groups[name])):
            name = f"{name}\n{one.entry.path} {one.entry.slice}"
            times[name] += 1
            name += str(times[name])
        groups[name].setdefault((one.entry.files, one.entry.frame), one)
    studies = {name: list(group.values()) for name, group in groups.items() if group}
    cells = Counter(group[0].entry.stated.study for group in studies.values())
    keys = [_key(name, group[0].entry.stated.study, cells, base) for name, group in studies.items()]
    return list(map(Study, keys, _people_apart(list(studies.values()))))


def short_key(text: str, base: Path | None = None) -> str:
    relative = text.replace(str(base), "") if base and base.parent != base else text
    return hashlib.sha256(os.fsencode(relative)).hexdigest()[:12]


def _acquisition(entry: Entry) -> Acquisition:
    form = file_format(entry.path)
    if form in PICTURES:
        header = Metadata(sequence=sequence_from_name(entry.path.name), sequence_by_name=True)
        return Acquisition(entry, identify(entry, header, file_digest(entry.path)))
    try:
        series = entry.series or describe(entry.path, entry.frame)
    except CalfuseError as error:
        sound = form == "dicom" and "no image in it" in str(error) and not is_damaged(entry.path)
        header = Metadata(sequence=NO_IMAGE) if sound else file_metadata(entry.path)
        return Acquisition(entry, identify(entry, header), problem=str(error))
    identity = identify(entry, series.metadata)
    if identity.sequence == Fact("mask", GUESS) and _is_mask(series):
        identity = replace(identity, sequence=Fact("mask", PIXELS))
    return Acquisition(entry, identity, series)


def _is_mask(series: Series) -> bool:
    """In a mask, most voxels that are not background have the value of the next but one. In a scan, few do."""
    try:
        voxels = series.read().voxels
    except CalfuseError:  # Judging it fails the same way, and reports it.
        return False
    inside = voxels[:-2] != 0
    return not inside.any() or bool((voxels[:-2] == voxels[2:])[inside].mean() > 0.5) or len(np.unique(voxels)) <= 8


def _without_strays(acquisitions: list[Acquisition]) -> list[Acquisition]:
    """A screenshot or another lone image among the files of a DICOM volume gets no verdict of its own."""
    patients = defaultdict(set)
    for one in (one for one in acquisitions if one.series and one.series.dicom and not one.is_slice):
        for folder in {file.parent for file in one.entry.files}:
            patients[folder].add(one.identity.patient.value)

    def is_stray(one: Acquisition) -> bool:
        entry, beside = one.entry, patients.get(one.entry.path.parent, set())
        is_named = entry.slice is not None or entry.label or entry.forced or entry.exclusion
        same_patient = one.identity.patient.value in beside or (beside and not one.series)
        return bool(one.is_slice and same_patient and not is_named)

    reason = "it is a single image among the files of a DICOM series"
    return [replace(one, entry=replace(one.entry, exclusion=reason)) if is_stray(one) else one for one in acquisitions]


def _study_of(one: Acquisition) -> str:
    """Whatever else is stated of two files, such as their patients, labels or dates, must agree too."""
    entry, identity = one.entry, one.identity
    parts = [identity.study.value, entry.label, "" if entry.case or entry.frame is None else f"frame {entry.frame}"]
    if entry.stated.study or not identity.patient.guessed:
        parts.append(identity.patient.value)
    if not entry.stated.study:  # One BIDS session may take two days.
        parts += [entry.stated.session, entry.stated.date if identity.study.source == BIDS else identity.date.value]
    return "\n".join(parts)


def _joined_by_day(acquisitions: list[Acquisition], names: list[str]) -> list[str]:
    """One patient's scans of one day are one study, whatever their study UIDs.

    An anonymiser may also give all visits one date. So a day that repeats a contrast T1 keeps its studies apart.
    """

    def day_of(one: Acquisition) -> tuple[str, ...] | None:
        identity = one.identity
        is_known = identity.date.value and identity.patient.value and not identity.patient.guessed
        kept_apart = identity.date.guessed or one.entry.stated.study or one.entry.frame is not None
        is_stated = identity.study.guessed and not kept_apart
        if not is_known or one.is_slice or not (identity.study.source == HEADER or is_stated):
            return None
        return identity.patient.value, identity.date.value, one.entry.label, one.entry.stated.session

    first: dict[object, str] = {}
    studies_by_protocol = defaultdict(set)
    for one, name in zip(acquisitions, names, strict=True):
        first.setdefault(day_of(one), name)
        if one.series and one.sequence == CONTRAST_T1:
            studies_by_protocol[day_of(one), one.series.metadata.series, one.series.grid.plane].add(name)
    apart = {None, *(day for (day, *_), studies in studies_by_protocol.items() if len(studies) > 1)}
    return [name if day_of(one) in apart else first[day_of(one)] for one, name in zip(acquisitions, names, strict=True)]


def _repeats(one: Acquisition, group: dict[object, Acquisition]) -> bool:
    paths = {other.entry.path for other in (one, *group.values()) if other.sequence == one.sequence}
    alike = len({path.with_name(series_name(stem(path))) for path in paths}) > 1
    return alike and base_sequence(one.sequence) in (T1, "", *NOT_SCANS)


def _with_unread_files(acquisitions: list[Acquisition], names: list[str]) -> list[str]:
    """A damaged DICOM file or an archive may hold the contrast T1. It joins the nearest study, if only one is."""
    studies_below, dicom_studies = defaultdict(set), set()
    for one, name in zip(acquisitions, names, strict=True):
        if one.series and not one.is_slice and one.sequence not in NOT_SCANS:
            dicom_studies |= {name} if one.series.dicom else set()
            for folder in one.entry.files[0].parents:
                studies_below[folder].add(name)

    def joined(one: Acquisition, name: str) -> str:
        path = one.entry.path
        if not one.problem or one.sequence == NO_IMAGE or one.entry.stated.study or path.is_dir():
            return name
        nearest = next((studies_below[folder] for folder in path.parents if folder in studies_below), set())
        is_empty = path.suffix in ("", ".dcm") and not (path.exists() and path.stat().st_size)
        if file_format(path) == "dicom" or is_empty:
            nearest = nearest & dicom_studies
        elif not path.name.casefold().endswith(_ARCHIVES):
            return name
        return min(nearest) if len(nearest) == 1 else name

    return list(map(joined, acquisitions, names))


def _key(name: str, cell: str, cells: Counter[str], base: Path | None) -> str:
    """A key that came back in studies.csv stays."""
    return cell if cells[cell] == 1 and re.fullmatch("[0-9a-f]{12}", cell) else short_key(name, base)


def _people_apart(studies: list[list[Acquisition]]) -> list[list[Acquisition]]:
    """Studies share a guessed patient only if their paths differ in nothing but the visit and the sequence."""
    guessed = [[one for one in study if one.identity.patient.guessed and not one.is_slice] for study in studies]
    places = ["/".join(filter(None, os.path.commonprefix([one.entry.path_parts for one in own]))) for own in guessed]
    by_patient = defaultdict(set)
    for own, place in zip(guessed, places, strict=True):
        for one in own:
            by_patient[one.identity.patient.value].add(place)

    def named(one: Acquisition, place: str) -> Acquisition:
        patient = one.identity.patient
        if not (place and patient.guessed and len(by_patient[patient.value]) > 1):
            return one
        return replace(one, identity=replace(one.identity, patient=Fact(place, patient.source)))

    return [[named(one, place) for one in study] for study, place in zip(studies, places, strict=True)]
