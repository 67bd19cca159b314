"""Run the studies behind docs/results.md through calfuse's own commands.

A run whose table is already in --results is skipped, and an interrupted one continues. Each study ends with a report.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from hardware import describe_hardware

from calfuse.processes import choose_device
from calfuse.runs.checkpoint import read_description


@dataclass(frozen=True)
class Study:
    """With `held_out`, each run is tested on its own test split instead of on BT-MRI."""

    architectures: tuple[str, ...]
    seeds: tuple[int, ...]
    settings: str
    held_out: bool


STUDIES = {
    "new_patients": Study(
        ("fusion", "fusion_cnn_only", "swin_t"), (43,), "--split all --test_fraction 0.2 --split_seed 43", True
    ),
    "paper": Study(("fusion", "resnet50", "swin_t"), (43, 356, 433), "--split_by image", False),
}


def calfuse(*words: object) -> None:
    command = [str(word) for word in words]
    print("calfuse", shlex.join(command), flush=True)
    subprocess.run([Path(sys.executable).with_name("calfuse"), *command], check=True)


def run(study: Study, architecture: str, seed: int, table: Path, arguments: argparse.Namespace) -> None:
    folder, cache = arguments.work / table.parent.name / table.stem, ("--cache_dir", arguments.work / "cache")
    recipe = f"--architecture {architecture} --seed {seed} {study.settings} --resume True"
    recipe += f" --image_size {arguments.image_size} --epochs {arguments.epochs}"
    calfuse("train", "--dataset_dir", arguments.brisc, *recipe.split(), "--output_dir", folder, *cache)
    predictions = folder / "evaluation" / "predictions.csv"
    if not predictions.exists():
        test = ("--split", "test") if study.held_out else ("--dataset_dir", arguments.bt_mri)
        calfuse("evaluate", "--checkpoint", folder, *test, "--output_dir", predictions.parent, *cache)
    table.parent.mkdir(parents=True, exist_ok=True)
    hardware = describe_hardware(choose_device("auto"))
    about = json.loads(read_description(folder / "model.pt").to_json()) | {"hardware": hardware}
    table.with_suffix(".json").write_text(json.dumps(about, indent=1) + "\n")
    compact(predictions, arguments.brisc if study.held_out else arguments.bt_mri, table)


def compact(predictions: Path, root: Path, table: Path) -> None:
    """Keep what the results are computed from, with paths relative to the data set."""
    rows = pd.read_csv(predictions).drop(columns=["prediction", "confidence", "nearest", "similarity", "distance"])
    rows["path"] = [Path(os.path.relpath(path, root)).as_posix() for path in rows["path"]]
    rows.to_csv(table, index=False, float_format="%.6g")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--brisc", type=Path, required=True, help="BRISC2025's classification_task folder.")
    parser.add_argument("--bt_mri", type=Path, required=True, help="The folder that holds BT-MRI's Testing.")
    parser.add_argument("--work", type=Path, default=Path("runs/reproduce"), help="Where runs and reports go.")
    parser.add_argument("--results", type=Path, default=Path(__file__).parents[1] / "results")
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--image_size", type=int, default=112)
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()
    for name in arguments.studies:
        study, tables = STUDIES[name], []
        for seed in study.seeds:
            for architecture in study.architectures:
                tables.append(arguments.results / name / f"{architecture}-seed{seed}.csv")
                if not tables[-1].exists():
                    run(study, architecture, seed, tables[-1], arguments)
        if not (report := arguments.work / name / "report").exists():
            calfuse("report", "--predictions", *tables, "--output_dir", report)


if __name__ == "__main__":
    main()
