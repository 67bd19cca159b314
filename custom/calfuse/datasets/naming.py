"""What the names of volume files say about who and which visit they show."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from calfuse.reading.kinds import WORDS, kind_from_name
from calfuse.reading.side_files import stem

_AHEAD, _TECHNIQUE = (
    re.compile("|".join(lines), re.IGNORECASE) for lines in (WORDS["technique"][:1], WORDS["technique"])
)
_VISIT = re.compile("|".join([*WORDS["visits"], r"(19|20)\d{6}"]), re.IGNORECASE)
# dcm2niix names a file FOLDER_PROTOCOL_TIME_SERIES, with the time of the study.
_CONVERTED = re.compile(r".+_((?:19|20)\d{12})_\d+\w*")
_SERIES_NUMBER = re.compile(r"[1-9]\d{0,3}_((?:[^_]+_){2,}.+)")


@dataclass(frozen=True)
class Name:
    """Files with the same `study` make one. `patient` and `visit` are empty where the name does not tell."""

    study: str
    patient: str = ""
    visit: str = ""


def read_names(paths: Sequence[Path]) -> dict[Path, Name]:
    """dicom2nifti starts each name with its series number, which only the other names tell from a patient's."""
    described = {path: match[1] for path in paths if (match := _SERIES_NUMBER.fullmatch(stem(path)))}
    repeats = Counter((path.parent, description) for path, description in described.items())
    patients = {folder for (folder, _), count in repeats.items() if count > 1}
    series = {path for path in described if path.parent not in patients and kind_from_name(described[path])}
    return {path: Name(str(path.parent)) if path in series else read_name(path) for path in paths}


def read_name(path: Path) -> Name:
    name = stem(path)
    if subject := re.match(r"sub-[^\W_]+", name):
        session = re.search(r"_ses-([^\W_]+)", name)
        visit = session[1] if session else ""
        return Name(f"{_bids_root(path, subject[0])} {subject[0]} {visit}", subject[0], visit)
    if converted := _CONVERTED.fullmatch(name):
        return Name(f"{path.parent} {converted[1]}")
    words = list(re.finditer(r"[^\W_]+", name))
    if not (kept := _identifying([word[0] for word in words])):
        return Name(str(path))
    rest = [word[0] for word, keep in zip(words, kept, strict=True) if keep]
    leading = next(k for k, word in enumerate(words) if not kept[k] or _VISIT.fullmatch(word[0]))
    patient = name[: words[leading - 1].end()] if leading else ""
    return Name(
        f"{path.parent} {' '.join(rest)}", patient if re.search(r"\d", patient) else "", " ".join(rest[leading:])
    )


def visit_folder(path: Path) -> str:
    """The folder's name, if it is one such as week-012 or baseline."""
    return path.parent.name if _VISIT.fullmatch(re.sub(r"[\W_]", "", path.parent.name)) else ""


def _identifying(words: list[str]) -> list[bool]:
    """Which words do not describe the sequence. Nothing, if none names a kind."""
    kinds = [k for k, word in enumerate(words) if kind_from_name(word)]
    if not kinds:
        return []
    kept = [
        k not in kinds and not (_AHEAD if k < kinds[0] else _TECHNIQUE).fullmatch(word) for k, word in enumerate(words)
    ]
    for k in range(kinds[0] + 2, len(words)):  # Siemens names its acceleration so, as in t1_mprage_sag_p2.
        kept[k] = kept[k] and not (re.fullmatch(r"p\d", words[k]) and _TECHNIQUE.fullmatch(words[k - 1]))
    for k in range(1, kinds[-1]):
        # After a patient's number and ahead of the sequence, these name a visit: P01_pre_T1c, P01_T2_T1c.
        word, following, last = words[k].lower(), words[k + 1].lower(), words[kinds[-1]].lower()
        surgery = word in ("pre", "post") and k < kinds[0] and following not in ("contrast", "gd", "gad", "km")
        time_point = word in ("t1", "t2") and bool(re.match(r"c?t[12]", last))
        kept[k] = kept[k] or (kept[k - 1] and (surgery or time_point))
    return kept


def _bids_root(path: Path, subject: str) -> Path:
    """A subject's derivatives belong to the same study as the raw scans."""
    above = [folder.parent for folder in path.parents if folder.name in (subject, "derivatives")]
    return above[-1] if above else path.parent
