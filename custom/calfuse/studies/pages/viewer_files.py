"""The pictures of one case, and the copy of its scan that the viewer loads.

The voxels lie in a script of their own under cases/, which a page opened from disk can load on demand.
"""

import base64
import gzip
import json
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
from nibabel.affines import apply_affine
from PIL import Image

from calfuse.scans.files import atomic_file, write_text
from calfuse.scans.preprocessing.head import Survey, finite
from calfuse.scans.scan import Scan
from calfuse.studies.measuring.coarse_head import voxel_positions
from calfuse.studies.measuring.lesions import Lesion
from calfuse.studies.pages.pictures import key_slice
from calfuse.studies.verdicts.finding import Candidate
from calfuse.studies.verdicts.study_loop import Case

# The viewer's copy of a scan has at most so many voxels a side.
_MAX_VOXELS = 320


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
        save_picture(key_slice(scan, finding, key, number, case.reference), folder / name)
    if scan.grid.depth == 1:
        unmarked = replace(finding, mask=None, whole=None, candidates=[])
        save_picture(key_slice(scan, unmarked, finding.key_slice).convert("L"), folder / "cases" / f"{case.name}.png")
        return [*names, f"cases/{case.name}.png"]
    overlays = {"whole": finding.whole, "outline": finding.mask, "reference": case.reference}
    overlays |= {"model": finding.opinion.own} if finding.opinion else {}
    content = {
        "scan": _encoded(_in_8_bits(scan), scan),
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
    places = voxel_positions(marked, scan.grid, 10**6)
    return places[np.linalg.norm(places - places.mean(0), axis=1).argmin()].round(2).tolist()


def _every(scan: Scan) -> np.ndarray:
    return -(-np.array(scan.grid.shape) // _MAX_VOXELS)


def _reduced(values: np.ndarray, scan: Scan) -> np.ndarray:
    return values[tuple(slice(None, None, step) for step in _every(scan))]


def _in_8_bits(scan: Scan) -> np.ndarray:
    low, high = Survey(list(scan.slices.values())).window(99.9)
    return ((finite(_reduced(scan.voxels, scan)) - low) * (255 / (high - low))).clip(0, 255)


def _encoded(values: np.ndarray, scan: Scan) -> str:
    image = nibabel.Nifti1Image(values.astype(np.uint8), scan.grid.affine @ np.diag([*_every(scan), 1]))
    return base64.b64encode(gzip.compress(image.to_bytes(), 1, mtime=0)).decode()


def save_picture(picture: Image.Image, path: Path) -> None:
    with atomic_file(path) as file:
        picture.save(file, "PNG", compress_level=3)
