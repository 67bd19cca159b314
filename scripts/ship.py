"""Train, calibrate and score the model that calfuse ships, through calfuse's own commands.

An interrupted run continues, and finished steps are kept.
"""

import argparse
import shutil
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import yaml
from outside import MASK_LABELS, lesion_table, slice_rows, volume_table
from PIL import Image
from storing import install, read_predictions, store, store_description
from training_table import decathlon_rows, write_training_table

from calfuse.locations import CONFIGS
from calfuse.runs.checkpoint import load_model, read_description, save_model
from calfuse.workflows.launch import launch

ROOT = Path(__file__).parents[1]
NOTE = "Made for contrast T1. Most of its meningiomas and pituitary tumors come from one hospital group."
DATA = "BRISC2025, the Medical Segmentation Decathlon, IXI and four smaller sources of tumor-free slices"
START = "cd58e44:bundle/models/model.pt"
EPOCHS = 3
# The share of wrong verdicts that the scans which are not deferred may hold.
TARGET_ERROR = 0.03
# The share of all lesions that may get a wrong type with no flag.
TYPE_ERROR = 0.05
_UNUSED = ["mask", "segmentation", "series", "study", "kind", "date", "session"]


def starting_model(work: Path) -> Path:
    """The model of release 0.4.0, from this repository's history. It has no full-size path."""
    if not (work / "start.pt").exists():
        shown = subprocess.run(["git", "-C", ROOT, "show", START], check=True, capture_output=True)
        (work / "start.pt").write_bytes(shown.stdout)
    return work / "start.pt"


def train(work: Path, precision: str) -> Path:
    """outline.yaml's recipe, from the starting model's weights."""
    path = work / "shipped" / "model.pt"
    if not (path.exists() and read_description(path).other_sequences):  # Training fits these last.
        run_recipe(work, precision)
    # A handler loaded the starting weights, which the checkpoint's own record does not show.
    model = load_model(path)
    recipe = model.describe().recipe | {"fine_tuned": True}
    save_model(model.with_description(recipe=recipe), path, half_precision=True)
    return path.parent


def run_recipe(work: Path, precision: str) -> None:
    torch.save(load_model(starting_model(work)).network.state_dict(), work / "start_weights.pt")
    recipe = yaml.safe_load((CONFIGS / "outline.yaml").read_bytes())
    recipe |= {"views": 1, "epochs": EPOCHS}  # The training table lists a slice once for each view of it.
    recipe["handlers#start"] = {
        "_target_": "CheckpointLoader",
        "_disabled_": "$@plan.resumed is not None",
        "load_path": str(work / "start_weights.pt"),
        "load_dict": {"network": "@network"},
        "strict": False,
    }
    (overlay := work / "shipped.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
    places = {"dataset_dir": work / "table.csv", "output_dir": work / "shipped", "cache_dir": work / "cache"}
    settings = {"note": NOTE, "data_name": DATA, "precision": precision, "overlay": overlay, "resume": True}
    launch("train", places | settings)


def calibration_table(outside: Path, work: Path) -> Path:
    """The whole volumes, and the tumor-free contrast slices that set the threshold for a lone slice."""
    slices = decathlon_rows(outside, work / "decathlon", "validation").query("label == 'no_tumor'")
    rows = [pd.read_csv(volume_table(outside, work)), slices[["path", "label", "patient", "split"]]]
    pd.concat(rows).to_csv(work / "calibration.csv", index=False)
    return work / "calibration.csv"


def once(command: str, folder: Path, **settings: Any) -> Path:
    if not (folder / "report.html").exists():
        shutil.rmtree(folder, ignore_errors=True)
        launch(command, settings | {"output_dir": folder})
    return folder


def step_train(arguments: argparse.Namespace) -> None:
    """Train, fit the types and the rule for scans on validation rows, and install the result."""
    work, models = arguments.work, ROOT / "bundle" / "models"
    trained = train(work, arguments.precision)
    lesions = {"dataset_dir": lesion_table(arguments.outside, work), "types_only": True, "target_error": TYPE_ERROR}
    typed = once("calibrate", work / "typed", checkpoint=trained, **lesions)
    store(pd.read_csv(typed / "scans.csv"), arguments.results / "validation_types.csv", arguments.outside)
    volumes = {"dataset_dir": calibration_table(arguments.outside, work), "mask_labels": MASK_LABELS}
    fitting = {"scans_only": True, "target_error": TARGET_ERROR, "cache_dir": work / "cache"}
    calibrated = once("calibrate", work / "calibrated", checkpoint=typed, **volumes, **fitting)
    store_description(calibrated, arguments.results / "run.json")
    store(pd.read_csv(calibrated / "scans.csv"), arguments.results / "validation_scans.csv", arguments.outside)
    held_out = pd.read_csv(trained / "split.csv", low_memory=False).query("split == 'test'")
    store(held_out[["path", "label", "patient"]], models / "test_set.csv", arguments.brisc)
    install(calibrated, trained / "split.csv", models)


def step_test_scans(arguments: argparse.Namespace) -> None:
    table = volume_table(arguments.outside, arguments.work)
    folder = _test("scans", arguments, dataset_dir=table, by="source", **_of_volumes(arguments))
    scored = pd.read_csv(folder / "scans.csv").drop(columns=_UNUSED, errors="ignore")
    store(scored, arguments.results / "test" / "scans.csv", arguments.outside)


def step_test_shrunk(arguments: argparse.Namespace) -> None:
    table = arguments.outside / "gliomas" / "volumes.csv"
    folder = _test("shrunk", arguments, dataset_dir=table, shrink=True, **_of_volumes(arguments))
    store(pd.read_csv(folder / "shrunk.csv"), arguments.results / "test" / "shrunk.csv", arguments.outside)


def step_test_slices(arguments: argparse.Namespace) -> None:
    work, outside, results = arguments.work, arguments.outside, arguments.results / "test"
    slice_rows(outside, "teaching").to_csv(work / "teaching.csv", index=False)
    decathlon = decathlon_rows(outside, work / "decathlon", "test")
    decathlon.drop(columns="sequence").to_csv(work / "decathlon.csv", index=False)
    sets = {
        "brisc": (work / "table.csv", arguments.brisc),
        "teaching": (work / "teaching.csv", outside / "teaching"),
        "decathlon": (work / "decathlon.csv", work / "decathlon"),
    }
    for name, (table, root) in sets.items():
        folder = _test(name, arguments, dataset_dir=table)
        rows = read_predictions(folder).rename(columns={"shown": "sequence"})
        scans = pd.read_csv(folder / "scans.csv", index_col="path")
        for column in ["presence"] if name == "teaching" else ["presence", "dice"]:
            rows[column] = rows["path"].map(scans[column])
        if name == "brisc":
            rows["whole_over_core"] = [_whole_over_core(folder, mask) for mask in rows["path"].map(scans["mask"])]
        store(rows, results / f"{name}.csv", root)
    # These go through `predict`, since `evaluate` refuses a label that the model lacks.
    unnamed = slice_rows(outside, "other").query("split == 'test'")
    unnamed[["path"]].to_csv(work / "other.csv", index=False)
    folder = once("predict", work / "test" / "other", checkpoint=work / "calibrated", dataset_dir=work / "other.csv")
    answers = pd.read_csv(folder / "scans.csv")[["path", "presence", "prediction", "defer", "unfamiliar"]]
    store(answers.assign(patient=unnamed["patient"].to_numpy()), results / "other.csv", outside / "other")


def _whole_over_core(folder: Path, mask: str) -> float | None:
    if not (folder / f"whole_{mask}").exists():
        return None
    core, whole = (np.count_nonzero(np.asarray(Image.open(folder / name))) for name in (mask, f"whole_{mask}"))
    return whole / core if core else None


def _of_volumes(arguments: argparse.Namespace) -> dict[str, Any]:
    return {"mask_labels": MASK_LABELS, "cache_dir": arguments.work / "cache"}


def _test(name: str, arguments: argparse.Namespace, **settings: Any) -> Path:
    return once("evaluate", arguments.work / "test" / name, checkpoint=arguments.work / "calibrated", **settings)


STEPS = {
    "train": step_train,
    "test_scans": step_test_scans,
    "test_slices": step_test_slices,
    "test_shrunk": step_test_shrunk,
}


def main() -> None:
    def path(text: str) -> Path:
        return Path(text).absolute()

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--brisc", type=path, required=True, help="BRISC2025's classification_task folder.")
    parser.add_argument("--outside", type=path, required=True, help="The outside sets, as docs/data.md lays them out.")
    parser.add_argument("--work", type=path, default="runs/ship", help="Where runs and reports go.")
    parser.add_argument("--results", type=path, default=ROOT / "results" / "shipped")
    parser.add_argument(
        "--steps", nargs="+", choices=STEPS, default=["train", "test_scans", "test_slices", "test_shrunk"]
    )
    parser.add_argument("--precision", default="auto", help="Of the training steps, as in train.yaml.")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    if not (arguments.work / "table.csv").exists():
        write_training_table(
            arguments.brisc, arguments.outside, starting_model(arguments.work), arguments.work / "table.csv"
        )
    for step in arguments.steps:
        STEPS[step](arguments)


if __name__ == "__main__":
    main()
