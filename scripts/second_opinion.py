"""How many damaged masks the second opinion disputes, and how many good ones. Validation rows choose its threshold."""

import argparse
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from outside import MASK_LABELS, volume_table
from scipy import ndimage
from storing import store

from calfuse.calibration.scans import MIN_CONFIDENCE
from calfuse.scans.formats.reader import read_scan
from calfuse.scans.masks.mask import mask_for
from calfuse.scans.scan import Scan
from calfuse.studies.verdicts.external_mask import DISPUTED_BELOW, Overlay
from calfuse.studies.verdicts.planes import is_thin

GOOD, SHIFT_MM, MAX_DISPUTED = "whole", 10, 0.1


def damaged(mask: np.ndarray, scan: Scan, another: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    grid = scan.grid
    across, along = grid.cut("sagittal").axis, grid.cut("coronal").axis
    yield GOOD, mask
    yield "shifted by 10 mm", np.roll(mask, round(SHIFT_MM / grid.steps[along]), along)
    yield "mirrored", np.flip(mask, across)
    (box,) = ndimage.find_objects(mask.view(np.uint8))
    depth, eroded = ndimage.distance_transform_edt(np.pad(mask[box], 1), grid.steps)[1:-1, 1:-1, 1:-1], mask.copy()
    eroded[box] = depth > np.median(depth[mask[box]])
    yield "eroded to half", eroded
    yield "emptied", np.zeros_like(mask)
    yield "another patient's", ndimage.zoom(another, np.divide(mask.shape, another.shape), order=0)


def opinions(scans: pd.DataFrame, folder: Path) -> Iterator[dict[str, object]]:
    """From the model's own outlines, which no given mask changes."""
    lesions = pd.read_csv(folder / "lesions.csv")
    sure = lesions[lesions["tumor_probability"] >= MIN_CONFIDENCE]
    for _, own in scans.groupby("source"):
        last = own.iloc[-1]
        another = mask_for(read_scan(Path(last["path"])), [Path(last["reference"])], tuple(MASK_LABELS)).outline
        for row in own.itertuples():
            scan, around = read_scan(Path(row.path)), folder / f"whole_{row.mask}"
            true = mask_for(scan, [Path(row.reference)], tuple(MASK_LABELS)).outline
            cores, whole = read_scan(folder / row.mask).voxels, read_scan(around).voxels if around.exists() else None
            for kind, mask in damaged(true, scan, another):
                overlay = Overlay.of(mask, mask, cores, whole)
                lacks = sure["lesion"][sure["path"] == row.path].isin(overlay.untouched).any()
                known = {"patient": row.patient, "source": row.source, "thin": is_thin(scan.grid), "mask": kind}
                yield known | {"dice": overlay.dice, "lacks_a_lesion": lacks, "seen": row.presence == "tumor"}
            another = true


def is_disputed(rows: pd.DataFrame, below: float) -> pd.Series:
    return rows["lacks_a_lesion"] | (rows["dice"] < below)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--outside", type=Path, required=True, help="The outside sets, as docs/data.md lays them out.")
    parser.add_argument("--split", choices=["validation", "test"], required=True)
    parser.add_argument("--work", type=Path, default="runs/second_opinion", help="A stopped run continues there.")
    parser.add_argument("--results", type=Path, default=Path(__file__).parents[1] / "results" / "second_opinion")
    parser.add_argument("--cache_dir", help="The frozen transformer's tokens, as scripts/ship.py left them.")
    arguments = parser.parse_args()
    work, volumes = arguments.work, pd.read_csv(volume_table(arguments.outside.absolute(), arguments.work))
    volumes = volumes[(volumes["split"] == arguments.split) & volumes["mask"].notna()]
    volumes = volumes[volumes["source"] != "proteas"]  # Half of its masks are only balls.
    volumes[["path", "source"]].to_csv(table := work / f"{arguments.split}.csv", index=False)
    if not (judged := work / arguments.split / "scans.csv").exists():
        places = ["--dataset_dir", table, "--output_dir", judged.parent, "--resume", "--show_images", "false"]
        places += ["--cache_dir", arguments.cache_dir] if arguments.cache_dir else []
        subprocess.run([sys.executable, "-m", "calfuse", "predict", *places], check=True)
    scans = volumes.rename(columns={"mask": "reference"}).merge(pd.read_csv(judged)[["path", "presence", "mask"]])
    rows = pd.DataFrame(opinions(scans, judged.parent))
    if arguments.split == "validation":
        good = rows[rows["mask"] == GOOD]
        worst = {below: is_disputed(good, below).groupby(good["thin"]).mean().max() for below in np.arange(20) / 20}
        best = max((below for below, share in worst.items() if share <= MAX_DISPUTED), default=None)
        print(f"The highest threshold that disputes at most a tenth of good masks, in thin and in thick scans: {best}")
    rows["disputed"] = is_disputed(rows, DISPUTED_BELOW)
    store(rows, arguments.results / f"{arguments.split}.csv")
    print(rows.pivot_table("disputed", "mask", "source", lambda one: f"{one.sum()} of {len(one)}", sort=False))


if __name__ == "__main__":
    main()
