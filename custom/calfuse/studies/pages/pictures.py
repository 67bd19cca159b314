"""Slices with what the model saw drawn in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
from nibabel.affines import apply_affine
from PIL import Image, ImageDraw

from calfuse.report.pictures import AMBER, GREEN, VIOLET, Gallery, outlined, small
from calfuse.scans.catalog.studies import Acquisition
from calfuse.scans.masks.labels import Labels
from calfuse.scans.masks.mask import mask_for
from calfuse.scans.preprocessing.head import Survey, finite
from calfuse.scans.preprocessing.pipeline import onto_slice
from calfuse.scans.scan import Scan
from calfuse.studies.verdicts.finding import Finding
from calfuse.studies.verdicts.judge import judge
from calfuse.studies.verdicts.predictor import ScanPredictor
from calfuse.studies.verdicts.study_loop import read_acquisition


@dataclass(frozen=True)
class MarkedGallery(Gallery):
    """With a `predictor`, a slice is shown with its outline, or else with Grad-CAM.

    Those of the `acquisitions` that have a reference mask show it too. `outlines` has the file of each whole scan's
    own outline, by the scan's path and series.
    """

    predictor: ScanPredictor | None = None
    acquisitions: Sequence[Acquisition] = ()
    outlines: Mapping[tuple[str, str], Path] = field(default_factory=dict)

    @property
    def shows_attention(self) -> bool:
        """Grad-CAM needs PyTorch, which an install for prediction only lacks."""
        return bool(self.predictor and not self.predictor.locates and find_spec("torch"))

    @property
    def legend(self) -> str:
        parts = []
        if self.shows_attention:
            parts.append("Grad-CAM marks the regions that raised the predicted class. It is no tumor outline.")
        elif self.predictor and self.predictor.locates:
            parts.append("The model's outline is in orange. It is no segmentation to plan by.")
        if any(one.entry.masks for one in self.acquisitions):
            parts.append("The reference is in green.")
        return " ".join(parts)

    def marked(self, plain: Image.Image, scan: Scan, number: int, row: pd.Series) -> list[Image.Image]:
        frame = None if pd.isna(row.get("frame")) else row["frame"]
        own = (one for one in self.acquisitions if Path(row["path"]) in one.entry.files and one.entry.frame == frame)
        one, pictures = next(own, None), [plain]
        if one and (outline := self.outlines.get((str(one.entry.path), one.name))):
            pictures.append(outlined(plain, _plane_of(one, (outline,), (), row)))
        elif self.predictor and (self.predictor.locates or self.shows_attention):
            mark = np.asarray(small((255 * _mark(scan.pick(number), self.predictor)).astype(np.uint8)))
            pictures.append(_heated(plain, mark) if self.shows_attention else outlined(plain, mark))
        if one and one.entry.masks:
            pictures[-1] = outlined(pictures[-1], _plane_of(one, one.entry.masks, one.entry.mask_labels, row), GREEN)
        return pictures


def _plane_of(one: Acquisition, masks: Sequence[Path | None], labels: Labels, row: pd.Series) -> np.ndarray:
    """The row's slice of a mask, at the size of its picture."""
    scan = read_acquisition(one)
    volume = scan.context or scan
    planes = volume.by_number(mask_for(volume, masks, labels).outline)
    return np.asarray(small(255 * planes[0 if pd.isna(row.get("slice")) else int(row["slice"])].view(np.uint8)))


def _mark(scan: Scan, predictor: ScanPredictor) -> np.ndarray:
    """On a single slice: its outline, or for a model that draws none, Grad-CAM's heat."""
    finding = judge(scan, predictor)
    if finding.mask is not None:
        return scan.grid.stack(finding.mask)[0] > 0
    survey = Survey(list((scan.context or scan).slices.values()))
    square, affine = predictor.network.pipeline(scan.stack[0], survey, scan.grid.spacing)
    heat = predictor.network.heat(square, int(np.argmax([*finding.probabilities.values()])))
    return onto_slice(heat, affine, len(square), scan.stack.shape[1:])


def _heated(picture: Image.Image, heat: np.ndarray) -> Image.Image:
    from matplotlib import colormaps  # It takes half a second.

    colours = Image.fromarray(colormaps["inferno"](heat, bytes=True)[..., :3])
    return Image.composite(colours, picture.convert("RGB"), Image.fromarray((0.7 * heat).astype(np.uint8)))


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
