"""One file, or the files of one series, to records of preprocessed slices."""

import threading
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from calfuse.errors import CalfuseError
from calfuse.scans.catalog.entries import Entry
from calfuse.scans.formats.reader import PICTURES, file_digest, file_format, read_scan
from calfuse.scans.masks.mask import check_outlined, mask_for
from calfuse.scans.preprocessing.head import Survey
from calfuse.scans.preprocessing.pipeline import Pipeline, onto_square
from calfuse.scans.scan import Scan, to_8_bit
from calfuse.scans.sequences import sequence_from_pixels

# Pictures are decoded side by side. Volumes take turns, so that the limit on one bounds the memory.
_ONE_VOLUME = threading.Lock()

THUMBNAIL_SHAPE = (2, 64, 64)
_WORKING_SIZE = 256
# A head that fills less of the frame is too small in the second view to tell from another.
_MIN_AREA = 0.3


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
        records, survey = np.zeros(len(kept), self.record), Survey(list(scan.slices.values()))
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
    (left, right), (top, bottom) = _extent(inside.sum(0)), _extent(inside.sum(1))
    box = (left * picture.width, top * picture.height, right * picture.width, bottom * picture.height)
    views[0] = np.asarray(picture.resize(THUMBNAIL_SHAPE[1:], Image.Resampling.BILINEAR, box=box))
    if (right - left) * (bottom - top) >= _MIN_AREA:
        views[1] = np.asarray(picture.resize(THUMBNAIL_SHAPE[1:], Image.Resampling.BILINEAR))
    return views


def _extent(profile: np.ndarray) -> tuple[float, float]:
    """Where a profile's mass lies, as fractions of its length. Quantiles give sub-pixel edges and ignore specks."""
    mass = np.concatenate([[0], np.cumsum(profile)]) / profile.sum()
    low, high = np.interp([0.001, 0.999], mass, np.linspace(0, 1, len(mass)))
    return float(low), float(high)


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
