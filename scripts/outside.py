"""The scans and slices that measure the shipped model, as tables."""

from pathlib import Path

import pandas as pd

from calfuse.scans.files import atomic_file

SOURCES = ("brats", "gliomas", "lgg", "ixi", "stripped", "tumor_free", "contrast")
# In BraTS these are the tumor's core, without the edema. The other masks hold only 1.
MASK_LABELS = [1, 3, 4]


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
    with atomic_file(work / "volumes.csv") as file:
        pd.concat(parts).to_csv(file, index=False)
    return work / "volumes.csv"


def slice_rows(outside: Path, source: str) -> pd.DataFrame:
    """The column that states a slice's sequence is renamed, so that the model has to recognise it."""
    rows = pd.read_csv(outside / source / "slices.csv").rename(columns={"sequence": "shown"})
    return rows.assign(path=[outside / source / path for path in rows["path"]]).drop(columns="mask", errors="ignore")


def lesion_table(outside: Path, work: Path) -> Path:
    """The contrast T1 lesions of the teaching cases, with those that the model has no name for."""
    rows = pd.concat([slice_rows(outside, "teaching").query("shown == 'T1C'"), slice_rows(outside, "other")])
    rows[["path", "label", "patient", "split"]].to_csv(work / "lesions.csv", index=False)
    return work / "lesions.csv"
