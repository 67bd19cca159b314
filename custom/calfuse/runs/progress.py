"""What `predict` has finished, kept as it goes, so that a stopped run can continue."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from calfuse.datasets.entries import Entry
from calfuse.datasets.studies import Study
from calfuse.files import write_text
from calfuse.inference.tables import Rows


def signature(item: Entry | Study) -> str:
    """It changes with any of the files, and with anything that a table says of them."""
    entries = item.entries if isinstance(item, Study) else [item]
    known = [(entry, [_stamp(path) for path in entry.files]) for entry in entries]
    described = [volume.series.about for volume in item.volumes] if isinstance(item, Study) else []
    return hashlib.sha256(ascii((known, described)).encode()).hexdigest()[:24]


def _stamp(path: Path) -> tuple[object, ...]:
    return (path, path.stat().st_size, path.stat().st_mtime_ns) if os.path.exists(path) else (path,)


class Progress:
    """One file for each study, and for each batch of single slices. Each is written whole or not at all."""

    def __init__(self, output_dir: Path) -> None:
        self.folder = output_dir / "progress"

    def keep(self, name: str, rows: Mapping[str, Rows]) -> None:
        """`rows` are by signature."""
        write_text(self.folder / f"{name}.json", json.dumps({key: asdict(part) for key, part in rows.items()}))

    def done(self) -> set[str]:
        """Whatever could not be read is not done, since its cause may be gone."""
        return {key for key, rows in self._kept() if not rows.unreadable}

    def gather(self, signatures: Sequence[str]) -> Rows:
        wanted = set(signatures)
        kept = {key: rows for key, rows in self._kept() if key in wanted}
        return Rows.join(kept[key] for key in signatures if key in kept)

    def _kept(self) -> Iterator[tuple[str, Rows]]:
        paths: Iterable[Path] = sorted(self.folder.glob("*.json"))
        for path in paths:
            try:
                yield from [(key, Rows(**tables)) for key, tables in json.loads(path.read_bytes()).items()]
            except (AttributeError, TypeError, ValueError):  # Its work is done again.
                continue
