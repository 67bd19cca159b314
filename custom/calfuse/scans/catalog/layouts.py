"""What the layouts of public sets, nnU-Net and the Medical Segmentation Decathlon say about their files."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from calfuse.scans.catalog.entries import Entry
from calfuse.scans.formats.reader import VOLUMES, file_format
from calfuse.scans.formats.sidecars import read_json, stem
from calfuse.scans.sequences import sequence_from_name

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


@dataclass(frozen=True)
class PublicCase:
    patient: str = ""
    visit: str = ""
    label: str = ""


def public_case(path: Path) -> PublicCase:
    for pattern, label in _CASES.items():
        if found := re.match(pattern, path.name, re.IGNORECASE):
            return PublicCase(found[1], found[2] or "", label)
    return PublicCase()


def with_channels(entries: Sequence[Entry]) -> list[Entry]:
    """Give each channel of a case its `case` and its sequence. A 4D file gets an entry for each named channel."""
    numbered: dict[tuple[Path, str], set[int]] = defaultdict(set)
    volumes = {entry.path for entry in entries if entry.slice is None and _may_have_channels(entry.path)}
    for path in volumes:
        if match := _CHANNEL.fullmatch(stem(path)):
            numbered[path.parent, match[1]].add(int(match[2]))
    names = {folder: _channel_names(folder) for folder in {path.parent for path in volumes}}
    return [
        part
        for entry in entries
        for part in (_channels(entry, names[entry.path.parent], numbered) if entry.path in volumes else [entry])
    ]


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
