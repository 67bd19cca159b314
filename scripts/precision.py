"""Whether `--precision int8` keeps float32's presence, and its volume within 3%, on the validation volumes."""

import argparse
import subprocess
import sys
from pathlib import Path

import pandas as pd
from outside import SOURCES, volume_table

PRECISIONS = ("float32", "int8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--outside", type=Path, required=True, help="The outside sets, as docs/data.md lays them out.")
    parser.add_argument("--work", type=Path, default="runs/precision", help="A stopped run continues there.")
    parser.add_argument("--sources", nargs="+", choices=SOURCES, default=SOURCES)
    arguments = parser.parse_args()
    work, volumes = arguments.work, pd.read_csv(volume_table(arguments.outside.absolute(), arguments.work))
    volumes = volumes[(volumes["split"] == "validation") & volumes["source"].isin(arguments.sources)]
    volumes[["path", "source"]].to_csv(work / "paths.csv", index=False)
    for precision in PRECISIONS:
        places = ["--dataset_dir", work / "paths.csv", "--output_dir", work / precision]
        settings = ["--precision", precision, "--resume", "--show_images", "false"]
        subprocess.run([sys.executable, "-m", "calfuse", "predict", *places, *settings], check=True)

    exact, rounded = (pd.read_csv(work / precision / "scans.csv", index_col="path") for precision in PRECISIONS)
    apart = (rounded["volume_ml"] / exact["volume_ml"] - 1).abs()[exact["volume_ml"] > 0]
    print(f"Volumes: {len(exact)}. With another presence: {(rounded['presence'] != exact['presence']).sum()}.")
    print(f"Outlined: {len(apart)}. With a volume over 3% apart: {(apart > 0.03).sum()}.")
    print(f"The volumes are {apart.median():.1%} apart at the median, and {apart.max():.1%} at most.")


if __name__ == "__main__":
    main()
