"""Train and test the calibrated recipe and the paper's on new patients, for docs/results.md.

A run whose tables are already in --results is skipped, and an interrupted run continues.
"""

import argparse
import fnmatch
import itertools
import json
import shlex
from pathlib import Path

import pandas as pd
from paper import calfuse
from storing import read_predictions, store, store_description

NEW_PATIENTS = "--split all --test_fraction 0.2 --split_seed 43"
# The stored results are of the fusion with these ResNet50 weights.
FUSION = f"{NEW_PATIENTS} --architecture resnet50.a1_in1k+swin_t"
NOTE = (
    "Most tumor slices behind this model come from one hospital group, and its no-tumor slices from other sources and "
    "sequences. No independent site was tested."
)
CALIBRATED = f"{FUSION} --overlay calibrated.yaml --half_precision --note {shlex.quote(NOTE)}"


def plan(arguments: argparse.Namespace) -> dict[str, tuple[str, list[str]]]:
    """Each run's settings and tests."""
    short, long, tests = (
        f"--epochs {arguments.epochs}",
        f"--epochs {arguments.calibrated_epochs}",
        ["held_out", "shift"],
    )
    runs = {"new_patients/fusion-seed43": (f"{FUSION} {short}", tests)}
    runs["calibrated/fusion-seed43"] = f"{CALIBRATED} {long}", tests + ["bt_mri"] * bool(arguments.bt_mri)
    if arguments.bt_mri:
        runs["defaults/fusion-seed43"] = short, ["bt_mri"]
        for name in ("fusion_cnn_only", "swin_t"):
            runs[f"new_patients/{name}-seed43"] = f"{NEW_PATIENTS} --architecture {name} {short}", ["held_out"]
        for seed, name in itertools.product((43, 356, 433), ("fusion", "resnet50", "swin_t")):
            settings = f"--split_by image --architecture {name} --seed {seed} {short}"
            runs[f"paper/{name}-seed{seed}"] = settings, ["bt_mri"]
    return runs


def carry_out(name: str, settings: str, tests: list[str], arguments: argparse.Namespace) -> None:
    """Fill RESULTS/STUDY/ with the run's description, and RESULTS/STUDY/TEST/ with a table for each test."""
    folder, about = arguments.work / name, arguments.results / f"{name}.json"
    tables = {test: about.parent / test / f"{about.stem}.csv" for test in tests}
    if all(table.exists() for table in tables.values()):
        return
    if about.exists() and not folder.exists():
        print(f"Skipping {name}: its results are of other weights than a new run's. Give --results a new folder.")
        return
    cache, precision = ("--cache_dir", arguments.work / "cache"), ("--precision", arguments.precision)
    recipe = (*shlex.split(settings), "--image_size", arguments.image_size, *precision)
    calfuse("train", "--dataset_dir", arguments.brisc, *recipe, "--output_dir", folder, "--resume", *cache)
    store_description(folder, about)
    options = {
        "held_out": ("--split", "test", "--precision", "float32"),
        "bt_mri": ("--dataset_dir", arguments.bt_mri, "--precision", "float32"),
        "shift": ("--split", "test", "--shift", *precision),
    }
    for test, table in tables.items():
        if not (folder / test / "metrics.json").exists():
            calfuse("evaluate", "--checkpoint", folder, *options[test], "--output_dir", folder / test, *cache)
        if test == "shift":
            store(pd.DataFrame(json.loads((folder / test / "metrics.json").read_bytes())["simulated_shift"]), table)
        else:
            store(read_predictions(folder / test), table, arguments.bt_mri if test == "bt_mri" else arguments.brisc)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--brisc", type=Path, required=True, help="BRISC2025's classification_task folder.")
    parser.add_argument("--bt_mri", type=Path, help="The folder with BT-MRI's Testing. It adds short baseline runs.")
    parser.add_argument("--work", type=Path, default=Path("runs/reproduce"), help="Where runs and reports go.")
    parser.add_argument("--results", type=Path, default=Path(__file__).parents[1] / "results")
    parser.add_argument("--only", default="*", help="A pattern of run names, such as 'calibrated/*'.")
    parser.add_argument("--image_size", type=int, default=112)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--calibrated_epochs", type=int, default=7)
    parser.add_argument("--precision", default="auto", help="For training and the simulated shifts.")
    arguments = parser.parse_args()
    runs = plan(arguments)
    names = fnmatch.filter(runs, arguments.only)
    if not names:
        parser.error(f"--only matches none of {', '.join(runs)}")
    for name in names:
        carry_out(name, *runs[name], arguments)


if __name__ == "__main__":
    main()
