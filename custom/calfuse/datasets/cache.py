"""Decoding each file once into a memory-mapped store, which a cache folder keeps for later runs."""

import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import IO

import numpy as np
from tqdm import tqdm

from calfuse import processes
from calfuse.datasets.decoding import DecodedScan, Decoder, Request
from calfuse.errors import CalfuseError
from calfuse.scans.files import atomic_file, locked
from calfuse.scans.formats.reader import voxel_files
from calfuse.scans.formats.sidecars import stem

logger = logging.getLogger(__name__)

# Raise this when a change to the reader, a step or the thumbnails makes stored pixels stale.
_VERSION = 7
_SCANS_AT_ONCE = 32


def decode(
    requests: Sequence[Request], decoder: Decoder, cache_dir: Path | None
) -> tuple[list[DecodedScan], np.ndarray]:
    """Each file's outcome, and the store, with one record for each slice."""
    try:
        if cache_dir is not None and decoder.pipeline.key is not None:
            return _kept(requests, decoder, cache_dir)
        with tempfile.TemporaryFile() as store:
            return _fill(store, requests, decoder), _mapped(store, decoder.record)
    except OSError as error:
        place = cache_dir or tempfile.gettempdir()
        raise CalfuseError(f"Cannot keep the decoded slices in {place}: {error.strerror}.") from error


def _kept(requests: Sequence[Request], decoder: Decoder, cache_dir: Path) -> tuple[list[DecodedScan], np.ndarray]:
    stamps = [(one.entry.files, one.entry.frame, one.numbers, one.masks, one.tumor, *_stamps(one)) for one in requests]
    made_by = _VERSION, decoder.pipeline.key, decoder.record, decoder.two_maps
    name = hashlib.sha256(ascii((made_by, stamps)).encode()).hexdigest()[:24]
    index, pixels = (Path(cache_dir, name + suffix) for suffix in (".json", ".slices"))
    with locked(index.with_suffix(".lock")):
        checksum, _, listing = index.read_bytes().partition(b"\n") if index.exists() else (b"", b"", b"")
        if not pixels.exists() or checksum != _checksum(listing, pixels):
            if pixels.exists() and checksum:
                logger.warning("Warning: the cache %s is damaged, so its files are read again.", pixels)
            with atomic_file(pixels) as file:
                listing = json.dumps([asdict(decoded) for decoded in _fill(file, requests, decoder)]).encode()
            with atomic_file(index) as file:
                file.write(_checksum(listing, pixels) + b"\n" + listing)
    with pixels.open("rb") as file:
        return [DecodedScan(**fields) for fields in json.loads(listing)], _mapped(file, decoder.record)


def _checksum(listing: bytes, pixels: Path) -> bytes:
    with pixels.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.sha256(listing)).hexdigest().encode()


def _stamps(request: Request) -> list[object]:
    entry = request.entry
    beside = [*voxel_files(entry.path), entry.path.with_name(f"{stem(entry.path)}.json")]
    return [entry.mask_labels, *map(_stamp, (*entry.files, *request.masks, *beside))]


def _stamp(path: Path | None) -> tuple[int, ...]:
    """Changes whenever the file does. Copying with the old modification time kept still changes ctime."""
    if path is None or not os.path.exists(path):
        return ()
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _mapped(store: IO[bytes], record: np.dtype) -> np.ndarray:
    return np.memmap(store, record, mode="r") if store.seek(0, os.SEEK_END) else np.empty(0, record)


def _fill(store: IO[bytes], requests: Sequence[Request], decoder: Decoder) -> list[DecodedScan]:
    files = []
    quiet = None if processes.is_main() else True
    outcomes = _decode_all(requests, decoder)
    for decoded, records in tqdm(outcomes, "Reading", len(requests), False, disable=quiet, delay=1):
        files.append(decoded)
        store.write(records)
    return files


def _decode_all(requests: Sequence[Request], decoder: Decoder) -> Iterator[tuple[DecodedScan, bytes]]:
    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        for start in range(0, len(requests), _SCANS_AT_ONCE):
            yield from pool.map(decoder, requests[start : start + _SCANS_AT_ONCE])
