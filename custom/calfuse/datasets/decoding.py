"""Decoding each scan once into a memory-mapped store of preprocessed slices, which a cache folder can keep."""

import hashlib
import json
import logging
import os
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from calfuse import processes
from calfuse.errors import CalfuseError
from calfuse.scans.catalog.entries import Entry
from calfuse.scans.files import atomic_file, locked, write_bytes
from calfuse.scans.formats.reader import PICTURES, file_digest, file_format, read_scan, voxel_files
from calfuse.scans.formats.sidecars import stem
from calfuse.scans.masks.mask import check_outlined, mask_for
from calfuse.scans.preprocessing.head import extent
from calfuse.scans.preprocessing.pipeline import Pipeline, onto_square
from calfuse.scans.scan import Scan, to_8_bit
from calfuse.scans.sequences import sequence_from_pixels

logger = logging.getLogger(__name__)

# Pictures are decoded side by side. Volumes take turns, so that the limit on one bounds the memory.
_ONE_VOLUME = threading.Lock()

THUMBNAIL_SHAPE = (2, 64, 64)
_WORKING_SIZE = 256
# A head that fills less of the frame is too small in the second view to tell from another.
_MIN_AREA = 0.3

# Raise this when a change to the reader, a step or the thumbnails makes stored pixels stale.
_VERSION = 7
_SCANS_AT_ONCE = 32


@dataclass(frozen=True)
class Request:
    """`numbers` are the slices to keep of the entry's scan, or None for all. `masks` are those to read with it."""

    entry: Entry
    numbers: list[int] | None = None
    masks: tuple[Path | None, ...] = ()
    # The label, if it says of the whole scan that there is a tumor.
    tumor: str = ""


@dataclass(frozen=True)
class DecodedScan:
    """What a scan held. The slices in `numbers` follow each other in the store, and each has its file's digest."""

    numbers: list[int] = field(default_factory=list)
    digests: list[str] = field(default_factory=list)
    depth: int = 0
    patient: str = ""
    study: str = ""
    sequence: str = ""
    warning: str = ""
    # The cause, by the file that could not be read.
    problems: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Decoder:
    pipeline: Pipeline
    masks: bool = False
    # Whether a mask is stored at half its value in the rest of a lesion, outside the entry's `mask_labels`.
    two_maps: bool = False

    @property
    def record(self) -> np.dtype:
        """`affine` leads from `pixels` to the slice as read. `area` is the number of its own pixels in its mask."""
        square = (self.pipeline.size,) * 2
        fields: list[Any] = [("pixels", "u1" if self.pipeline.eight_bit else "f4", square), ("affine", "f8", (2, 3))]
        fields += [("shows_head", "?"), ("area", "i4"), ("thumbnail", "u1", THUMBNAIL_SHAPE)]
        if self.masks:
            fields.append(("mask", "u1", square))
        return np.dtype(fields)

    def __call__(self, request: Request) -> tuple[DecodedScan, bytes]:
        entry = request.entry
        with nullcontext() if file_format(entry.path) in PICTURES else _ONE_VOLUME:
            try:
                scan = entry.series.read() if entry.series else read_scan(entry.path, entry.frame)
                mask = self._mask(scan, request) if request.masks else None
            except CalfuseError as error:
                return DecodedScan(problems={str(entry.path): str(error)}), b""
            return self._records(request, scan, mask)

    def _mask(self, scan: Scan, request: Request) -> np.ndarray:
        mask = mask_for(scan, request.masks, request.entry.mask_labels)
        if request.tumor and scan.grid.depth > 1:
            check_outlined(mask, request.tumor)
        return np.where(mask.outline, np.uint8(255), mask.whole * np.uint8(128 if self.two_maps else 0))

    def _records(self, request: Request, scan: Scan, mask: np.ndarray | None) -> tuple[DecodedScan, bytes]:
        kept = [number for number in scan.slices if request.numbers is None or number in request.numbers]
        records, survey = np.zeros(len(kept), self.record), scan.survey
        outlines = {} if mask is None else scan.by_number(mask)
        for row, number in zip(records, kept, strict=True):
            values = scan.slices[number]
            grey, row["affine"] = self.pipeline(values, survey, scan.grid.spacing)
            row["pixels"] = np.rint(grey * 255) if self.pipeline.eight_bit else grey
            row["shows_head"] = survey.shows_head(values)
            row["thumbnail"] = thumbnail(to_8_bit(values))
            if outlines:
                row["area"] = np.count_nonzero(outlines[number])
                row["mask"] = onto_square(outlines[number], row["affine"], self.pipeline.size)
        metadata, digests = scan.metadata, digests_of(scan)
        decoded = DecodedScan(
            numbers=kept,
            digests=[digests[number] for number in kept],
            depth=len(scan.slices),
            patient=metadata.patient,
            study=metadata.study,
            sequence=metadata.sequence or sequence_from_pixels(survey.sample),
            warning=metadata.warning,
            problems={str(path): problem for path, problem in scan.unreadable.items()},
        )
        return decoded, records.tobytes()


def digests_of(scan: Scan) -> dict[int, str]:
    """The SHA-256 of each slice's file."""
    sources = [source for source in scan.sources if source and source.path]
    by_path = {path: file_digest(path) for path in {source.path for source in sources} if path}
    return {source.number: by_path[source.path] for source in sources if source.path}


def thumbnail(grey: np.ndarray) -> np.ndarray:
    """The head alone, which padding does not move; and the whole frame, which a change of contrast does not."""
    views = np.zeros(THUMBNAIL_SHAPE, np.uint8)
    picture = Image.fromarray(_without_bright_frame(grey))
    small = np.asarray(picture.resize((_WORKING_SIZE, _WORKING_SIZE), Image.Resampling.BILINEAR), dtype=np.float32)
    height = small - np.percentile(small[::4, ::4], 5)
    if height.max() < 1:
        return views
    # The head's own mean sets the threshold, so the amount of background does not.
    threshold = 0.0
    for _ in range(4):
        threshold = 0.4 * height[height > threshold].mean()
    inside = np.clip(2 * height / threshold - 1.5, 0, 1)
    (left, right), (top, bottom) = (np.divide(extent(inside.sum(axis), 0.001), _WORKING_SIZE) for axis in (0, 1))
    box = (left * picture.width, top * picture.height, right * picture.width, bottom * picture.height)
    views[0] = np.asarray(picture.resize(THUMBNAIL_SHAPE[1:], Image.Resampling.BILINEAR, box=box))
    if (right - left) * (bottom - top) >= _MIN_AREA:
        views[1] = np.asarray(picture.resize(THUMBNAIL_SHAPE[1:], Image.Resampling.BILINEAR))
    return views


def _without_bright_frame(grey: np.ndarray) -> np.ndarray:
    """Drop white or grey padding, which would pass for part of the head."""
    for _ in range(2):
        sample = grey[:, :: max(1, grey.shape[1] // 64)].astype(np.float32)
        frame = (sample.std(1) < 8) & (sample.mean(1) > np.percentile(sample, 2) + 30)
        kept = np.flatnonzero(~frame)
        if len(kept) > 16 and (frame[0] or frame[-1]):
            # Resampling and compression smear the frame's edge inwards.
            grey = grey[kept[0] + 2 * frame[0] : kept[-1] + 1 - 2 * frame[-1]]
        grey = grey.T
    return np.ascontiguousarray(grey)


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
            write_bytes(index, _checksum(listing, pixels) + b"\n" + listing)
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
    files, starts = [], range(0, len(requests), _SCANS_AT_ONCE)
    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        outcomes = (one for start in starts for one in pool.map(decoder, requests[start : start + _SCANS_AT_ONCE]))
        for decoded, records in tqdm(outcomes, "Reading", len(requests), leave=False, **processes.bar_options()):
            files.append(decoded)
            store.write(records)
    return files
