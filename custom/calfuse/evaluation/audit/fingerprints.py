"""What the audit keeps of a set. Thumbnails show patients' scans, so this stays in the run folder."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from calfuse.datasets.slices import SliceSet
from calfuse.errors import CalfuseError, first_line
from calfuse.scans.catalog.public import public_patient
from calfuse.scans.files import atomic_file

_KEPT = ("path", "slice", "label", "patient", "split", "volume", "digest", "group")


@dataclass(frozen=True)
class Fingerprints:
    """The image table, and a thumbnail for each of its rows."""

    table: pd.DataFrame
    thumbnails: np.ndarray

    @classmethod
    def of(cls, slices: SliceSet) -> "Fingerprints":
        return cls(slices.table[[name for name in slices.table if name in _KEPT]], slices.field("thumbnail"))

    @classmethod
    def join(cls, parts: Sequence["Fingerprints"]) -> "Fingerprints":
        table = pd.concat([part.table for part in parts], ignore_index=True)
        return cls(table, np.concatenate([part.thumbnails for part in parts]))

    def where(self, mask: pd.Series | np.ndarray) -> "Fingerprints":
        return Fingerprints(self.table[mask].reset_index(drop=True), self.thumbnails[np.asarray(mask)])

    def identities(self) -> pd.DataFrame:
        """Rows of `image` and `identity`: its patient, its public patient, and its volume, as far as it has them."""
        table = self.table
        in_volume = (table["volume"] == table["path"]).to_numpy()
        kinds = {
            "patient ": table["patient"],
            "public ": table["digest"].map(public_patient),
            "file ": table["digest"].where(in_volume, ""),
            "volume ": table["volume"],
        }
        named = pd.concat([kind + values[values != ""].astype(str) for kind, values in kinds.items()])
        return pd.DataFrame({"image": named.index, "identity": named.to_numpy()})

    def names(self) -> pd.Series:
        """Each image's path, with its slice number if it has one."""
        return self.table["path"] + (" slice " + self.table["slice"].astype("string")).fillna("")

    def save(self, path: Path) -> None:
        columns = {name: column.astype("string").fillna("").to_numpy(str) for name, column in self.table.items()}
        with atomic_file(path) as file:
            np.savez_compressed(file, thumbnails=self.thumbnails, **columns)  # type: ignore[arg-type]

    @classmethod
    def load(cls, path: Path) -> "Fingerprints":
        try:
            with np.load(path) as stored:
                table = pd.DataFrame({name: stored[name] for name in stored if name != "thumbnails"})
                numbers = pd.to_numeric(table["slice"], errors="coerce").astype("Int64")
                return cls(table.assign(slice=numbers, group=table["group"].astype(int)), stored["thumbnails"])
        except Exception as error:  # A damaged archive raises any of zipfile's, zlib's and NumPy's errors.
            raise CalfuseError(f"Cannot read {path}: {first_line(error)}. Restore it from a copy.") from error
