"""Public sets: where to get the paper's two, whom their files show, and what known layouts say about a file."""

import csv
import functools
import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from calfuse import processes
from calfuse.errors import CalfuseError, first_line
from calfuse.locations import BUNDLE
from calfuse.scans.catalog.entries import Entry
from calfuse.scans.formats.reader import VOLUMES, file_format
from calfuse.scans.formats.sidecars import NameFacts, read_json, stem
from calfuse.scans.sequences import sequence_from_name

logger = logging.getLogger(__name__)

BRISC = "briscdataset/brisc2025/versions/6"
BT_MRI = "masoudnickparvar/brain-tumor-mri-dataset/versions/1"
PATIENT_PREFIX = "figshare-"
# How the public sets' file names start: the patient, and perhaps the visit. Most sets have one type of tumor.
_CASES = {
    r"(BraTS-MEN(?:-RT)?-\d+)-(\d+)": "meningioma",
    r"(BraTS-(?:GLI|SSA)-\d+)-(\d+)": "glioma",
    r"(BraTS-[A-Z]+-\d+)-(\d+)": "",
    r"(BraTS1[789]_[^_]+_[^_]+_\d|BraTS20_[a-z]+_\d+|BraTS(?:2021)?_\d+)()": "glioma",
    r"(UPENN-GBM-\d+)_(\d+)": "glioma",
    r"(UCSF-PDGM-\d+)(?:_(FU\d+d))?": "glioma",
}
_CHANNEL = re.compile(r"(.+)_(000\d)")


def download(handle: str, setting: str = "dataset_dir") -> Path:
    """Fetch a pinned Kaggle set into kagglehub's cache, unless it is there already."""
    import kagglehub

    logger.info("No %s given, so using the public set %s.", setting, handle)
    try:
        return Path(processes.first_on_each_machine(lambda: kagglehub.dataset_download(handle)))
    except Exception as error:  # Network, sign-in and disk errors all have the same remedy.
        raise CalfuseError(
            f"Cannot download {handle} from Kaggle ({first_line(error)[:80]}). Pass --{setting} FOLDER to use "
            "images that you have, or run `make demo` to try calfuse on generated phantoms."
        ) from error


def public_patient(digest: str) -> str:
    """The patient that a public file shows, from its SHA-256, or nothing. The prefix keeps it apart from a user's."""
    return _patients().get(digest[:16], "")


@functools.cache
def _patients() -> dict[str, str]:
    table = BUNDLE / "patients.csv"
    if not table.is_file():  # A packaged bundle holds no patient numbers.
        return {}
    with table.open(newline="") as file:
        return {row["sha256_prefix"]: PATIENT_PREFIX + row["patient"] for row in csv.DictReader(file)}


def public_case(path: Path) -> NameFacts:
    for pattern, label in _CASES.items():
        if found := re.match(pattern, path.name, re.IGNORECASE):
            return NameFacts(found[1], found[2] or "", label=label)
    return NameFacts()


def with_channels(entries: Sequence[Entry]) -> list[Entry]:
    """Give each channel of a case its `case` and its sequence. A 4D file gets an entry for each named channel."""
    numbered: dict[tuple[Path, str], set[int]] = defaultdict(set)
    volumes = {entry.path for entry in entries if entry.slice is None and _may_have_channels(entry.path)}
    for path in volumes:
        if match := _CHANNEL.fullmatch(stem(path)):
            numbered[path.parent, match[1]].add(int(match[2]))
    names = {folder: _channel_names(folder) for folder in {path.parent for path in volumes}}
    parts = (_channels(one, names[one.path.parent], numbered) if one.path in volumes else [one] for one in entries)
    return list(chain.from_iterable(parts))


def _may_have_channels(path: Path) -> bool:
    named = _CHANNEL.fullmatch(stem(path)) or path.parent.name.casefold() in ("imagestr", "imagests")
    return bool(named) and file_format(path) in VOLUMES


def _channel_names(folder: Path) -> dict[int, str]:
    fields = read_json(folder.parent / "dataset.json") or read_json(folder / "dataset.json")
    names = fields.get("channel_names") or fields.get("modality")
    return {int(k): str(name) for k, name in names.items() if k.isdigit()} if isinstance(names, dict) else {}


def _channels(entry: Entry, names: dict[int, str], numbered: dict[tuple[Path, str], set[int]]) -> list[Entry]:
    if match := _CHANNEL.fullmatch(stem(entry.path)):
        # With no dataset.json, case_0000 and case_0001 are two patients, and case7_0000 and case7_0001 one.
        if names or (re.search(r"\d", match[1]) and 0 in numbered[entry.path.parent, match[1]]):
            return [_of_case(entry, match[1], names.get(int(match[2]), ""))]
        return [entry]
    frames = [entry.frame] if entry.frame is not None else sorted(names) if len(names) > 1 else [None]
    return [_of_case(replace(entry, frame=frame), stem(entry.path), names.get(frame or 0, "")) for frame in frames]


def _of_case(entry: Entry, case: str, channel: str) -> Entry:
    guess = {"likely_patient": entry.likely_patient or case, "path_parts": (*entry.path_parts[:-1], case)}
    return replace(entry, case=case, channel=channel if sequence_from_name(channel) else "", **guess)  # type: ignore[arg-type]
