"""Make the calibrated run of scripts/reproduce.py the model that calfuse ships, and list its held-out slices."""

import argparse
import os
import shutil
from pathlib import Path

import pandas as pd

MODELS = Path(__file__).parents[1] / "bundle" / "models"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--brisc", type=Path, required=True, help="BRISC2025's classification_task folder.")
    parser.add_argument("--run", type=Path, default=Path("runs/reproduce/calibrated/fusion-seed43"))
    arguments = parser.parse_args()
    held_out = pd.read_csv(arguments.run / "split.csv").query("split == 'test'")
    held_out["path"] = [Path(os.path.relpath(path, arguments.brisc)).as_posix() for path in held_out["path"]]
    MODELS.mkdir(exist_ok=True)
    held_out[["path", "label", "patient"]].to_csv(MODELS / "test_set.csv", index=False)
    shutil.copyfile(arguments.run / "model.pt", MODELS / "model.pt")


if __name__ == "__main__":
    main()
