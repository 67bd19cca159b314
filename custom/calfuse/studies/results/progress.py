"""What `predict` has finished, kept as it goes, so that a stopped run can continue."""

import dataclasses
import hashlib
import json
import os
import types
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from calfuse.scans.catalog.entries import Entry
from calfuse.scans.catalog.studies import Study, short_key
from calfuse.scans.files import write_text
from calfuse.studies.results.legacy import results_of_rows
from calfuse.studies.results.records import Results


@dataclass(frozen=True)
class _Kept:
    """One study's results, from the file that `key` names."""

    key: str
    signature: str
    results: Results


class Progress:
    """One file for each study. Each is written whole or not at all."""

    def __init__(self, output_dir: Path) -> None:
        self.output_dir, self.folder = output_dir, output_dir / "progress"

    def with_free_keys(self, studies: Sequence[Study]) -> list[Study]:
        """A key holds a relative path, which a study from another folder may share with one that is kept."""
        given = {name for study in studies for name in _inputs(study)}
        others = [one for one in self._kept if given.isdisjoint(one.results.inputs)]
        taken = {one.key for one in others if any(os.path.exists(scan.path) for scan in one.results.scans)}
        keys = [short_key(f"{one.key} {_inputs(one)[0]}") if one.key in taken else one.key for one in studies]
        return [replace(one, key=key) for one, key in zip(studies, keys, strict=True)]

    def pending(self, studies: Sequence[Study]) -> list[Study]:
        """Whatever could not be read is not done, since its cause may be gone. Nor is a study that has lost a file."""
        done = {
            one.signature
            for one in self._kept
            if not one.results.unreadable and all((self.output_dir / name).exists() for name in one.results.files)
        }
        return [study for study in studies if _signature(study) not in done]

    def forget(self, studies: Sequence[Study]) -> set[str]:
        """Drop whatever was kept of these studies' files, under any key. Returns those keys."""
        given = {name for study in studies for name in _inputs(study)}
        keys = {study.key for study in studies}
        stale = {one.key for one in self._kept if given.intersection(one.results.inputs) or one.key in keys}
        for key in stale:
            (self.folder / f"{key}.json").unlink()
        return stale

    def keep(self, studies: Mapping[Study, Results]) -> None:
        for study, results in studies.items():
            stored = dataclasses.asdict(replace(results, inputs=_inputs(study)))
            write_text(self.folder / f"{study.key}.json", json.dumps({_signature(study): stored}))

    def gather(self, studies: Sequence[Study]) -> Results:
        """These studies' results in their order, and then those of earlier runs into the folder."""
        places = {study.key: place for place, study in enumerate(studies)}

        def order(one: _Kept) -> tuple[int, str]:
            return places.get(one.key, len(places)), min(one.results.inputs, default="")

        return Results.join(one.results for one in sorted(self._kept, key=order))

    @cached_property
    def _kept(self) -> list[_Kept]:
        kept = []
        for path in sorted(self.folder.glob("*.json")):
            try:
                ((signature, stored),) = json.loads(path.read_bytes()).items()
                results = results_of_rows(stored) if "lesions" in stored else _from_json(Results, stored)
            except (AttributeError, KeyError, TypeError, ValueError):  # The file is damaged, so its work is done again.
                continue
            kept.append(_Kept(path.stem, signature, results))
        return kept


def _from_json(hint: Any, value: Any) -> Any:
    """The reverse of `dataclasses.asdict`, for a value of this type."""
    options = typing.get_args(hint) if isinstance(hint, types.UnionType) else (hint,)
    if isinstance(value, list) and typing.get_origin(hint):
        return typing.get_origin(hint)(_from_json(typing.get_args(hint)[0], item) for item in value)
    for record in filter(dataclasses.is_dataclass, options if isinstance(value, dict) else ()):
        hints = typing.get_type_hints(record)
        if hints.keys() >= value.keys():
            return record(**{name: _from_json(hints[name], item) for name, item in value.items()})  # type: ignore[operator]
    return value


def _signature(study: Study) -> str:
    """It changes with any of the files, and with anything that is known of them."""
    known = [(one.entry, one.identity, one.name, _stamps(one.entry)) for one in study.acquisitions]
    return hashlib.sha256(ascii((study.key, known)).encode()).hexdigest()[:24]


def _inputs(study: Study) -> list[str]:
    entries = [one.entry for one in study.acquisitions]
    return [f"{path} {entry.frame} {entry.slice}" for entry in entries for path in entry.files]


def _stamps(entry: Entry) -> list[tuple[object, ...]]:
    paths = filter(None, (*entry.files, *(entry.masks if entry.outlined_by else ())))
    return [(one, one.stat().st_size, one.stat().st_mtime_ns) if os.path.exists(one) else (one,) for one in paths]
