"""Decoding each file once into a memory-mapped store, which a cache folder keeps for later runs."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from calfuse import processes
from calfuse.data.reader import read_scan, resize
from calfuse.data.scan import to_8_bit
from calfuse.data.thumbnails import THUMBNAIL_SHAPE, thumbnail
from calfuse.errors import CalfuseError
from calfuse.files import atomic_file, write_text

# Raise this when a change to the reader or the thumbnails makes stored pixels stale.
_VERSION = 1
_FILES_AT_ONCE = 256
# For each file, the slices to keep. None keeps them all.
Wanted = Mapping[Path, list[int] | None]


@dataclass(frozen=True)
class Decoded:
    """What a file held. The slices in `numbers` follow each other in the store."""

    numbers: list[int] = field(default_factory=list)
    depth: int = 0
    digest: str = ""
    patient: str = ""
    problem: str = ""


def decode(wanted: Wanted, size: int, cache_dir: Path | None) -> tuple[list[Decoded], np.ndarray]:
    """Each file's outcome, and the store: one record of `pixels` and `thumbnail` for each slice."""
    record = np.dtype([("pixels", "u1", (size, size)), ("thumbnail", "u1", THUMBNAIL_SHAPE)])
    if cache_dir is None:
        with tempfile.TemporaryFile() as store:
            return _fill(store, wanted, size), _mapped(store, record)
    stamps = [(str(path), _stamp(path), numbers) for path, numbers in wanted.items()]
    index = Path(cache_dir, hashlib.sha256(repr((_VERSION, size, stamps)).encode()).hexdigest()[:24] + ".json")
    pixels = index.with_suffix(".slices")
    with FileLock(index.with_suffix(".lock")):
        if not index.exists() or not pixels.exists():
            with atomic_file(pixels) as file:
                files = _fill(file, wanted, size)
            write_text(index, json.dumps([asdict(decoded) for decoded in files]))
    with pixels.open("rb") as file:
        return [Decoded(**fields) for fields in json.loads(index.read_bytes())], _mapped(file, record)


def _stamp(path: Path) -> tuple[int, ...]:
    """Changes whenever the file does. Copying with the old modification time kept still changes ctime."""
    if not os.path.exists(path):
        return ()
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _mapped(store: IO[bytes], record: np.dtype) -> np.ndarray:
    return np.memmap(store, record, mode="r") if store.seek(0, os.SEEK_END) else np.empty(0, record)


def _fill(store: IO[bytes], wanted: Wanted, size: int) -> list[Decoded]:
    files = []
    quiet = None if processes.is_main() else True
    for decoded, records in tqdm(_decode_all(wanted, size), "Reading", len(wanted), False, disable=quiet, delay=1):
        files.append(decoded)
        store.write(records)
    return files


def _decode_all(wanted: Wanted, size: int) -> Iterator[tuple[Decoded, bytes]]:
    paths = list(wanted)
    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        for start in range(0, len(paths), _FILES_AT_ONCE):
            yield from pool.map(lambda path: _decode(path, wanted[path], size), paths[start : start + _FILES_AT_ONCE])


def _decode(path: Path, numbers: list[int] | None, size: int) -> tuple[Decoded, bytes]:
    try:
        scan = read_scan(path)
    except CalfuseError as error:
        return Decoded(problem=str(error)), b""
    kept = [number for number in scan.slices if numbers is None or number in numbers]
    greys = (to_8_bit(scan.slices[number]) for number in kept)
    records = b"".join(resize(grey, size).tobytes() + thumbnail(grey).tobytes() for grey in greys)
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return Decoded(kept, len(scan.slices), digest, scan.patient), records
