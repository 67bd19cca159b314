"""Decoding each file once into a memory-mapped store, which a cache folder keeps for later runs."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import IO

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from calfuse import processes
from calfuse.datasets.decoding import Decoded, Request, decode_together, record_type
from calfuse.files import atomic_file, write_text
from calfuse.transforms.pipeline import Pipeline

# Raise this when a change to the reader, a step or the thumbnails makes stored pixels stale.
_VERSION = 2
_FILES_AT_ONCE = 256


def decode(requests: Sequence[Request], pipeline: Pipeline, cache_dir: Path | None) -> tuple[list[Decoded], np.ndarray]:
    """Each file's outcome, and the store, with one record for each slice."""
    record = record_type(pipeline, any(request.mask for request in requests))
    if cache_dir is None or pipeline.key is None:
        with tempfile.TemporaryFile() as store:
            return _fill(store, requests, pipeline, record), _mapped(store, record)
    stamps = [(request, _stamp(request.path), _stamp(request.mask)) for request in requests]
    index = Path(cache_dir, hashlib.sha256(repr((_VERSION, pipeline.key, stamps)).encode()).hexdigest()[:24] + ".json")
    pixels = index.with_suffix(".slices")
    with FileLock(index.with_suffix(".lock")):
        if not index.exists() or not pixels.exists():
            with atomic_file(pixels) as file:
                files = _fill(file, requests, pipeline, record)
            write_text(index, json.dumps([asdict(decoded) for decoded in files]))
    with pixels.open("rb") as file:
        return [Decoded(**fields) for fields in json.loads(index.read_bytes())], _mapped(file, record)


def _stamp(path: Path | None) -> tuple[int, ...]:
    """Changes whenever the file does. Copying with the old modification time kept still changes ctime."""
    if path is None or not os.path.exists(path):
        return ()
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _mapped(store: IO[bytes], record: np.dtype) -> np.ndarray:
    return np.memmap(store, record, mode="r") if store.seek(0, os.SEEK_END) else np.empty(0, record)


def _fill(store: IO[bytes], requests: Sequence[Request], pipeline: Pipeline, record: np.dtype) -> list[Decoded]:
    files = []
    quiet = None if processes.is_main() else True
    outcomes = _decode_all(requests, pipeline, record)
    for decoded, records in tqdm(outcomes, "Reading", len(requests), False, disable=quiet, delay=1):
        files.append(decoded)
        store.write(records)
    return files


def _decode_all(requests: Sequence[Request], pipeline: Pipeline, record: np.dtype) -> Iterator[tuple[Decoded, bytes]]:
    units = [list(unit) for _, unit in groupby(requests, lambda request: request.series or request.path)]
    work = partial(decode_together, pipeline=pipeline, record=record)
    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        for start in range(0, len(units), _FILES_AT_ONCE):
            yield from chain.from_iterable(pool.map(work, units[start : start + _FILES_AT_ONCE]))
