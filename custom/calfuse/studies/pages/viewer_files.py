"""Slices with what the model saw drawn in, and the copy of a scan that the viewer loads."""

import base64
import gzip
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
from nibabel.affines import apply_affine
from PIL import Image, ImageDraw

from calfuse.report.pictures import AMBER, GREEN, VIOLET, Gallery, outlined, small
from calfuse.scans.catalog.studies import Acquisition
from calfuse.scans.files import atomic_file, write_text
from calfuse.scans.masks.labels import Labels
from calfuse.scans.masks.mask import mask_for
from calfuse.scans.preprocessing.head import finite
from calfuse.scans.preprocessing.pipeline import onto_slice
from calfuse.scans.scan import Scan
from calfuse.studies.measuring.coarse_head import voxel_positions
from calfuse.studies.measuring.lesions import Lesion
from calfuse.studies.verdicts.finding import Candidate, Finding
from calfuse.studies.verdicts.judge import judge
from calfuse.studies.verdicts.regions import central
from calfuse.studies.verdicts.rule import ScanPredictor
from calfuse.studies.verdicts.study_loop import Case, read_acquisition

# The viewer's copy of a scan has at most so many voxels a side.
_MAX_VOXELS = 320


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
    square, affine = predictor.network.pipeline(scan.stack[0], (scan.context or scan).survey, scan.grid.spacing)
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
    values = scan.slices[number]
    extent = np.multiply(values.shape, scan.grid.spacing)
    height, width = np.maximum(1, np.rint(side * extent / extent.max())).astype(int).tolist()
    picture = Image.fromarray(_windowed(values, scan, 99.5)).resize((width, height), Image.Resampling.BICUBIC)
    picture = picture.convert("RGB")
    for mask, colour in ((finding.whole, VIOLET), (reference, GREEN), (finding.mask, AMBER)):
        if mask is not None and mask.size:
            plane = scan.by_number(mask)[number]
            inside = 255 * (plane == only if only and mask is not reference else plane > 0).astype(np.uint8)
            enlarged = Image.fromarray(inside).resize((width, height), Image.Resampling.BILINEAR)
            picture = outlined(picture, np.asarray(enlarged), colour)
    for one in finding.candidates:
        if one.voxel and one.key_slice == number and only in (0, one.number):
            row, column = (apply_affine(np.linalg.inv(scan.grid.from_stack), one.voxel)[1:] + 0.5) / values.shape
            x, y, radius = column * width, row * height, side / 16
            ImageDraw.Draw(picture).ellipse((x - radius, y - radius, x + radius, y + radius), outline=VIOLET, width=2)
    return picture


def write_pictures(case: Case, folder: Path) -> list[str]:
    """A key slice for each lesion and candidate, or else one, and the viewer's copy of a scan. Returns their names."""
    scan, finding = case.scan, case.finding
    spots: list[Lesion | Candidate] = [*finding.lesions, *finding.candidates] if scan.grid.depth > 1 else []
    keys = {spot.number: spot.key_slice for spot in spots} or {0: finding.key_slice}
    # The reference's missed lesions have the numbers from -1 down.
    regions = {-place: one for place, one in enumerate(case.missed_lesions(), 1)}
    missed = {number: _largest_slice(scan, one) for number, one in regions.items()}
    keys |= {0: missed[-1]} if missed else {}
    names = [f"key_slices/{case.name}-{number}.png" for number in keys]
    for name, (number, key) in zip(names, keys.items(), strict=True):
        save_picture(key_slice(scan, finding, key, number, case.truth.outline), folder / name)
    if scan.grid.depth == 1:
        unmarked = replace(finding, mask=None, whole=None, candidates=[])
        save_picture(key_slice(scan, unmarked, finding.key_slice).convert("L"), folder / "cases" / f"{case.name}.png")
        return [*names, f"cases/{case.name}.png"]
    overlays = {"whole": finding.whole, "outline": finding.mask, "reference": case.truth.outline}
    overlays |= {"model": finding.opinion.own} if finding.opinion else {}
    content = {
        "scan": _encoded(_windowed(_reduced(scan.voxels, scan), scan, 99.9), scan),
        "overlays": {
            name: _encoded(_reduced(mask if name == "outline" else mask > 0, scan), scan)
            for name, mask in overlays.items()
            if mask is not None and mask.any()
        },
        "centres": {number: _centre(case, number, key, regions.get(number)) for number, key in (keys | missed).items()},
        "fromStack": (scan.grid.affine @ scan.grid.from_stack).tolist(),
        "toStack": np.linalg.inv(scan.grid.affine @ scan.grid.from_stack).tolist(),
        "numbers": [source and source.number for source in scan.sources],
        "placed": scan.grid.placed,
    }
    write_text(folder / "cases" / f"{case.name}.js", f"caseLoaded({json.dumps(case.name)}, {json.dumps(content)});\n")
    return [*names, f"cases/{case.name}.js"]


def _largest_slice(scan: Scan, region: np.ndarray) -> int:
    areas = {key: np.count_nonzero(plane) for key, plane in scan.by_number(region).items()}
    return max(areas, key=areas.__getitem__)


def _centre(case: Case, number: int, key: int, missed: np.ndarray | None) -> list[float]:
    """In millimetres, the middle of a lesion on its key slice. For 0 it is the middle of the slice."""
    scan, marked = case.scan, np.zeros(case.scan.grid.shape, bool)
    if voxel := next((one.voxel for one in case.finding.candidates if one.number == number), ()):
        return apply_affine(scan.grid.affine, voxel).round(2).tolist()
    region = case.finding.mask == number if number > 0 and case.finding.mask is not None else missed
    inside = None if region is None else scan.by_number(region)[key]
    scan.by_number(marked)[key][...] = inside if inside is not None and inside.any() else True
    return central(voxel_positions(marked, scan.grid, 10**6)).round(2).tolist()


def _every(scan: Scan) -> np.ndarray:
    return -(-np.array(scan.grid.shape) // _MAX_VOXELS)


def _reduced(values: np.ndarray, scan: Scan) -> np.ndarray:
    return values[tuple(slice(None, None, step) for step in _every(scan))]


def _windowed(values: np.ndarray, scan: Scan, percentile: float) -> np.ndarray:
    low, high = scan.survey.window(percentile)
    return ((finite(values) - low) * (255 / (high - low))).clip(0, 255).astype(np.uint8)


def _encoded(values: np.ndarray, scan: Scan) -> str:
    image = nibabel.Nifti1Image(values.astype(np.uint8), scan.grid.affine @ np.diag([*_every(scan), 1]))
    return base64.b64encode(gzip.compress(image.to_bytes(), 1, mtime=0)).decode()


def save_picture(picture: Image.Image, path: Path) -> None:
    with atomic_file(path) as file:
        picture.save(file, "PNG", compress_level=3)
