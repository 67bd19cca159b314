"""Tumor-free slices of any thickness and tilt, cut from whole heads. They show the network normal anatomy."""

from dataclasses import dataclass
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from calfuse.scans.catalog.series_selection import select_series
from calfuse.scans.catalog.sources import find_unlabelled
from calfuse.scans.catalog.studies import find_studies
from calfuse.scans.preprocessing.head import head_levels
from calfuse.scans.scan import Scan

MAX_TILT_DEGREES = 20
THICKNESS_MM = (1, 6)
GAP_MM = 6
FIELD_MM = 256
# A slab must show this share of the head's largest section.
MIN_AREA = 0.3
# The order of the patient's axes in an axial, a coronal and a sagittal stack, and how often each is drawn.
PLANES, PLANE_SHARES = [[0, 1, 2], [0, 2, 1], [1, 2, 0]], [0.7, 0.15, 0.15]


@dataclass(frozen=True)
class Head:
    """No slab comes within `clearance_mm` of `tumor`, which is a place in the scan's RAS millimetres."""

    path: Path
    patient: str
    sequence: str
    stacks: int
    slabs_per_stack: int
    tumor: tuple[float, float, float] = (0, 0, 0)
    clearance_mm: float = 0


def heads(outside: Path) -> list[Head]:
    """The only two heads with contrast are used many times."""
    healthy = pd.read_csv(outside / "ixi" / "volumes.csv").query("split == 'train'")
    return [
        Head(outside / "remind", "remind", "contrast T1", 45, 20, (934, 818, 476), 40),
        Head(outside / "schwannoma", "schwannoma", "contrast T1", 40, 20, (-22, 8, -44), 26),
        *(Head(outside / "ixi" / one.path, f"ixi-{one.patient}", "T1", 1, 10) for one in healthy.itertuples()),
    ]


def cut_stack(scan: Scan, random: np.random.Generator) -> nibabel.Nifti1Image:
    """A stack of slabs through the whole scan, in a random plane, tilt and thickness."""
    axis = random.normal(size=3)
    tilt = Rotation.from_rotvec(axis / np.linalg.norm(axis) * random.uniform(0, MAX_TILT_DEGREES), degrees=True)
    directions = tilt.as_matrix()[:, PLANES[random.choice(3, p=PLANE_SHARES)]]
    pixel_mm = max(1.0, float(scan.grid.steps.min()))
    steps = np.array([pixel_mm, pixel_mm, GAP_MM])
    shape = (FIELD_MM / steps).astype(int)
    centre = scan.grid.corners.mean(0) + directions[:, 2] * random.uniform(0, GAP_MM)
    affine = from_matvec(directions * steps, centre - directions @ (steps * shape / 2))

    thickness = random.uniform(*THICKNESS_MM)
    count = int(np.ceil(thickness / pixel_mm))
    planes = []
    for offset_mm in (np.arange(count) + 0.5 - count / 2) * thickness / count:
        to_voxels = np.linalg.inv(scan.grid.affine) @ affine @ from_matvec(np.eye(3), [0, 0, offset_mm / GAP_MM])
        planes.append(ndimage.affine_transform(scan.voxels, to_voxels, output_shape=shape, output="f4", order=1))
    image = nibabel.Nifti1Image(np.mean(planes, 0).round().astype(np.int16), affine)
    image.header.set_dim_info(slice=2)
    return image


def usable_slabs(image: nibabel.Nifti1Image, head: Head) -> list[int]:
    """The slabs that show the head, and not its tumor."""
    voxels = np.asarray(image.dataobj)
    areas = (voxels > head_levels(voxels[::4, ::4])[1]).sum((0, 1))
    tumor_position = apply_affine(np.linalg.inv(image.affine), head.tumor)[2]
    far = GAP_MM * np.abs(np.arange(len(areas)) - tumor_position) >= head.clearance_mm
    return np.flatnonzero(far & (areas >= MIN_AREA * areas.max())).tolist()


def slab_rows(outside: Path, folder: Path) -> pd.DataFrame:
    """Write the stacks into `folder`, and give a row of the training table for each slab that is used."""
    random, rows = np.random.default_rng(43), []
    folder.mkdir(parents=True, exist_ok=True)
    for head in heads(outside):
        (study,) = find_studies(find_unlabelled(head.path))
        series = select_series(study.acquisitions).judged[0].series
        assert series
        scan = series.read()
        for stack in range(head.stacks):
            image, path = cut_stack(scan, random), folder / f"{head.patient}-{stack}.nii"
            nibabel.save(image, path)
            numbers = sorted(random.permutation(usable_slabs(image, head))[: head.slabs_per_stack])
            rows += [
                {"path": path, "slice": one, "patient": head.patient, "sequence": head.sequence} for one in numbers
            ]
    return pd.DataFrame(rows).assign(label="no_tumor", split="train")
