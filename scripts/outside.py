"""The scans and slices that measure the shipped model, as tables."""

from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
from nibabel.affines import from_matvec

from calfuse.scans.files import atomic_file
from calfuse.scans.formats.reader import read_scan

SOURCES = ("brats", "africa", "gliomas", "lgg", "ixi", "stripped", "tumor_free", "contrast")
# In BraTS these are the tumor's core, without the edema. The other masks hold only 1.
MASK_LABELS = [1, 3, 4]
# This head of the IXI test split also has slices in BRISC, on which the model trained.
IN_BRISC = "IXI014"
# For each visit of PROTEAS: its date, and the centre of its metastasis in the RAS millimetres of the DICOM series.
PROTEAS = {
    "baseline": ("2020-01-07", (-28, -42, 45)),
    "fu1": ("2020-02-14", (-32, -41, 53)),
    "fu2": ("2020-05-20", (-30, -39, 50)),
    "fu3": ("2020-08-10", (-27, -42, 82)),
    "fu4": ("2020-11-10", (-29, -46, 74)),
}


def volume_table(outside: Path, work: Path) -> Path:
    """Write every set's volumes.csv into one, with the column `source`."""
    parts = []
    for source in SOURCES:
        rows = pd.read_csv(outside / source / "volumes.csv").reindex(
            columns=["path", "mask", "label", "patient", "split"]
        )
        for column in ("path", "mask"):
            rows[column] = [outside / source / name if pd.notna(name) else None for name in rows[column]]
        parts.append(rows.assign(source=source))
    parts.append(proteas_rows(outside / "proteas", work / "proteas"))
    with atomic_file(work / "volumes.csv") as file:
        pd.concat(parts).query("patient != @IN_BRISC").to_csv(file, index=False)
    return work / "volumes.csv"


def proteas_rows(folder: Path, work: Path) -> pd.DataFrame:
    """Each visit twice: at 1 mm with its mask, and as acquired, where a ball of the core's volume stands for a mask."""
    rows = []
    work.mkdir(parents=True, exist_ok=True)
    for visit, (date, centre) in PROTEAS.items():
        mask, ball = folder / "tumor segmentation" / f"P01_tumor_mask_{visit}.nii.gz", work / f"{visit}.nii.gz"
        outline = read_scan(mask)
        core_ml = np.isin(outline.voxels, [1, 2]).sum() * outline.grid.voxel_ml
        index = np.moveaxis(np.indices((41, 41, 41)), 0, -1) - 20
        inside = np.linalg.norm(index, axis=-1) <= (750 * core_ml / np.pi) ** (1 / 3)
        nibabel.save(
            nibabel.Nifti1Image(inside.astype(np.uint8), from_matvec(np.eye(3), np.subtract(centre, 20))), ball
        )
        rows.append({"path": folder / "BraTS" / visit / "t1c.nii.gz", "mask": mask, "mask_labels": "1 2"})
        rows.append({"path": folder / "DICOM" / f"T1C_{date}", "mask": ball, "mask_labels": "1"})
    # The model has no class for a metastasis, and this label asks only that a tumor is found.
    return pd.DataFrame(rows).assign(label="tumor", patient="P01", split="validation", source="proteas")


def slice_rows(outside: Path, source: str) -> pd.DataFrame:
    """The column that states a slice's sequence is renamed, so that the model has to recognise it."""
    rows = pd.read_csv(outside / source / "slices.csv").rename(columns={"sequence": "shown"})
    return rows.assign(path=[outside / source / path for path in rows["path"]]).drop(columns="mask", errors="ignore")


def lesion_table(outside: Path, work: Path) -> Path:
    """The contrast T1 lesions of the teaching cases, with those that the model has no name for."""
    rows = pd.concat([slice_rows(outside, "teaching").query("shown == 'T1C'"), slice_rows(outside, "other")])
    rows[["path", "label", "patient", "split"]].to_csv(work / "lesions.csv", index=False)
    return work / "lesions.csv"
