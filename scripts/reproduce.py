"""Train and test the calibrated recipe and the paper's on new patients, for docs/results.md.

A run whose tables are already in --results is skipped, and an interrupted run continues.
"""

import argparse
import fnmatch
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
from hardware import describe_hardware

from calfuse.processes import choose_device
from calfuse.runs.checkpoint import read_description

# The stored results are of the fusion with these ResNet50 weights.
NEW_PATIENTS = "--architecture resnet50.a1_in1k+swin_t --split all --test_fraction 0.2 --split_seed 43"
NOTE = (
    "Most tumor slices behind this model come from one hospital group, and its no-tumor slices from other sources and "
    "sequences. No independent site was tested."
)
CALIBRATED = f"{NEW_PATIENTS} --overlay calibrated.yaml --half_precision --note {shlex.quote(NOTE)}"


def plan(epochs: int, calibrated_epochs: int) -> dict[str, str]:
    return {
        "new_patients/fusion-seed43": f"{NEW_PATIENTS} --epochs {epochs}",
        "calibrated/fusion-seed43": f"{CALIBRATED} --epochs {calibrated_epochs}",
    }


def calfuse(*words: object) -> None:
    command = [str(word) for word in words]
    print("calfuse", shlex.join(command), flush=True)
    subprocess.run([sys.executable, "-m", "calfuse", *command], check=True)


def carry_out(name: str, settings: str, arguments: argparse.Namespace) -> None:
    """Fill RESULTS/STUDY/ with the run's description, and RESULTS/STUDY/TEST/ with a table for each test."""
    folder, about = arguments.work / name, arguments.results / f"{name}.json"
    tables = {test: about.parent / test / f"{about.stem}.csv" for test in ("held_out", "shift")}
    if all(table.exists() for table in tables.values()):
        return
    if any(table.exists() for table in tables.values()) and not folder.exists():
        print(f"Skipping {name}: its results are of other weights than a new run's. Give --results a new folder.")
        return
    cache, precision = ("--cache_dir", arguments.work / "cache"), ("--precision", arguments.precision)
    recipe = (*shlex.split(settings), "--image_size", arguments.image_size, *precision)
    calfuse("train", "--dataset_dir", arguments.brisc, *recipe, "--output_dir", folder, "--resume", *cache)
    description = json.loads(read_description(folder / "model.pt").to_json())
    about.parent.mkdir(parents=True, exist_ok=True)
    about.write_text(json.dumps(description | {"hardware": describe_hardware(choose_device("auto"))}, indent=1) + "\n")
    options = {
        "held_out": ("--split", "test", "--precision", "float32"),
        "shift": ("--split", "test", "--shift", *precision),
    }
    for test, table in tables.items():
        if not (folder / test / "metrics.json").exists():
            calfuse("evaluate", "--checkpoint", folder, *options[test], "--output_dir", folder / test, *cache)
        table.parent.mkdir(exist_ok=True)
        rows = compact(folder / test, arguments.brisc)
        rows.to_csv(table, index=False, float_format="%.6g")


def compact(evaluation: Path, root: Path) -> pd.DataFrame:
    """The scores under simulated shift, or else the predictions, with paths relative to the data set."""
    if shifts := json.loads((evaluation / "metrics.json").read_bytes()).get("simulated_shift"):
        return pd.DataFrame(shifts)
    rows = pd.read_csv(evaluation / "predictions.csv")
    rows["path"] = [Path(os.path.relpath(path, root)).as_posix() for path in rows["path"]]
    return rows.drop(columns=["prediction", "confidence", "nearest", "similarity", "distance"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--brisc", type=Path, required=True, help="BRISC2025's classification_task folder.")
    parser.add_argument("--work", type=Path, default=Path("runs/reproduce"), help="Where runs and reports go.")
    parser.add_argument("--results", type=Path, default=Path(__file__).parents[1] / "results")
    parser.add_argument("--only", default="*", help="A pattern of run names, such as 'calibrated/*'.")
    parser.add_argument("--image_size", type=int, default=112)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--calibrated_epochs", type=int, default=7)
    parser.add_argument("--precision", default="auto", help="For training and the simulated shifts.")
    arguments = parser.parse_args()
    runs = plan(arguments.epochs, arguments.calibrated_epochs)
    names = fnmatch.filter(runs, arguments.only)
    if not names:
        parser.error(f"--only matches none of {', '.join(runs)}")
    for name in names:
        carry_out(name, runs[name], arguments)


if __name__ == "__main__":
    main()
