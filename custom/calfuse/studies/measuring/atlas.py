"""The name of the region at a place in MNI space."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from nibabel.affines import apply_affine
from scipy import ndimage
from scipy.spatial import KDTree

from calfuse.errors import CalfuseError, explained
from calfuse.locations import THIRD_PARTY
from calfuse.scans.formats.reader import read_scan
from calfuse.scans.formats.sidecars import stem
from calfuse.scans.scan import Scan
from calfuse.scans.tables import read_table

# A place further than this from every region of a user's atlas has none.
_REACH_MM = 25
# Its regions fill the brain and the few millimetres around it. scripts/regions.py makes it.
REGIONS = THIRD_PARTY / "regions.nii.gz"


@dataclass(frozen=True)
class Atlas:
    """A volume of labels in MNI space, beside a table of `index` and `name` that has its name. With none, the lobes."""

    path: Path | None = None

    def region(self, places: np.ndarray) -> str:
        """The commonest among these places' regions. Nothing, if most of them lie outside the brain."""
        regions, names = _own_regions()
        found = ndimage.map_coordinates(regions.voxels, regions.grid.index_of(places).T, order=0)
        named = pd.Series(found[found > 0]).map(names)
        if self.path:
            tree, theirs = self.lookup
            distance, nearest = tree.query(places[found > 0], distance_upper_bound=_REACH_MM)
            named = pd.Series(theirs[nearest[np.isfinite(distance)]])
        return named.mode()[0] if len(named) > len(places) / 2 else ""

    @cached_property
    def lookup(self) -> tuple[KDTree, np.ndarray]:
        assert self.path
        names = _names(self.path)
        with explained(f"The atlas {self.path}", "."):
            atlas = read_scan(self.path)
        every = np.maximum(1, 2 // atlas.grid.steps.round(3)).astype(int)
        labels = np.rint(atlas.voxels[:: every[0], :: every[1], :: every[2]]).astype(int)
        index = np.argwhere(np.isin(labels, list(names)))
        if not len(index):
            raise CalfuseError(f"The atlas {self.path} has none of the indices that its table names.")
        named = pd.Series(labels[tuple(index.T)]).map(names).to_numpy()
        return KDTree(apply_affine(atlas.grid.affine, index * every)), named


@functools.cache
def _own_regions() -> tuple[Scan, Mapping[int, str]]:
    return read_scan(REGIONS), _names(REGIONS)


def _names(atlas: Path) -> Mapping[int, str]:
    tables = [path for end in (".tsv", ".csv") if (path := atlas.with_name(stem(atlas) + end)).is_file()]
    if not tables:
        raise CalfuseError(
            f"The atlas {atlas} needs a table of index and name beside it, as {stem(atlas)}.tsv or .csv."
        )
    table = read_table(tables[0], ["index", "name"])
    numbers = pd.to_numeric(table["index"].where(table["index"].str.fullmatch(r"\d{1,9}(\.0{1,2})?")))
    if numbers.isna().any():
        raise CalfuseError(f"{tables[0]}, line {numbers.isna().idxmax()}: index must be a whole number.")
    return {int(number): name for number, name in zip(numbers, table["name"], strict=True) if number}
