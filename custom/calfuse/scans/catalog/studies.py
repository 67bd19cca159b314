"""Entries sorted into studies, from their headers alone. A guess may keep scans apart, and never hides one."""

import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from calfuse.errors import CalfuseError
from calfuse.scans.catalog.entries import Entry
from calfuse.scans.catalog.identity import BIDS, Fact, Identity, identify
from calfuse.scans.formats.dicom_series import is_damaged
from calfuse.scans.formats.reader import PICTURES, describe, file_digest, file_format
from calfuse.scans.formats.sidecars import file_metadata, stem
from calfuse.scans.scan import Metadata, Series
from calfuse.scans.sequences import NO_IMAGE, NOT_SCANS, T1, base_sequence, sequence_from_name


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
        return f"{own or stem(self.entry.files[0])} {self.entry.channel}".strip()

    @property
    def is_slice(self) -> bool:
        """Whether it is a picture, a file of one slice, or one slice picked from a volume."""
        if self.entry.slice is not None:
            return True
        return self.series.grid.depth == 1 if self.series else file_format(self.entry.path) in PICTURES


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
    acquisitions = [_acquisition(entry) for entry in entries]
    names = _with_damaged_files(acquisitions, [_study_of(one) for one in acquisitions])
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
    return Acquisition(entry, identify(entry, series.metadata), series)


def _study_of(one: Acquisition) -> str:
    """Whatever else is stated of two files, such as their patients, labels or dates, must agree too."""
    entry, identity = one.entry, one.identity
    parts = [identity.study.value, entry.label, "" if entry.case or entry.frame is None else f"frame {entry.frame}"]
    if entry.stated.study or not identity.patient.guessed:
        parts.append(identity.patient.value)
    if not entry.stated.study:  # One BIDS session may take two days.
        parts += [entry.stated.session, entry.stated.date if identity.study.source == BIDS else identity.date.value]
    return "\n".join(parts)


def _repeats(one: Acquisition, group: dict[object, Acquisition]) -> bool:
    alike = [other for other in group.values() if other.sequence == one.sequence and other.entry.path != one.entry.path]
    return bool(alike) and base_sequence(one.sequence) in (T1, "", *NOT_SCANS)


def _with_damaged_files(acquisitions: list[Acquisition], names: list[str]) -> list[str]:
    """A lost DICOM file may be a contrast T1's. It joins the study whose folder is the nearest, if only one is."""
    below = defaultdict(set)
    for one, name in zip(acquisitions, names, strict=True):
        if one.series and one.series.dicom and not one.is_slice:
            for folder in one.entry.files[0].parents:
                below[folder].add(name)

    def joined(one: Acquisition, name: str) -> str:
        path = one.entry.path
        if not one.problem or one.sequence == NO_IMAGE or one.entry.stated.study or path.is_dir():
            return name
        lost = file_format(path) == "dicom" or (
            path.suffix in ("", ".dcm") and not (path.exists() and path.stat().st_size)
        )
        nearest = next((below[folder] for folder in path.parents if folder in below), set())
        return min(nearest) if lost and len(nearest) == 1 else name

    return list(map(joined, acquisitions, names))


def _key(name: str, cell: str, cells: Counter[str], base: Path | None) -> str:
    """A key that came back in studies.csv stays."""
    return cell if cells[cell] == 1 and re.fullmatch("[0-9a-f]{12}", cell) else short_key(name, base)


def _people_apart(studies: list[list[Acquisition]]) -> list[list[Acquisition]]:
    """Studies share a guessed patient only if their paths differ in nothing but the visit and the sequence."""
    guessed = [[one for one in study if one.identity.patient.guessed and not one.is_slice] for study in studies]
    path_parts_by_study = [
        "/".join(filter(None, os.path.commonprefix([one.entry.path_parts for one in own]))) for own in guessed
    ]
    by_patient = defaultdict(set)
    for own, path_parts in zip(guessed, path_parts_by_study, strict=True):
        for one in own:
            by_patient[one.identity.patient.value].add(path_parts)

    def named(one: Acquisition, path_parts: str) -> Acquisition:
        patient = one.identity.patient
        if not (path_parts and patient.guessed and len(by_patient[patient.value]) > 1):
            return one
        return replace(one, identity=replace(one.identity, patient=Fact(path_parts, patient.source)))

    return [
        [named(one, path_parts) for one in study]
        for study, path_parts in zip(studies, path_parts_by_study, strict=True)
    ]
