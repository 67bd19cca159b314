"""The whole volumes from other hospitals, as one table."""

from pathlib import Path

import pandas as pd

from calfuse.files import atomic_file

SOURCES = ("brats", "lgg", "ixi", "stripped", "tumor_free")
# In BraTS these are the tumor's core, without the edema. The other masks hold only 1.
MASK_LABELS = [1, 4]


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
