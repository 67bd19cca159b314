"""Entries sorted into studies, from their headers alone."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from calfuse.datasets.entries import Entry
from calfuse.datasets.naming import Name, read_names, visit_folder
from calfuse.datasets.patients import identify
from calfuse.datasets.visits import as_date, session_date
from calfuse.errors import CalfuseError
from calfuse.reading.kinds import contrast_from_name, kind_from_name
from calfuse.reading.reader import PICTURES, describe, file_format
from calfuse.reading.scan import Scan, Series
from calfuse.reading.side_files import stem


@dataclass(frozen=True, eq=False)
class Volume:
    """An entry that is a whole scan. Its series' `about` has all that the table, the layout and the header say."""

    entry: Entry
    series: Series
    visit: str = ""

    def read(self) -> Scan:
        scan = self.series.read()
        return replace(scan, about=replace(self.series.about, kind=self.series.about.kind or scan.about.kind))


@dataclass(frozen=True, eq=False)
class Study:
    """One visit of one patient. `key` names nobody, and does not depend on the other studies or on where the set lies.

    A file whose header cannot be read is a study of its own, with no volume and a `problem`.
    """

    key: str
    entries: list[Entry]
    volumes: list[Volume]
    problem: str = ""


def sort_entries(entries: Sequence[Entry], base: Path | None = None) -> list[Entry | Study]:
    """Single slices stay entries, and each study stands where its first volume did. Keys hold paths from `base`."""
    described = [(entry, _describe(entry)) for entry in entries]
    names = read_names([entry.path for entry, one in described if isinstance(one, Series) and not one.dicom])
    studies: dict[str, Study] = {}
    seen: dict[str, set[object]] = defaultdict(set)
    listed: list[Entry | Study] = []
    for entry, series in described:
        if series is None:
            listed.append(entry)
            continue
        name = names.get(entry.path, Name(str(entry.files[0])))
        volume = _volume(entry, series, name) if isinstance(series, Series) else None
        key = short_key(_identity(volume, name) if volume else str(entry.path), base)
        if key not in studies:
            studies[key] = Study(key, [], [], "" if volume else str(series))
            listed.append(studies[key])
        studies[key].entries.append(entry)
        if volume and (entry.files, entry.frame) not in seen[key]:  # A table may name a volume twice.
            seen[key].add((entry.files, entry.frame))
            studies[key].volumes.append(volume)
    return listed


def short_key(text: str, base: Path | None = None) -> str:
    relative = text.replace(str(base), "") if base and base.parent != base else text
    return hashlib.sha256(os.fsencode(relative)).hexdigest()[:12]


def _describe(entry: Entry) -> Series | str | None:
    """The volume, or what is wrong with its header, or None for a single slice."""
    if entry.series:
        return entry.series
    if entry.slice is not None or file_format(entry.path) in PICTURES:
        return None
    try:
        series = describe(entry.path, entry.frame)
    except CalfuseError as error:
        return None if "no image in it" in str(error) else str(error)
    return series if series.grid.depth > 1 else None


def _volume(entry: Entry, series: Series, name: Name) -> Volume:
    about, own = series.about, dict(entry.extra)
    if kind_from_name(sequence := own.get("sequence") or entry.sequence):
        about = replace(about, kind=kind_from_name(sequence), contrast=contrast_from_name(sequence))
    patient = identify(entry.patient, about.patient, "", entry.patient_folder or entry.case, about.study)[0]
    described = f"{about.series or stem(series.files[0])} {entry.sequence}".strip()
    when = str(as_date(own.get("date", "")) or own.get("date") or session_date(entry.path, name.patient, name.visit))
    about = replace(about, patient=patient, series=described, date=when or about.date)
    return Volume(entry, replace(series, about=about), own.get("session") or name.visit or visit_folder(entry.path))


def _identity(volume: Volume, name: Name) -> str:
    """A table that gives two volumes other patients, labels or dates keeps them apart, whatever their names."""
    entry, about = volume.entry, volume.series.about
    visit = about.study or (f"{entry.path.parent} {entry.case}" if entry.case else name.study)
    frame = "" if entry.case or entry.frame is None else f"frame {entry.frame}"
    return "\n".join(
        [about.patient, visit, frame, entry.label, *(dict(entry.extra).get(name, "") for name in ("date", "session"))]
    )
