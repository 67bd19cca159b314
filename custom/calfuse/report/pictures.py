"""Patients' images in a report. Each is read afresh from its file, and skipped if that is gone."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image, ImageOps
from scipy.ndimage import binary_dilation

from calfuse.errors import CalfuseError
from calfuse.report.page import MAX_ROWS, Card, Section
from calfuse.scans.catalog.entries import split_named
from calfuse.scans.formats.reader import read_scan
from calfuse.scans.scan import Scan, to_8_bit

_SIZE = 224
# Of an outline, a reference, and the whole lesion or a place to look at. The viewer has the same.
AMBER, GREEN, VIOLET = "#ffb000", "#3cdc82", "#b48cff"


def image_name(row: Mapping[str, Any] | pd.Series) -> str:
    number = row.get("slice")
    frame = "" if pd.isna(row.get("frame")) else f" frame {row['frame']}"
    return f"{row.get('path', '')}{frame}" + ("" if pd.isna(number) else f" slice {number}")


def short_path(name: str) -> str:
    """The file, its folder and any split folder near them. They tell images apart, and show no more of the disk."""
    parts = re.split(r"[/\\]", name)
    shown = next((depth for depth in (3, 4) if len(parts) >= depth and split_named(parts[-depth])), 2)
    return "/".join(parts[-shown:])


def distinct_names(paths: Sequence[PurePath]) -> list[str]:
    """Each without the folders that all share. On two Windows drives, they share none."""
    shared = len(os.path.commonprefix([path.parent.parts for path in paths]))
    return [type(path)(*path.parts[shared:]).as_posix() for path in paths]


@dataclass(frozen=True)
class Gallery:
    """Relative paths start at `base`."""

    base: Path = Path()

    @property
    def legend(self) -> str:
        """What `marked` draws."""
        return ""

    @property
    def shows_attention(self) -> bool:
        return False

    def marked(self, plain: Image.Image, scan: Scan, number: int, row: pd.Series) -> list[Image.Image]:
        """The pictures of one slice. With no model at hand, there is only the `plain` one."""
        return [plain]

    @cached_property
    def _read(self) -> Callable[[Path, int | None], Scan]:
        """Rows of one volume follow each other, and it is decoded once for them."""
        return lru_cache(1)(read_scan)

    def pairs(self, rows: pd.DataFrame, describe: Callable[[pd.Series], str]) -> list[Card]:
        """Each row's image beside its `nearest`."""
        cards = []
        for _, row in rows.iterrows():
            names = image_name(row), row["nearest"]
            pictures = [small(to_8_bit(scan.slices[number])) for scan, number in filter(None, map(self._load, names))]
            if len(pictures) == 2:
                lines = [describe(row), f"Left: {short_path(names[0])}", f"Right: {short_path(names[1])}"]
                cards.append(Card(pictures, lines))
        return cards

    def explained(self, rows: pd.DataFrame, describe: Callable[[pd.Series], str]) -> list[Card]:
        cards = []
        for _, row in rows.iterrows():
            if loaded := self._load(image_name(row)):
                scan, number = loaded
                pictures = self.marked(small(to_8_bit(scan.slices[number])), scan, number, row)
                cards.append(Card(pictures, [describe(row), short_path(image_name(row))]))
        return cards

    def _load(self, name: str) -> tuple[Scan, int] | None:
        match = re.fullmatch(r"(.*?)(?: frame (\d+))? slice (\d+)", name)
        path, frame, number = match.groups() if match else (name, None, 0)
        try:
            scan = self._read(self.base / path, None if frame is None else int(frame))
        except CalfuseError:
            return None
        number = int(number) if len(scan.slices) > 1 else 0
        return (scan, number) if number in scan.slices else None


def small(grey: np.ndarray) -> Image.Image:
    return ImageOps.pad(Image.fromarray(grey), (_SIZE, _SIZE), Image.Resampling.BILINEAR)


def outlined(picture: Image.Image, mask: np.ndarray, colour: str = AMBER) -> Image.Image:
    edge = binary_dilation(mask > 127, iterations=2) & (mask <= 127)
    return Image.composite(Image.new("RGB", picture.size, colour), picture.convert("RGB"), Image.fromarray(edge))


def unreadable_section(unreadable: pd.DataFrame, named: bool) -> Section | None:
    if not len(unreadable):
        return None
    table = pd.DataFrame({"File": unreadable["path"].map(short_path), "Cause": unreadable["problem"]})
    if not named:
        causes = unreadable.get("anonymous_problem", "cannot be read")
        table = pd.DataFrame({"Row": range(1, len(table) + 1), "Cause": causes})
    return Section("Unreadable files", "These were left out. unreadable.csv lists them all.", [table.head(MAX_ROWS)])
