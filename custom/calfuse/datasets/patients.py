"""The one rule for who a slice's patient is."""

import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from calfuse.datasets.classes import is_known_class, whole_number
from calfuse.datasets.entries import split_named
from calfuse.datasets.public import public_patient
from calfuse.errors import CalfuseError
from calfuse.reading.kinds import kind_from_name

UNKNOWN = "no source"
# What anonymisers leave in every file.
_PLACEHOLDER = r"[\W_0x]*|anon(ym(ous|i[sz]ed)?)?|unknown|none|null|n/a|(patient)? ?(id)?|removed|de-?identified"
_NOT_A_PATIENT = (
    r"ax(ial)?|cor(onal)?|sag(ittal)?|images?(tr|ts)?|scans?|data|raw|dicoms?|nifti|jpe?g|png|aug\w*|"
    r"stud(y|ies)|patients|subjects|cases|cohort|dataset|volumes|mri|derivatives|(batch|part|fold)[\W_]?\d*"
)


def identify(table: str, header: str, digest: str, folder: str, study: str) -> tuple[str, str]:
    """The patient, and where it came from: the first of these sources that names one."""
    sources = {
        "the table": table,
        "DICOM's PatientID": "" if re.fullmatch(_PLACEHOLDER, header.casefold()) else header,
        "the public sets' list": public_patient(digest),
        "folder and file names": folder,
        "DICOM's study, for want of a PatientID": study and f"study {study}",
    }
    return next(((patient, source) for source, patient in sources.items() if patient), ("", UNKNOWN))


def patient_folder(parts: Sequence[str], in_name: str = "") -> str:
    """From a path below a class folder or a set: a BIDS subject, or else the first folder of no other kind.

    `in_name` is a patient's number that the file's name starts with. It outranks a folder that holds no number.
    """
    if subject := next(filter(None, (re.match(r"sub-[^\W_]+", part) for part in parts)), None):
        return subject[0]
    for name in parts[:-1]:
        sequence_alone = kind_from_name(name) and not re.search(r"\d\d", name)
        if not (
            sequence_alone or re.fullmatch(_NOT_A_PATIENT, name.casefold()) or split_named(name) or is_known_class(name)
        ):
            return in_name if re.search(r"\D", in_name) and not re.search(r"\d", name) else name
    return in_name


def patient_column(cells: pd.Series, table: Path) -> pd.Series:
    """Refuse the blanks that merged cells leave in a CSV file, where each would pass for a patient of its own."""
    named = cells != ""
    followed = named & ~named.shift(-1, fill_value=True)
    if named.iloc[0] and cells[named].is_unique and followed.sum() >= max(2, named.sum() / 2):
        raise CalfuseError(
            f"{table}, line {(~named).idxmax()}: the patient is empty, as under a merged cell. "
            "Fill each patient down their rows, or give the workbook itself."
        )
    return cells.map(whole_number)
