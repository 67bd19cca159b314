"""What `predict` has finished, kept as it goes, so that a stopped run can continue."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from calfuse.catalog.entries import Entry
from calfuse.catalog.studies import Study, short_key
from calfuse.files import write_text
from calfuse.inference.finding import NONE_SEEN, POSSIBLE, SEEN
from calfuse.results.rows import Row, Rows


@dataclass(frozen=True)
class _Kept:
    """One study's rows, from the file that `key` names."""

    key: str
    signature: str
    rows: Rows

    @property
    def inputs(self) -> set[str]:
        """Release 0.3.0 did not list them, and its rows name them."""
        named = [*self.rows.scans, *self.rows.slices, *self.rows.passed_over]
        return set(self.rows.inputs) or {_input(row["path"], row.get("frame"), None) for row in named}


class Progress:
    """One file for each study. Each is written whole or not at all."""

    def __init__(self, output_dir: Path) -> None:
        self.output_dir, self.folder = output_dir, output_dir / "progress"

    def with_free_keys(self, studies: Sequence[Study]) -> list[Study]:
        """A key holds a relative path, which a study from another folder may share with one that is kept."""
        given = {name for study in studies for name in _inputs(study)}
        others = [one for one in self._kept if not one.inputs & given]
        taken = {one.key for one in others if any(os.path.exists(row["path"]) for row in one.rows.scans)}
        return [
            replace(one, key=short_key(f"{one.key} {_inputs(one)[0]}")) if one.key in taken else one for one in studies
        ]

    def pending(self, studies: Sequence[Study]) -> list[Study]:
        """Whatever could not be read is not done, since its cause may be gone. Nor is a study that has lost a file."""
        done = {
            one.signature
            for one in self._kept
            if not one.rows.unreadable and all((self.output_dir / name).exists() for name in one.rows.files)
        }
        return [study for study in studies if _signature(study) not in done]

    def forget(self, studies: Sequence[Study]) -> set[str]:
        """Drop whatever was kept of these studies' files, under any key. Returns those keys."""
        given, keys = {name for study in studies for name in _inputs(study)}, {study.key for study in studies}
        stale = {one.key for one in self._kept if one.inputs & given or one.key in keys}
        for key in stale:
            (self.folder / f"{key}.json").unlink()
        return stale

    def keep(self, studies: Mapping[Study, Rows]) -> None:
        for study, rows in studies.items():
            tables = vars(replace(rows, inputs=_inputs(study)))
            write_text(self.folder / f"{study.key}.json", json.dumps({_signature(study): tables}))

    def gather(self, studies: Sequence[Study], absent: str) -> Rows:
        """These studies' rows in their order, and then those of earlier runs into the folder."""
        places = {study.key: place for place, study in enumerate(studies)}
        ordered = sorted(self._kept, key=lambda one: (places.get(one.key, len(places)), min(one.inputs, default="")))
        rows = Rows.join(one.rows for one in ordered)
        return replace(rows, scans=[_with_presence(row, absent) for row in rows.scans])

    @cached_property
    def _kept(self) -> list[_Kept]:
        kept = []
        for path in sorted(self.folder.glob("*.json")):
            try:
                kept += [
                    _Kept(path.stem, name, Rows(**tables)) for name, tables in json.loads(path.read_bytes()).items()
                ]
            except (AttributeError, TypeError, ValueError):  # Its work is done again.
                continue
        return kept


def _with_presence(row: Row, absent: str) -> Row:
    """Release 0.3.0 kept none. A scan that it deferred may have shown a spot, so that one is not cleared."""
    if "presence" in row or "prediction" not in row:
        return row
    tumor_probability = 1 - row.get(f"p_{absent}", 0)
    if row["prediction"] == absent:
        return row | {"presence": POSSIBLE if row["defer"] else NONE_SEEN, "tumor_probability": tumor_probability}
    return row | {
        "presence": SEEN,
        "tumor_probability": tumor_probability,
        "type_confidence": row["confidence"] / tumor_probability,
    }


def _signature(study: Study) -> str:
    """It changes with any of the files, and with anything that is known of them."""
    known = [(one.entry, one.identity, one.name, _stamps(one.entry)) for one in study.acquisitions]
    return hashlib.sha256(ascii((study.key, known)).encode()).hexdigest()[:24]


def _stamps(entry: Entry) -> list[tuple[object, ...]]:
    return [_stamp(path) for path in (*entry.files, *(entry.masks if entry.outlined_by else ())) if path]


def _stamp(path: Path) -> tuple[object, ...]:
    return (path, path.stat().st_size, path.stat().st_mtime_ns) if os.path.exists(path) else (path,)


def _inputs(study: Study) -> list[str]:
    entries = [one.entry for one in study.acquisitions]
    return [_input(path, entry.frame, entry.slice) for entry in entries for path in entry.files]


def _input(path: object, frame: int | None, picked: int | None) -> str:
    return f"{path} {frame} {picked}"
