"""What the names of files and folders suggest, where nothing states who and which visit a scan shows."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from calfuse.scans.catalog.classes import is_known_class
from calfuse.scans.catalog.entries import Entry, split_named
from calfuse.scans.formats.reader import PICTURES, VOLUMES, file_format
from calfuse.scans.formats.sidecars import NameFacts, stem
from calfuse.scans.sequences import WORDS, sequence_from_name

_AHEAD, _SURE_VISIT = (re.compile(WORDS[name][0], re.IGNORECASE) for name in ("technique", "visits"))
_TECHNIQUE, _VISIT = (re.compile("|".join(WORDS[name]), re.IGNORECASE) for name in ("technique", "visits"))
_COLLECTION = re.compile("|".join(WORDS["collections"]), re.IGNORECASE)
_DATE = re.compile(r"(?<!\d)((?:19|20)\d\d)-?(0[1-9]|1[0-2])-?(0[1-9]|[12]\d|3[01])(?:\d{6})?(?!\d)")
_WORD = re.compile(rf"{_DATE.pattern}|(?:pre|post|non)[\W_](?:contrast|gad|gd|km)(?![a-z])|[^\W_]+", re.IGNORECASE)
# dcm2niix names a file FOLDER_PROTOCOL_TIME_SERIES, with the time of the study.
_CONVERTED = re.compile(r"([^_]+)_.+_((?:19|20)\d{12})_\d+[^\W_]*")


def read_name(entry: Entry) -> NameFacts:
    """Files of one folder may be one study if their names are the same without the sequence."""
    path = entry.path
    words = _own_words(stem(path) if entry.plain_name is None else entry.plain_name)
    visits = [word for word in [*words, _joined(path.parent.name)] if _VISIT.fullmatch(word)]
    date = _DATE.search(path.name) or _DATE.search(path.parent.name)
    return NameFacts(study=" ".join(words), visit=" ".join(visits), date="-".join(date.groups()) if date else "")


def with_likely_patients(below: Mapping[Path, Sequence[str]], in_class: bool) -> list[Entry]:
    """`below` has each file's path from its set or class. A folder of pictures is a patient only inside a class."""
    folders = {path: tuple(filter(_may_name_someone, parts[:-1])) for path, parts in below.items()}
    parents = defaultdict(set)
    for names in set(folders.values()):
        for depth, name in enumerate(names):
            parents[name].add(names[:depth])
    entries, forms = [], {path: file_format(path) for path in folders}
    plain = _without_series_numbers([path for path, names in folders.items() if names and forms[path] in VOLUMES])
    for path, names in folders.items():
        name = "" if forms[path] in (*PICTURES, "dicom") else plain.get(path, stem(path))
        # A folder's name that several others hold, such as series1, is no patient's.
        numbered = [one for one in names if re.search(r"\d", one) and len(parents[one]) == 1]
        patient = next(filter(None, [*numbered, _leading_number(name), *names]), "")
        path_parts = (*names, "_".join(word for word in _own_words(name) if not _is_visit(word, _SURE_VISIT)))
        patient = patient if in_class or forms[path] not in PICTURES else ""
        entries.append(Entry(path, likely_patient=patient, path_parts=path_parts, plain_name=plain.get(path)))
    return entries


def series_name(name: str) -> str:
    """Without the endings by which dcm2niix tells the files of one series apart."""
    return re.sub(r"(_(ph|real|imaginary|MoCo|ADC|e\d{1,2}|i\d{5}|ROI\d+|(Eq|Tilt|Crop)_\d+))+$", "", name)


def _without_series_numbers(paths: Sequence[Path]) -> dict[Path, str]:
    """Where a folder's files are DESCRIPTION_NUMBER, and neither part repeats, only a visit's words stay."""
    by_folder: dict[Path, dict[Path, tuple[str, ...]]] = defaultdict(dict)
    for path in paths:
        found = re.fullmatch(r"(.+)[_-](\d{1,4})", series_name(stem(path)))
        if found and not _leading_number(found[1]):
            by_folder[path.parent][path] = found.groups()
    plain = {}
    for files in by_folder.values():
        descriptions, numbers = (set(part) for part in zip(*files.values(), strict=True))
        names_sequence = any(map(sequence_from_name, descriptions))
        if names_sequence and 1 < len(descriptions) == len(numbers) == len(set(files.values())):
            for path, (description, _) in files.items():
                plain[path] = "_".join(word for word in _own_words(description) if _is_visit(word, _SURE_VISIT))
    return plain


def _own_words(name: str) -> list[str]:
    """Those that do not describe the sequence."""
    name = series_name(name)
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
