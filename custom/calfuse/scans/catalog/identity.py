"""Who a file shows, when, and in which sequence. Each fact has its source: a statement, or a guess from a name."""

import re
from dataclasses import dataclass

from calfuse.scans.catalog.bids import bids_date, bids_name
from calfuse.scans.catalog.dates import as_date
from calfuse.scans.catalog.entries import Entry
from calfuse.scans.catalog.names import read_name
from calfuse.scans.catalog.public import public_case, public_patient
from calfuse.scans.scan import Metadata
from calfuse.scans.sequences import Contrast, contrast_from_name, sequence_from_name

TABLE, HEADER, BIDS, LAYOUT = "the table", "the header", "BIDS", "a public layout"
PIXELS, GUESS = "the pixels", "folder and file names"
# What anonymisers leave in every file.
_PLACEHOLDER = r"[\W_0x]*|anon(ym(ous|i[sz]ed)?)?|unknown|none|null|n/a|(patient)? ?(id)?|removed|de-?identified"


@dataclass(frozen=True)
class Fact:
    value: str = ""
    source: str = "no source"

    @property
    def guessed(self) -> bool:
        return self.source == GUESS


@dataclass(frozen=True)
class Identity:
    """`study` is alike for the files of one study, and is no text for people. `visit` is a label, such as week12."""

    patient: Fact
    study: Fact
    date: Fact
    visit: Fact
    sequence: Fact
    contrast: Contrast


def identify(entry: Entry, header: Metadata, digest: str = "") -> Identity:
    """Each fact from the first source that gives it. `digest` is the file's SHA-256, which may be a public slice's."""
    bids, case, name = bids_name(entry.path), public_case(entry.path), read_name(entry)
    folder = entry.path.parent
    study = _first(
        (entry.stated.study, _table(entry, "study")),
        (header.study, HEADER),
        (bids.study, BIDS),
        (entry.case and f"{folder} {entry.case}", LAYOUT),
        (f"{folder} {name.study}", LAYOUT if case.patient else GUESS),
    )
    date = _first(
        (str(as_date(entry.stated.date) or entry.stated.date), _table(entry, "date")),
        (bids_date(entry.path), BIDS),
        (header.date, HEADER),
        (name.date, GUESS),
    )
    visit = _first(
        (entry.stated.session, _table(entry, "session")),
        (bids.visit, BIDS),
        (case.visit, LAYOUT),
        (name.visit, GUESS),
    )
    sequence, contrast = _sequence(entry, header, named_by_layout=bool(bids.study or case.patient))
    return Identity(patient_of(entry, header, digest), study, date, visit, sequence, contrast)


def patient_of(entry: Entry, header: Metadata, digest: str = "") -> Fact:
    """A guess here may join several people, which is safe in a split. `find_studies` parts them again."""
    return _first(
        (entry.patient, _table(entry, "patient")),
        ("" if re.fullmatch(_PLACEHOLDER, header.patient.casefold()) else header.patient, HEADER),
        (public_patient(digest), "the public sets' list"),
        (bids_name(entry.path).patient, BIDS),
        (public_case(entry.path).patient, LAYOUT),
        (entry.likely_patient, GUESS),
        (header.study and f"study {header.study}", "DICOM's study, for want of a PatientID"),
    )


def _sequence(entry: Entry, header: Metadata, named_by_layout: bool) -> tuple[Fact, Contrast]:
    """A table that only repeats the file's own sequence leaves what else the file says of its contrast."""
    own = Fact(header.sequence, LAYOUT if named_by_layout else GUESS if header.sequence_by_name else HEADER)
    for text, source in ((entry.stated.sequence, _table(entry, "sequence")), (entry.channel, LAYOUT)):
        if (sequence := sequence_from_name(text)) == header.sequence != "":
            return Fact(sequence, source), header.contrast
        if sequence:
            return Fact(sequence, TABLE if source == GUESS else source), contrast_from_name(text)
    return own if own.value else Fact(), header.contrast


def _table(entry: Entry, column: str) -> str:
    """What studies.csv lists as guessed stays a guess when that table is given back."""
    return GUESS if column in entry.stated.guessed else TABLE


def _first(*sources: tuple[str, str]) -> Fact:
    return next((Fact(value, source) for value, source in sources if value), Fact())
