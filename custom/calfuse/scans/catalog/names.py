"""What the names of files and folders suggest, where nothing states who and which visit a scan shows."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from calfuse.scans.catalog.classes import is_known_class
from calfuse.scans.catalog.entries import Entry, split_named
from calfuse.scans.formats.reader import PICTURES, file_format
from calfuse.scans.formats.sidecars import stem
from calfuse.scans.sequences import WORDS, sequence_from_name

_AHEAD, _TECHNIQUE, _SURE_VISIT, _VISIT, _COLLECTION = (
    re.compile("|".join(lines), re.IGNORECASE)
    for lines in (
        WORDS["technique"][:1],
        WORDS["technique"],
        WORDS["visits"][:1],
        WORDS["visits"],
        WORDS["collections"],
    )
)
_DATE = re.compile(r"(?<!\d)((?:19|20)\d\d)-?(0[1-9]|1[0-2])-?(0[1-9]|[12]\d|3[01])(?:\d{6})?(?!\d)")
_WORD = re.compile(rf"{_DATE.pattern}|(?:pre|post|non)[\W_](?:contrast|gad|gd|km)(?![a-z])|[^\W_]+", re.IGNORECASE)
# dcm2niix names a file FOLDER_PROTOCOL_TIME_SERIES, with the time of the study.
_CONVERTED = re.compile(r"([^_]+)_.+_((?:19|20)\d{12})_\d+[^\W_]*")


@dataclass(frozen=True)
class Name:
    """Files of one folder may be one study if their `study` is the same, which is the name without its sequence."""

    study: str
    visit: str
    date: str


def read_name(path: Path) -> Name:
    words = _own_words(stem(path))
    visits = [word for word in [*words, _joined(path.parent.name)] if _VISIT.fullmatch(word)]
    date = _DATE.search(path.name) or _DATE.search(path.parent.name)
    return Name(" ".join(words), " ".join(visits), "-".join(date.groups()) if date else "")


def with_likely_patients(below: Mapping[Path, Sequence[str]], in_class: bool) -> list[Entry]:
    """`below` has each file's path from its set or class. A folder of pictures is a patient only inside a class."""
    folders = {path: tuple(filter(_may_name_someone, parts[:-1])) for path, parts in below.items()}
    parents = defaultdict(set)
    for names in set(folders.values()):
        for depth, name in enumerate(names):
            parents[name].add(names[:depth])
    entries = []
    for path, names in folders.items():
        form = file_format(path)
        name = "" if form in (*PICTURES, "dicom") else stem(path)
        # A folder's name that several others hold, such as series1, is no patient's.
        numbered = [one for one in names if re.search(r"\d", one) and len(parents[one]) == 1]
        patient = next(filter(None, [*numbered, _leading_number(name), *names]), "")
        path_parts = (*names, "_".join(word for word in _own_words(name) if not _is_visit(word, _SURE_VISIT)))
        entries.append(
            Entry(path, likely_patient=patient if in_class or form not in PICTURES else "", path_parts=path_parts)
        )
    return entries


def _own_words(name: str) -> list[str]:
    """Those that do not describe the sequence."""
    if converted := _CONVERTED.fullmatch(name):
        return list(converted.groups())
    words = [found[0] for found in _WORD.finditer(name)]
    sequences = [place for place, word in enumerate(words) if sequence_from_name(word)]
    if not sequences:
        return words
    described = [(_AHEAD if place < sequences[0] else _TECHNIQUE).fullmatch(word) for place, word in enumerate(words)]
    return [word for place, word in enumerate(words) if place not in sequences and not described[place]]


def _leading_number(name: str) -> str:
    """The start of a name up to its visit or its sequence, if that holds a number."""
    own = _own_words(name)
    for word in _WORD.finditer(name):
        if word[0] not in own or _is_visit(word[0], _VISIT):
            start = name[: word.start()].rstrip("_-. ")
            return start if re.search(r"\d", start) else ""
    return ""


def _may_name_someone(folder: str) -> bool:
    sequence_alone = sequence_from_name(folder) and not re.search(r"\d\d", folder)
    general = _COLLECTION.fullmatch(folder) or split_named(folder) or is_known_class(folder)
    return not (sequence_alone or general or _is_visit(_joined(folder), _SURE_VISIT))


def _is_visit(word: str, pattern: re.Pattern[str]) -> bool:
    return bool(pattern.fullmatch(word) or _DATE.fullmatch(word))


def _joined(folder: str) -> str:
    return re.sub(r"[\W_]", "", folder)
