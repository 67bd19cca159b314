"""One file, or the files of one series, to records of preprocessed slices."""

import hashlib
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from calfuse.audit.thumbnails import THUMBNAIL_SHAPE, thumbnail
from calfuse.datasets.masks import Mask, read_masks
from calfuse.errors import CalfuseError
from calfuse.reading.kinds import kind_from_pixels
from calfuse.reading.reader import PICTURES, file_format, read_scan, voxel_files
from calfuse.reading.scan import About, Scan, check_size, to_8_bit
from calfuse.transforms.head import Survey, finite
from calfuse.transforms.pipeline import Pipeline, onto_square

# Pictures are decoded side by side. Volumes take turns, so that the limit on one bounds the memory.
_ONE_VOLUME = threading.Lock()
_LARGEST_PREVIEW = (768, 768)


@dataclass(frozen=True)
class Request:
    """`numbers` are the slices to keep, or None for all. The files of one `series` share a crop and a window."""

    path: Path
    numbers: list[int] | None = None
    mask: Path | None = None
    series: str = ""
    frame: int | None = None


@dataclass(frozen=True)
class Decoded(About):
    """What a file held. The slices in `numbers` follow each other in the store."""

    numbers: list[int] = field(default_factory=list)
    depth: int = 0
    digest: str = ""
    patient: str = ""
    problem: str = ""
    # Shape, affine and axis of acquisition.
    grid: list[Any] | None = None


@dataclass(frozen=True)
class Decoder:
    """With `previews`, each slice of a volume is also saved in that folder for a report, under `preview_name`."""

    pipeline: Pipeline
    masks: bool = False
    thumbnails: bool = True
    previews: Path | None = None

    @property
    def record(self) -> np.dtype:
        """`affine` leads from `pixels` to the slice as read, which has that `shape` and `voxel` size in millimetres.

        `head` is the share of the head's box that the slice fills, and `area` the number of its own pixels in its mask.
        """
        square = (self.pipeline.size,) * 2
        fields: list[Any] = [("pixels", "u1" if self.pipeline.eight_bit else "f4", square), ("affine", "f8", (2, 3))]
        fields += [("shape", "i4", (2,)), ("voxel", "f4", (3,)), ("head", "f4", ()), ("area", "i4", ())]
        return np.dtype(
            fields + [("mask", "u1", square)] * self.masks + [("thumbnail", "u1", THUMBNAIL_SHAPE)] * self.thumbnails
        )

    def __call__(self, requests: Sequence[Request]) -> list[tuple[Decoded, bytes]]:
        with nullcontext() if file_format(requests[0].path) in PICTURES else _ONE_VOLUME:
            read = [_read(request, len(requests)) for request in requests]
            scans = [scan for scan in read if isinstance(scan, Scan)]
            try:
                masks = _masks(requests, read)
            except CalfuseError as error:
                return [(Decoded(problem=one if isinstance(one, str) else str(error)), b"") for one in read]
            survey = Survey([values for scan in scans for values in scan.slices.values()])
            steps = np.diff([height for scan in scans for height in scan.heights])
            thickness = float(np.median(np.abs(steps))) if len(steps) else np.nan
            return [
                (Decoded(problem=scan), b"")
                if isinstance(scan, str)
                else self._records(request, scan, mask, survey, thickness)
                for request, scan, mask in zip(requests, read, masks, strict=True)
            ]

    def _records(
        self, request: Request, scan: Scan, mask: Mask | None, survey: Survey, thickness: float
    ) -> tuple[Decoded, bytes]:
        kept = [number for number in scan.slices if request.numbers is None or number in request.numbers]
        records, in_volume = np.zeros(len(kept), self.record), len(survey.slices) > 1
        for row, number in zip(records, kept, strict=True):
            values = scan.slices[number]
            grey, row["affine"] = self.pipeline(values, survey, scan.spacing)
            row["pixels"] = np.rint(grey * 255) if self.pipeline.eight_bit else grey
            row["shape"], row["voxel"] = values.shape, (*scan.spacing, thickness)
            row["head"] = survey.head_share(values) if in_volume else 1
            if self.thumbnails:
                row["thumbnail"] = thumbnail(to_8_bit(values))
            if mask:
                row["area"] = mask[number].sum()
                row["mask"] = onto_square(mask[number] * np.uint8(255), row["affine"], self.pipeline.size)
            if self.previews and (in_volume or request.series):
                name = preview_name(request.path, request.frame, 0 if request.series else number)
                _preview(values, survey).save(self.previews / name, quality=85)
        grid = [scan.grid.shape, scan.grid.affine.tolist(), scan.grid.acquired] if scan.grid else None
        about = vars(scan.about) | {"kind": scan.about.kind or kind_from_pixels(survey.sample)}
        decoded = Decoded(
            numbers=kept, depth=len(scan.slices), digest=_digest(request.path), patient=scan.patient, grid=grid, **about
        )
        return decoded, records.tobytes()


def preview_name(path: Path | str, frame: int | None, number: int) -> str:
    return hashlib.sha256(ascii((str(path), frame, number)).encode()).hexdigest()[:24] + ".jpg"


def _masks(requests: Sequence[Request], read: Sequence[Scan | str]) -> list[Mask | None]:
    """Each file's own mask, or its share of one that covers the whole series."""
    if len(requests) > 1 and requests[0].mask and len({request.mask for request in requests}) == 1:
        if not all(isinstance(scan, Scan) for scan in read):
            raise CalfuseError("is in a series with an unreadable file, so its mask cannot be matched")
        return [*read_masks(requests[0].mask, read)]  # type: ignore[arg-type]
    pairs = zip(requests, read, strict=True)
    return [read_masks(one.mask, [scan])[0] if one.mask and isinstance(scan, Scan) else None for one, scan in pairs]


def _read(request: Request, files: int) -> Scan | str:
    """The scan, or else what is wrong with it."""
    try:
        scan = read_scan(request.path, request.frame)
        first = next(iter(scan.slices.values()))
        check_size(first.shape[0], first.shape[1], files, first.itemsize)
        return scan
    except CalfuseError as error:
        return str(error)


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    for part in (path, *voxel_files(path)):
        with part.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def _preview(values: np.ndarray, survey: Survey) -> Image.Image:
    low, high = survey.window(99.5)
    picture = Image.fromarray(((finite(values) - low) * (255 / (high - low))).clip(0, 255).astype(np.uint8))
    picture.thumbnail(_LARGEST_PREVIEW)
    return picture
