"""A volume as its headers describe it, the same with its voxels, and the limits that every reader keeps."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from calfuse.errors import CalfuseError
from calfuse.scans.grid import Grid
from calfuse.scans.preprocessing.head import Survey
from calfuse.scans.sequences import Contrast

# Together these keep a reader within 4 GB.
MAX_PIXELS = 25_000_000
MAX_VOXELS = 400_000_000
MAX_BYTES = 1_600_000_000
MAX_SLICES = 10_000


@dataclass(frozen=True)
class Metadata:
    """What a header says. `series` is a description for people, and `sequence` one of `scans.sequences`.

    `date` is YYYY-MM-DD. With `sequence_by_name`, only the file's name gave the sequence. `elsewhere` means that
    it shows another part of the body. `warning` follows the file's name.
    """

    patient: str = ""
    study: str = ""
    date: str = ""
    series: str = ""
    sequence: str = ""
    contrast: Contrast = Contrast.UNKNOWN
    sequence_by_name: bool = False
    elsewhere: bool = False
    warning: str = ""
    frame_of_reference: str = ""
    series_uid: str = ""


@dataclass(frozen=True)
class Source:
    """Where one slice came from: its `number` in the scan, its file, and its frame in that file."""

    number: int
    path: Path | None = None
    frame: int = 0


@dataclass(frozen=True, eq=False)
class Scan:
    """Voxels on their grid. Higher values are brighter. A picture is a scan of one slice, on a grid that is not placed.

    `sources` has an item for each slice of `stack`, which is None where a gap was filled from the nearest slice.
    `unreadable` maps the files that left such gaps to their causes. `header` is the NIfTI header that a mask copies.
    A slice that was picked from a volume has that as its `context`.
    """

    voxels: np.ndarray = field(repr=False)
    grid: Grid
    metadata: Metadata
    sources: tuple[Source | None, ...] = field(repr=False)
    unreadable: Mapping[Path, str] = field(default_factory=dict)
    header: Any = field(default=None, repr=False)
    context: "Scan | None" = field(default=None, repr=False)

    @classmethod
    def of_volume(
        cls, voxels: np.ndarray, grid: Grid, metadata: Metadata, path: Path | None = None, header: Any = None
    ) -> "Scan":
        """Its slices are numbered as they are stored."""
        voxels = with_air_lowest(without_padding(voxels)) if grid.depth > 1 else voxels
        return cls(voxels, grid, metadata, tuple(Source(index, path) for index in grid.indices), header=header)

    @property
    def stack(self) -> np.ndarray:
        return self.grid.stack(self.voxels)

    @cached_property
    def slices(self) -> dict[int, np.ndarray]:
        """The upright slices that the files hold, by number and in order of position."""
        return self.by_number(self.voxels)

    @cached_property
    def survey(self) -> Survey:
        return Survey(list(self.slices.values()))

    def pick(self, number: int) -> "Scan":
        """One of its slices, as a scan of its own."""
        if number not in self.slices:
            raise CalfuseError(f"has no slice {number}; its slices are numbered 0 to {len(self.slices) - 1}")
        position, source = next((k, one) for k, one in enumerate(self.sources) if one and one.number == number)
        axis, index = self.grid.axis, self.grid.indices[position]
        voxels, affine = self.voxels.take([index], axis), self.grid.affine.copy()
        affine[:, 3] += index * affine[:, axis]
        grid = replace(self.grid, shape=voxels.shape, affine=affine, acquired=axis)
        return Scan(voxels, grid, self.metadata, (source,), context=self)

    def by_number(self, values: np.ndarray) -> dict[int, np.ndarray]:
        """The same slices of any array on this grid, such as a mask."""
        pairs = zip(self.sources, self.grid.stack(values), strict=True)
        return {source.number: plane for source, plane in pairs if source}


@dataclass(frozen=True, eq=False)
class Series:
    """One volume, from its headers alone. `read` decodes it. `files` are in order of position."""

    files: tuple[Path, ...]
    grid: Grid
    metadata: Metadata
    read: Callable[[], Scan] = field(repr=False)
    # How many volumes its file holds.
    frames: int = 1
    dicom: bool = False


def check_size(height: int, width: int, slices: int = 1, voxel_bytes: float = 1) -> None:
    """Refuse an oversized file from its header alone."""
    voxels, size = height * width * slices, f"{width} x {height} x {slices}"
    if height * width > MAX_PIXELS:
        raise CalfuseError(f"{width} x {height} pixels is past the limit of {MAX_PIXELS // 10**6} megapixels a slice")
    if voxels > MAX_VOXELS:
        raise CalfuseError(f"{size} is past the limit of {MAX_VOXELS // 10**6} million voxels")
    if voxels * voxel_bytes > MAX_BYTES:
        raise CalfuseError(
            f"{size} is past the limit of {MAX_BYTES / 10**9} GB in memory; save it with 16 bits a voxel"
        )
    if slices > MAX_SLICES:
        raise CalfuseError(f"{slices} slices is past the limit of {MAX_SLICES:,} slices a volume")


def check_grid(grid: Grid, voxel_bytes: float) -> None:
    height, width = np.delete(grid.shape, grid.axis).tolist()
    check_size(height, width, grid.depth, voxel_bytes)


def chosen_frame(frame: int | None, volumes: int) -> int:
    """Which of a file's volumes to read. A 3D file has only one to give."""
    if volumes == 1:
        return 0
    if frame is None or frame >= volumes:
        raise CalfuseError(
            f"is 4D, with {volumes} volumes; name one from 0 to {volumes - 1} with --frame or a frame column"
        )
    return frame


def with_air_lowest(voxels: np.ndarray) -> np.ndarray:
    """A pipeline may have blanked the air: with NaN, or with a 0 that lies in the middle of a head's z-scores."""
    sample = voxels[::4, ::4, ::2]
    blank, known = ~np.isfinite(sample), np.isfinite(sample) & (sample != 0)
    if blank.any():
        return np.nan_to_num(voxels, nan=(air := sample[known].min(initial=0)), posinf=air, neginf=air)
    if (sample == 0).mean() > 0.2 and known.any() and 0.2 < (sample[known] < 0).mean() < 0.8:
        return np.where(voxels == 0, voxels.min(), voxels)
    return voxels


def without_padding(voxels: np.ndarray) -> np.ndarray:
    """Some scanners fill what lies outside the field of view with a value far below the air's, such as -32768."""
    sample = voxels[::4, ::4]
    if (lowest := float(np.fmin.reduce(sample, None))) >= 0:
        return voxels
    rest = np.unique(sample[sample > lowest])
    is_apart = len(rest) > 16 and float(rest[0]) - lowest > (float(rest[-1]) - float(rest[0])) / 4
    return np.maximum(voxels, rest[0]) if is_apart else voxels


def luma(colour: np.ndarray) -> np.ndarray:
    """Grey from (..., 3) RGB with Pillow's weights. 8-bit data stays 8-bit."""
    grey: Any = sum(colour[..., k] * weight for k, weight in enumerate(np.array([0.299, 0.587, 0.114])))
    return grey.round().astype(np.uint8) if colour.dtype == np.uint8 else grey


def to_8_bit(values: np.ndarray) -> np.ndarray:
    """8-bit data as it is; deeper data from its minimum to its maximum, with NaN and infinity as background."""
    if values.dtype == np.uint8:
        return values
    finite = np.isfinite(values)
    if not finite.any():
        return np.zeros(values.shape, np.uint8)
    low, high = float(values[finite].min()), float(values[finite].max())
    above = np.subtract(values, low, out=np.zeros(values.shape), where=finite, dtype=np.float64)
    above *= 255 / ((high - low) or 1)
    return above.round(out=above).astype(np.uint8)
