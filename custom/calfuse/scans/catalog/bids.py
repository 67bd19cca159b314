"""What the BIDS layout states."""

import functools
import logging
import re
from pathlib import Path

from calfuse.errors import CalfuseError
from calfuse.scans.catalog.dates import as_date
from calfuse.scans.formats.sidecars import BIDS_NAME, NameFacts, stem
from calfuse.scans.sequences import sequence_from_name
from calfuse.scans.tables import read_table

logger = logging.getLogger(__name__)

_DATA_TYPES = ("anat", "dwi", "fmap", "func", "perf")


def bids_name(path: Path) -> NameFacts:
    """Only a name that is BIDS's throughout states a `study`: sub-1_visit2_T1w is of sub-1, and that is all."""
    if not (subject := re.match(r"sub-[^\W_]+", path.name)):
        return NameFacts()
    named = re.search(r"_ses-([^\W_]+)", path.name) or re.fullmatch(r"ses-([^\W_]+)", _visit_folder(path).name)
    session = named[1] if named else ""
    study = f"{_visit_folder(path)} {subject[0]} {session}" if BIDS_NAME.fullmatch(stem(path)) else ""
    return NameFacts(subject[0], session, study)


def bids_date(path: Path) -> str:
    """From the scans.tsv of the file's visit, or else its subject's sessions.tsv."""
    name, folder = bids_name(path), _visit_folder(path)
    if not name.patient:
        return ""
    session = f"ses-{name.visit}"
    scans = folder / (f"{name.patient}_{session}_scans.tsv" if name.visit else f"{name.patient}_scans.tsv")
    own = _dates(scans, "filename").get(path.relative_to(folder).as_posix())
    return own or _dates(folder.parent / f"{name.patient}_sessions.tsv", "session_id").get(session, "")


def is_lesion_mask(path: Path) -> bool:
    """As in sub-1_label-tumor_mask. A mask of the brain is none, nor one that was moved to a template's space."""
    entities, name = _entities(path), stem(path)
    said = " ".join([*(entities.get(key, "") for key in ("label", "desc", "seg")), *dseg_names(path).values()])
    is_mask = name.startswith("sub-") and name.endswith(("_mask", "_dseg", "_roi"))
    native = entities.get("space", "orig").casefold() in ("orig", "t1w", "native", "individual")
    return is_mask and native and bool(re.search(r"(?i)tumou?r|lesion|metasta|oma\b|^L\b", said))


def dseg_names(path: Path) -> dict[int, str]:
    """The names of a `_dseg` file's values, from the nearest table in its data set whose entities it shares."""
    if not stem(path).endswith("_dseg"):
        return {}
    for folder in path.parents[:4]:
        tables = [one for one in folder.glob("*dseg.tsv") if _entities(one).items() <= _entities(path).items()]
        if tables:
            rows = read_table(max(tables, key=lambda one: len(one.name)), ["index", "name"], [])
            return {int(row["index"]): row["name"] for row in rows.to_dict("records") if row["index"].isdigit()}
        if (folder / "dataset_description.json").exists():
            break
    return {}


def outlines(mask: Path, image: Path) -> bool:
    """Whether the two are of one session, and agree in whatever else both state."""
    ours, theirs = _entities(mask), _entities(image)
    one_visit = all(ours.get(key) == theirs.get(key) for key in ("sub", "ses"))
    agree = all(ours[key] == theirs[key] for key in ours.keys() & theirs.keys() & {"acq", "ce", "rec", "run"})
    return one_visit and agree and sequence_from_name(stem(image)) != "mask" and not is_lesion_mask(image)


def _entities(path: Path) -> dict[str, str]:
    return dict(re.findall(r"(?<![^_])([a-z]+)-([^_]+)", stem(path)))


def holds_copies(folder: Path) -> bool:
    """Whether it is where a BIDS set keeps the sources of its scans, or what was made from them."""
    return folder.name in ("derivatives", "sourcedata") and any(path.is_dir() for path in folder.parent.glob("sub-*"))


def _visit_folder(path: Path) -> Path:
    return path.parent.parent if path.parent.name in _DATA_TYPES else path.parent


def _dates(table: Path, key: str) -> dict[str, str]:
    return _read_dates(table, key, table.stat().st_mtime_ns) if table.is_file() else {}


@functools.lru_cache(2)
def _read_dates(table: Path, key: str, version: int) -> dict[str, str]:
    try:
        rows = read_table(table, [key], ["acq_time"])
    except CalfuseError as error:
        logger.warning("Warning: %s", error)
        return {}
    times = dict(zip(rows[key], rows.get("acq_time", []), strict=False))
    if unread := [text for text in times.values() if text not in ("", "n/a") and not as_date(text)]:
        logger.warning("Warning: %s has the acq_time %r, which is left out. Write it as 2024-01-31.", table, unread[0])
    return {name: str(as_date(text) or "") for name, text in times.items()}
