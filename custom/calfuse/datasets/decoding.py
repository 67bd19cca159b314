"""One file, or the files of one series, to records of preprocessed slices."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from calfuse.audit.thumbnails import THUMBNAIL_SHAPE, thumbnail
from calfuse.datasets.masks import binary
from calfuse.errors import CalfuseError
from calfuse.reading.reader import read_scan
from calfuse.reading.scan import Scan, to_8_bit
from calfuse.transforms.head import Survey
from calfuse.transforms.pipeline import Pipeline, onto_square


@dataclass(frozen=True)
class Request:
    """`numbers` are the slices to keep, or None for all. The files of one `series` share a crop and a window."""

    path: Path
    numbers: list[int] | None = None
    mask: Path | None = None
    series: str = ""


@dataclass(frozen=True)
class Decoded:
    """What a file held. The slices in `numbers` follow each other in the store."""

    numbers: list[int] = field(default_factory=list)
    depth: int = 0
    digest: str = ""
    patient: str = ""
    problem: str = ""


def record_type(pipeline: Pipeline, masks: bool) -> np.dtype:
    """`affine` leads from `pixels` to the slice as read. `head` is the share of the head's box that the slice fills,
    and `area` the number of the slice's own pixels in its mask."""
    square = (pipeline.size, pipeline.size)
    fields = [("pixels", "u1" if pipeline.eight_bit else "f4", square), ("thumbnail", "u1", THUMBNAIL_SHAPE)]
    fields += [("affine", "f8", (2, 3)), ("head", "f4", ()), ("area", "i4", ())]  # type: ignore[list-item]
    return np.dtype(fields + [("mask", "u1", square)] * masks)


def decode_together(requests: Sequence[Request], pipeline: Pipeline, record: np.dtype) -> list[tuple[Decoded, bytes]]:
    read = [_read(request) for request in requests]
    slices = [values for scan, _ in filter(_sound, read) for values in scan.slices.values()]  # type: ignore[misc]
    surveys = {shape: Survey([one for one in slices if one.shape == shape]) for shape in {one.shape for one in slices}}
    results = []
    for request, outcome in zip(requests, read, strict=True):
        if isinstance(outcome, str):
            results.append((Decoded(problem=outcome), b""))
            continue
        scan, mask = outcome
        kept = [number for number in scan.slices if request.numbers is None or number in request.numbers]
        records = np.zeros(len(kept), record)
        for row, number in zip(records, kept, strict=True):
            values = scan.slices[number]
            grey, row["affine"] = pipeline(values, surveys[values.shape], scan.spacing)
            row["pixels"] = np.rint(grey * 255) if pipeline.eight_bit else grey
            row["thumbnail"] = thumbnail(to_8_bit(values))
            row["head"] = surveys[values.shape].head_share(values) if len(slices) > 1 else 1
            if mask:
                row["area"] = mask[number].sum()
                row["mask"] = onto_square(mask[number] * np.uint8(255), row["affine"], pipeline.size)
        with request.path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        results.append((Decoded(kept, len(scan.slices), digest, scan.patient), records.tobytes()))
    return results


def read_mask(path: Path, scan: Scan) -> dict[int, np.ndarray]:
    """By the scan's slice numbers. Both list their slices by position, however each file stores them."""
    try:
        slices = list(read_scan(path).slices.values())
    except CalfuseError as error:
        raise CalfuseError(f"has a mask, {path}, that {error}") from error
    ours, theirs = ((*one[0].shape, len(one)) for one in (list(scan.slices.values()), slices))
    if ours != theirs:
        raise CalfuseError(f"has the size {ours}, and its mask {path} has {theirs}")
    return dict(zip(scan.slices, binary(np.stack(slices)), strict=True))


def _read(request: Request) -> tuple[Scan, dict[int, np.ndarray] | None] | str:
    """The scan and its mask, or else what is wrong with them."""
    try:
        scan = read_scan(request.path)
        return scan, request.mask and read_mask(request.mask, scan)
    except CalfuseError as error:
        return str(error)


def _sound(outcome: object) -> bool:
    return not isinstance(outcome, str)
