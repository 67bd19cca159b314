"""What the layouts of BraTS, nnU-Net and the Medical Segmentation Decathlon say about their files."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from calfuse.datasets.entries import Entry
from calfuse.reading.kinds import kind_from_name
from calfuse.reading.reader import VOLUMES, file_format
from calfuse.reading.side_files import read_json, stem

# The challenges whose cases all have one type of tumor, by how their files' names start.
_BRATS = {"meningioma": r"brats-men", "glioma": r"brats(1[789]|20|2021)_|brats-(gli|ssa)|brats_\d"}
_CHANNEL = re.compile(r"(.+)_(000\d)")


def with_channels(entries: Sequence[Entry]) -> list[Entry]:
    """Give each channel of a case its `case` and its kind. A 4D file gets an entry for each named channel."""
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


def brats_label(path: Path) -> str:
    return next((label for label, start in _BRATS.items() if re.match(start, path.name, re.IGNORECASE)), "")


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
            return [replace(entry, case=match[1], sequence=_known(names.get(int(match[2]), "")))]
        return [entry]
    frames = [entry.frame] if entry.frame is not None else sorted(names) if len(names) > 1 else [None]
    return [
        replace(entry, case=stem(entry.path), frame=frame, sequence=_known(names.get(frame or 0, "")))
        for frame in frames
    ]


def _known(name: str) -> str:
    return name if kind_from_name(name) else ""
