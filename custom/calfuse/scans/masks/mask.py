"""A mask file's content, on the grid of the scan that it outlines."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from scipy import ndimage

from calfuse.errors import CalfuseError, IdentifyingText, anonymous
from calfuse.scans.grid import Grid
from calfuse.scans.masks.labels import Labels, select_labels
from calfuse.scans.masks.segments import Segments, read_segments, with_whole_lesions
from calfuse.scans.scan import Scan

# A mask with more of its voxels outside the scan belongs to another.
_MAX_OUTSIDE = 0.2


@dataclass(frozen=True)
class MaskLabel:
    """One label of a mask. It is `counted` if it is part of the outline."""

    name: str
    values: tuple[int, ...]
    volume_ml: float
    counted: bool


@dataclass(frozen=True, eq=False)
class Mask:
    """`outline` has the values that were asked for, and `whole` all that are tumor. No score counts the `ignored`."""

    outline: np.ndarray
    whole: np.ndarray
    ignored: np.ndarray | None = None
    parts: list[MaskLabel] = field(default_factory=list)

    def counted(self, other: np.ndarray) -> np.ndarray:
        """Another mask, without what this one ignores."""
        return other if self.ignored is None else other * ~self.ignored

    @classmethod
    def of(cls, segments: Segments, labels: Labels = (), onto: Scan | None = None) -> "Mask":
        segments = with_whole_lesions(segments) if labels == "whole" else segments
        chosen = select_labels(segments, labels)
        placed = replace(segments, scan=replace(onto, voxels=onto_scan(segments.scan, onto))) if onto else segments
        named = {value for values in chosen.legend.values() for value in values}
        legend = {**chosen.legend, **{f"value {value}": (value,) for value in sorted(segments.values - named)}}
        counts = np.bincount(placed.scan.voxels[placed.scan.voxels > 0], minlength=len(placed.codes))
        parts = []
        for name, values in legend.items():
            voxels = int(counts @ [not code.isdisjoint(values) for code in placed.codes])
            parts.append(MaskLabel(name, values, voxels * placed.scan.grid.voxel_ml, {*values} <= chosen.asked))
        outline = placed.where(chosen.asked)
        whole = outline if chosen.whole == chosen.asked else placed.where(chosen.whole)
        return cls(outline, whole, placed.where(chosen.ignored) if chosen.ignored else None, parts)


def mask_for(scan: Scan, paths: Sequence[Path | None], labels: Labels = ()) -> Mask:
    """One mask of the whole scan, or one for each file of a series. The error's message follows the scan's name."""
    mask = Mask(np.zeros(scan.grid.shape, bool), np.zeros(scan.grid.shape, bool))
    for number, path in enumerate(paths):
        if path is None or (len(paths) > 1 and number not in scan.slices):
            continue
        try:
            segments = read_segments(path)
            if len(paths) == 1:
                return Mask.of(segments, labels, scan)
            _same_size(segments.scan.stack.shape, (1, *scan.stack.shape[1:]))
            one = Mask.of(segments, labels)
            for target, values in ((mask.outline, one.outline), (mask.whole, one.whole)):
                scan.by_number(target)[number][...] = segments.scan.grid.stack(values)[0]
        except CalfuseError as error:
            cause = IdentifyingText.of(f"has a mask, {path}, that {error}", f"has a mask that {anonymous(str(error))}")
            raise CalfuseError(cause) from error
    return mask


def check_outlined(mask: Mask, label: str) -> None:
    """For a whole scan whose label says that it has a tumor."""
    if not mask.whole.any():
        raise CalfuseError(f"is labelled {label}, but its mask is empty. Correct the label or the mask")


def onto_scan(mask: Scan, scan: Scan) -> np.ndarray:
    """By the two headers. Where one of them does not place its voxels, the sizes must agree."""
    ours, theirs = scan.grid, mask.grid
    if len({mask.metadata.frame_of_reference, scan.metadata.frame_of_reference} - {""}) > 1:
        raise CalfuseError("was drawn on another scan, as its FrameOfReferenceUID shows")
    # A mask that was saved from a bare array has the identity, and one saved without its units is off by tens.
    bare = np.array_equal(theirs.affine, np.eye(4)) or not theirs.placed
    if theirs.shape == ours.shape and (_alike(theirs, ours) or (bare and theirs.depth > 1)):
        return mask.voxels
    if theirs.placed and ours.placed and max(theirs.depth, ours.depth) > 1:
        return _resampled(mask, ours)
    planes = theirs.cut(ours.plane).stack(mask.voxels) if theirs.depth > 1 else mask.stack
    _same_size(planes.shape, (len(scan.slices), *scan.stack.shape[1:]))
    placed = np.zeros(ours.shape, mask.voxels.dtype)
    for target, plane in zip(scan.by_number(placed).values(), planes, strict=True):
        target[...] = plane
    return placed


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
    if len(places) and outside.mean() > _MAX_OUTSIDE:
        raise CalfuseError(f"lies outside the scan by its header ({outside.mean():.0%} of its voxels)")
    from_scan = np.linalg.inv(to_scan)
    return ndimage.affine_transform(mask.voxels, from_scan, output_shape=grid.shape, order=0, mode="grid-constant")
