"""Patients' images in a report. Each is read afresh from its file, and skipped if that is gone."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib import colormaps
from PIL import Image

from calfuse.data.reader import read_scan, resize
from calfuse.data.scan import to_8_bit
from calfuse.errors import CalfuseError
from calfuse.report.page import Card

_SIZE = 224


def image_name(row: pd.Series) -> str:
    number = row.get("slice")
    return f"{row.get('path', '')}" + ("" if pd.isna(number) else f" slice {number}")


def short(name: str) -> str:
    """The file and its folder, which tell images apart without showing the rest of the user's disk."""
    return "/".join(re.split(r"[/\\]", name)[-2:])


@dataclass(frozen=True)
class Gallery:
    """Relative paths start at `base`. `explain` gives Grad-CAM maps for rows of the predictions table."""

    base: Path = Path()
    explain: Callable[[np.ndarray], np.ndarray] | None = None

    def pairs(self, rows: pd.DataFrame, describe: Callable[[pd.Series], str]) -> list[Card]:
        """Each row's image beside its `nearest`."""
        cards = []
        for _, row in rows.iterrows():
            names = image_name(row), row["nearest"]
            if all(both := [self._load(name) for name in names]):
                lines = [describe(row), f"Left: {short(names[0])}", f"Right: {short(names[1])}"]
                cards.append(Card([picture for picture in both if picture], lines))
        return cards

    def explained(self, rows: pd.DataFrame, describe: Callable[[pd.Series], str]) -> list[Card]:
        """Each row's image beside its Grad-CAM map, if there is a network to ask."""
        maps: Sequence[np.ndarray | None] = [None] * len(rows)
        if self.explain and len(rows):
            maps = list(self.explain(rows.index.to_numpy()))
        cards = []
        for (_, row), heat in zip(rows.iterrows(), maps, strict=True):
            if picture := self._load(image_name(row)):
                pictures = [picture] if heat is None else [picture, _overlay(picture, heat)]
                cards.append(Card(pictures, [describe(row), short(image_name(row))]))
        return cards

    def _load(self, name: str) -> Image.Image | None:
        path, number = match.groups() if (match := re.fullmatch(r"(.*) slice (\d+)", name)) else (name, 0)
        try:
            slices = read_scan(self.base / path).slices
            return Image.fromarray(resize(to_8_bit(slices[int(number) if len(slices) > 1 else 0]), _SIZE))
        except (CalfuseError, KeyError):
            return None


def _overlay(picture: Image.Image, heat: np.ndarray) -> Image.Image:
    heat = resize((255 * heat).astype(np.uint8), _SIZE)
    colours = Image.fromarray(colormaps["inferno"](heat, bytes=True)[..., :3])
    return Image.composite(colours, picture.convert("RGB"), Image.fromarray((0.7 * heat).astype(np.uint8)))
