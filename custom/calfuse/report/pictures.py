"""Patients' images in a report. Each is read afresh from its file, and skipped if that is gone."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from nibabel.affines import apply_affine
from PIL import Image, ImageDraw, ImageOps
from scipy.ndimage import binary_dilation

from calfuse.errors import CalfuseError
from calfuse.inference.finding import Finding
from calfuse.inference.judge import judge
from calfuse.inference.predictor import Predictor
from calfuse.inference.studies import read_acquisition
from calfuse.report.page import MAX_ROWS, Card, Section
from calfuse.scans.catalog.studies import Acquisition
from calfuse.scans.formats.reader import read_scan
from calfuse.scans.masks.mask import mask_for
from calfuse.scans.preprocessing.head import Survey, finite
from calfuse.scans.preprocessing.pipeline import onto_slice
from calfuse.scans.scan import Scan, to_8_bit

_SIZE = 224
# Of an outline, a reference, and the whole lesion or a place to look at. The viewer has the same.
AMBER, GREEN, VIOLET = "#ffb000", "#3cdc82", "#b48cff"


def image_name(row: Mapping[str, Any] | pd.Series) -> str:
    number = row.get("slice")
    frame = "" if pd.isna(row.get("frame")) else f" frame {row['frame']}"
    return f"{row.get('path', '')}{frame}" + ("" if pd.isna(number) else f" slice {number}")


def short_path(name: str) -> str:
    """The file and its folder, which tell images apart without showing the rest of the user's disk."""
    return "/".join(re.split(r"[/\\]", name)[-2:])


@dataclass(frozen=True)
class Gallery:
    """Relative paths start at `base`. With a `predictor`, a slice is shown with its outline, or else with Grad-CAM."""

    base: Path = Path()
    predictor: Predictor | None = None
    # The scans that have a reference mask.
    outlined: Sequence[Acquisition] = ()

    @property
    def outlines(self) -> bool:
        return bool(self.predictor and self.predictor.locates)

    @property
    def legend(self) -> str:
        if self.outlines:
            return "The outline is where the model sees a tumor. It is no segmentation to plan by."
        return (
            "Grad-CAM marks the regions that raised the predicted class. It is no tumor outline."
            if self.predictor
            else ""
        )

    @cached_property
    def _read(self) -> Callable[[Path, int | None], Scan]:
        """Rows of one volume follow each other, and it is decoded once for them."""
        return lru_cache(1)(read_scan)

    def pairs(self, rows: pd.DataFrame, describe: Callable[[pd.Series], str]) -> list[Card]:
        """Each row's image beside its `nearest`."""
        cards = []
        for _, row in rows.iterrows():
            names = image_name(row), row["nearest"]
            pictures = [_small(to_8_bit(scan.slices[number])) for scan, number in filter(None, map(self._load, names))]
            if len(pictures) == 2:
                cards.append(
                    Card(pictures, [describe(row), f"Left: {short_path(names[0])}", f"Right: {short_path(names[1])}"])
                )
        return cards

    def explained(self, rows: pd.DataFrame, describe: Callable[[pd.Series], str]) -> list[Card]:
        """Each row's image, and beside it the same with its mark, if there is a network to ask."""
        cards = []
        for _, row in rows.iterrows():
            if loaded := self._load(image_name(row)):
                pictures = [_small(to_8_bit(loaded[0].slices[loaded[1]]))]
                if self.predictor:
                    marked = _small((255 * _mark(loaded[0].pick(loaded[1]), self.predictor)).astype(np.uint8))
                    pictures.append((outlined if self.outlines else _heated)(pictures[0], np.asarray(marked)))
                if (reference := self._reference(row)) is not None:
                    pictures[-1] = outlined(pictures[-1], np.asarray(_small(255 * reference.view(np.uint8))), GREEN)
                cards.append(Card(pictures, [describe(row), short_path(image_name(row))]))
        return cards

    def _reference(self, row: pd.Series) -> np.ndarray | None:
        frame = None if pd.isna(row.get("frame")) else row["frame"]
        own = (one for one in self.outlined if Path(row["path"]) in one.entry.files and one.entry.frame == frame)
        if not (one := next(own, None)):
            return None
        scan = read_acquisition(one)
        volume = scan.context or scan
        planes = volume.by_number(mask_for(volume, one.entry.masks, one.entry.mask_labels).outline)
        return planes.get(0 if pd.isna(row.get("slice")) else int(row["slice"]))

    def _load(self, name: str) -> tuple[Scan, int] | None:
        match = re.fullmatch(r"(.*?)(?: frame (\d+))? slice (\d+)", name)
        path, frame, number = match.groups() if match else (name, None, 0)
        try:
            scan = self._read(self.base / path, None if frame is None else int(frame))
        except CalfuseError:
            return None
        number = int(number) if len(scan.slices) > 1 else 0
        return (scan, number) if number in scan.slices else None


def _mark(scan: Scan, predictor: Predictor) -> np.ndarray:
    """On a single slice: its outline, or for a model that draws none, Grad-CAM's heat."""
    finding = judge(scan, predictor)
    if finding.mask is not None:
        return scan.grid.stack(finding.mask)[0] > 0
    survey = Survey(list((scan.context or scan).slices.values()))
    square, affine = predictor.network.pipeline(scan.stack[0], survey, scan.grid.spacing)
    heat = predictor.network.heat(square, int(np.argmax([*finding.probabilities.values()])))
    return onto_slice(heat, affine, len(square), scan.stack.shape[1:])


def key_slice(
    scan: Scan, finding: Finding, number: int, only: int = 0, reference: np.ndarray | None = None, side: int = 512
) -> Image.Image:
    """One slice in its true proportions, with the outlines drawn in, and a ring around each candidate on it.

    `only` picks one lesion or candidate by its number.
    """
    values, (low, high) = scan.slices[number], Survey(list(scan.slices.values())).window(99.5)
    extent = np.multiply(values.shape, scan.grid.spacing)
    height, width = np.maximum(1, np.rint(side * extent / extent.max())).astype(int).tolist()
    grey = ((finite(values) - low) * (255 / (high - low))).clip(0, 255).astype(np.uint8)
    picture = Image.fromarray(grey).resize((width, height), Image.Resampling.BICUBIC).convert("RGB")
    for mask, colour in ((finding.whole, VIOLET), (reference, GREEN), (finding.mask, AMBER)):
        if mask is not None:
            plane = scan.by_number(mask)[number]
            inside = Image.fromarray(
                np.where(plane == only if only and mask is not reference else plane, 255, 0).astype(np.uint8)
            )
            picture = outlined(picture, np.asarray(inside.resize((width, height), Image.Resampling.BILINEAR)), colour)
    for one in finding.candidates:
        if one.voxel and one.key_slice == number and only in (0, one.number):
            row, column = (apply_affine(np.linalg.inv(scan.grid.from_stack), one.voxel)[1:] + 0.5) / values.shape
            x, y, radius = column * width, row * height, side / 16
            ImageDraw.Draw(picture).ellipse((x - radius, y - radius, x + radius, y + radius), outline=VIOLET, width=2)
    return picture


def _small(grey: np.ndarray) -> Image.Image:
    return ImageOps.pad(Image.fromarray(grey), (_SIZE, _SIZE), Image.Resampling.BILINEAR)


def _heated(picture: Image.Image, heat: np.ndarray) -> Image.Image:
    from matplotlib import colormaps  # It takes half a second.

    colours = Image.fromarray(colormaps["inferno"](heat, bytes=True)[..., :3])
    return Image.composite(colours, picture.convert("RGB"), Image.fromarray((0.7 * heat).astype(np.uint8)))


def outlined(picture: Image.Image, mask: np.ndarray, colour: str = AMBER) -> Image.Image:
    edge = binary_dilation(mask > 127, iterations=2) & (mask <= 127)
    return Image.composite(Image.new("RGB", picture.size, colour), picture.convert("RGB"), Image.fromarray(edge))


def unreadable_section(unreadable: pd.DataFrame | None, named: bool) -> Section | None:
    if unreadable is None or not len(unreadable):
        return None
    table = pd.DataFrame({"File": unreadable["path"].map(short_path), "Cause": unreadable["problem"]})
    if not named:
        table = pd.DataFrame(
            {"Row": range(1, len(table) + 1), "Cause": unreadable.get("anonymous_problem", "cannot be read")}
        )
    return Section("Unreadable files", "These were left out. unreadable.csv lists them all.", [table.head(MAX_ROWS)])
