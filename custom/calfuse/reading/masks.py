"""A mask file's content, on the grid of the scan that it outlines."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import ndimage

from calfuse.errors import CalfuseError
from calfuse.reading.grid import Grid
from calfuse.reading.reader import PICTURES, file_format, read_scan
from calfuse.reading.scan import Scan

# How the header of calfuse's own masks starts. Their values number lesions, so all of them are tumor.
OWN_MASK = "calfuse"
# A mask with more of its voxels outside the scan belongs to another.
_MOST_OUTSIDE = 0.2


def read_mask(path: Path, labels: Collection[int] = ()) -> Scan:
    """True where the file has one of `labels`, or with none given any value but 0."""
    mask = read_scan(path)
    values = mask.voxels
    if labels and not (mask.header is not None and re.match(OWN_MASK.encode(), mask.header["descrip"].item())):
        return replace(mask, voxels=np.isin(np.rint(values) if values.dtype.kind == "f" else values, list(labels)))
    return replace(mask, voxels=values > _background(values, file_format(path) in PICTURES))


def mask_for(scan: Scan, paths: Sequence[Path | None], labels: Collection[int] = ()) -> np.ndarray:
    """One mask of the whole scan, or one for each file of a series. The error's message follows the scan's name."""
    mask = np.zeros(scan.grid.shape, bool)
    for number, path in enumerate(paths):
        if path is None or (len(paths) > 1 and number not in scan.slices):
            continue
        try:
            read = read_mask(path, labels)
            if len(paths) == 1:
                return onto_scan(read, scan)
            _same_size(read.stack.shape, (1, *scan.stack.shape[1:]))
            scan.by_number(mask)[number][...] = read.stack[0]
        except CalfuseError as error:
            raise CalfuseError(f"has a mask, {path}, that {error}") from error
    return mask


def onto_scan(mask: Scan, scan: Scan) -> np.ndarray:
    """By the two headers. Where one of them does not place its voxels, the sizes must agree."""
    ours, theirs = scan.grid, mask.grid
    # A mask that was saved from a bare array has the identity, and one saved without its units is off by tens.
    bare = np.array_equal(theirs.affine, np.eye(4)) or not theirs.placed
    if theirs.shape == ours.shape and (_alike(theirs, ours) or (bare and theirs.depth > 1)):
        return mask.voxels
    if theirs.placed and ours.placed and theirs.depth > 1:
        return _resampled(mask, ours)
    planes = (
        replace(theirs, acquired=theirs.cut(ours.plane).acquired).stack(mask.voxels) if theirs.depth > 1 else mask.stack
    )
    _same_size(planes.shape, (len(scan.slices), *scan.stack.shape[1:]))
    placed = np.zeros(ours.shape, bool)
    for target, plane in zip(scan.by_number(placed).values(), planes, strict=True):
        target[...] = plane
    return placed


def _background(values: np.ndarray, picture: bool) -> float:
    """The highest value that is no tumor."""
    if picture and values.max() > 127:
        # A mask drawn in white and once saved as JPEG has faint traces, in more shades than labels would have.
        return 15 if len(np.unique(values)) > 5 or 0 < values.min() <= 15 else 0
    soft = values.dtype.kind == "f" and not np.array_equal(values, np.rint(values), equal_nan=True)
    return 0.5 if soft else 0


def _alike(one: Grid, other: Grid) -> bool:
    scale = 10.0 ** round(np.log10(other.steps.max() / one.steps.max()))
    return bool(np.abs(scale * one.corners - other.corners).max() < 0.25 * other.steps.min())


def _same_size(theirs: tuple[int, ...], ours: tuple[int, ...]) -> None:
    if theirs != ours:
        raise CalfuseError(f"has the size {(*theirs[1:], theirs[0])}, where the scan has {(*ours[1:], ours[0])}")


def _resampled(mask: Scan, grid: Grid) -> np.ndarray:
    to_scan = np.linalg.inv(grid.affine) @ mask.grid.affine
    places = np.argwhere(mask.voxels) @ to_scan[:3, :3].T + to_scan[:3, 3]
    outside = ((places < -0.5) | (places > np.array(grid.shape) - 0.5)).any(1)
    if len(places) and outside.mean() > _MOST_OUTSIDE:
        raise CalfuseError(f"lies outside the scan by its header ({outside.mean():.0%} of its voxels)")
    from_scan = np.linalg.inv(to_scan)
    return ndimage.affine_transform(mask.voxels, from_scan, output_shape=grid.shape, order=0, mode="grid-constant")
