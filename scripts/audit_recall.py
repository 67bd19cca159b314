"""How many of the links that comparing all pairs finds are also found by the search in cells.

The public sets are too small for cells to be used, so they are divided into as many as a larger set would have.
"""

import argparse
from pathlib import Path

import pandas as pd

from calfuse.audit import cells
from calfuse.audit.similarity import COPY, SIMILAR, close_pairs
from calfuse.catalog.sources import find_unlabelled
from calfuse.datasets.loading import load_slices


def linked(pairs: pd.DataFrame, least: float) -> set[frozenset[int]]:
    return set(map(frozenset, pairs[pairs["similarity"] >= least][["image", "other"]].to_numpy().tolist()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+", help="Folders of images, which are pooled.")
    parser.add_argument("--as_if", type=int, default=70_000, help="The size of the larger set.")
    arguments = parser.parse_args()
    thumbnails = load_slices([entry for part in arguments.folders for entry in find_unlabelled(part)], 1).thumbnails()
    cells.EXHAUSTIVE_UP_TO = len(thumbnails)
    exhaustive = close_pairs(thumbnails)
    cells.EXHAUSTIVE_UP_TO, cells.CELL_SIZE = 0, round(cells.CELL_SIZE * len(thumbnails) / arguments.as_if)
    by_cells = close_pairs(thumbnails)
    for name, least in (("copy", COPY), ("copy or similar", SIMILAR)):
        wanted, found = linked(exhaustive, least), linked(by_cells, least)
        print(f"{name}: {len(wanted & found):,} of {len(wanted):,} pairs among {len(thumbnails):,} slices")


if __name__ == "__main__":
    main()
