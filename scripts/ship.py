"""Train the model that calfuse ships, or the short trials behind its recipe, through calfuse's own commands.

A trial is scored on validation rows only. An interrupted run continues, and finished evaluations are kept.
"""

import argparse
import fnmatch
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import yaml
from storing import read_predictions, store, store_description

from calfuse.audit.fingerprints import Fingerprints
from calfuse.audit.links import find_groups
from calfuse.datasets.loading import load_slices
from calfuse.datasets.sources import find_labelled
from calfuse.datasets.splits import assign_splits
from calfuse.inference.model import Model
from calfuse.locations import CONFIGS
from calfuse.reading.reader import read_scan
from calfuse.runs.checkpoint import load_model, save_model
from calfuse.workflows.launch import launch

ROOT = Path(__file__).parents[1]
NOTE = "Made for contrast T1. Its tumor slices come mostly from one hospital group."
SHIPPED = {"architecture": "efficientnet_b0.ra_in1k", "image_size": 192, "epochs": 9, "note": NOTE}
SHIPPED |= {"half_precision": True}
TRIAL = {"architecture": "efficientnet_b0.ra_in1k", "image_size": 112, "epochs": 2}
# The four tumor-free volumes are the only source of normal skull bases and vertices, so each epoch repeats them.
REPEATS = 3


def recipes() -> dict[str, dict[str, Any]]:
    """Each run's overlay. A trial leaves one part out, or changes the network."""
    locate = yaml.safe_load((CONFIGS / "locate.yaml").read_bytes())

    def without(*names: str) -> dict[str, Any]:
        kept = [step for step in locate["train#augmentations"] if not step["_target_"].endswith(names)]
        return locate | TRIAL | {"train#augmentations": kept}

    def lacking(*starts: str) -> dict[str, Any]:
        return {key: value for key, value in (locate | TRIAL).items() if not key.startswith(starts)}

    return {
        "shipped": locate | SHIPPED,
        "trials/whole_recipe": locate | TRIAL,
        "trials/no_map": lacking("network_def", "loss", "train#trainer"),
        "trials/no_dim_tumors": without("FadeEnhancement", "DarkLesion"),
        "trials/no_real_negatives": locate | TRIAL,
        "trials/no_mirrored_halves": without("HealthyHalf"),
        "trials/no_crop_or_window": lacking("preprocessing"),
        "trials/no_intensity_changes": without("Highlights", "Jitter", "BiasField", "Gamma", "Blur", "RicianNoise"),
        "trials/swin_t": locate | TRIAL | {"architecture": "swin_t", "learning_rate": 2e-4, "epochs": 1},
        "trials/fusion": locate | TRIAL | {"architecture": "fusion", "learning_rate": 3e-4, "epochs": 1},
    }


def write_tables(brisc: Path, outside: Path, work: Path) -> None:
    """BRISC split by patient, with and without the tumor-free volumes that may train."""
    slices = load_slices(find_labelled(brisc, "all"), 1)
    groups = find_groups(Fingerprints.of(slices))
    splits = assign_splits(slices.table, groups, {"test": 0.2, "validation": 0.1}, seed=43)
    table = slices.table[["path", "label", "patient"]].assign(split=splits)
    # BRISC calls all of its slices T1. This list, which is model-labelled, names the tumor-free ones that are not.
    sequences = pd.read_csv(Path(__file__).with_name("brisc_sequences.csv"), index_col="stem")["sequence"]
    table["sequence"] = [sequences.get(Path(path).stem, "") for path in table["path"]]
    free = pd.read_csv(outside / "tumor_free" / "volumes.csv").query("split == 'train'")
    free["path"] = [outside / "tumor_free" / path for path in free["path"]]
    work.mkdir(parents=True, exist_ok=True)
    table.to_csv(work / "brisc.csv", index=False)
    pd.concat([table, *[free] * REPEATS]).to_csv(work / "with_negatives.csv", index=False)


def train(name: str, recipe: dict[str, Any], arguments: argparse.Namespace) -> Path:
    folder, work = arguments.work / name, arguments.work
    overlay = work / f"{folder.name}.yaml"
    overlay.write_text(yaml.safe_dump(recipe, sort_keys=False))
    table = work / ("brisc.csv" if name.endswith("no_real_negatives") else "with_negatives.csv")
    settings = {"dataset_dir": table, "output_dir": folder, "cache_dir": work / "cache"}
    launch("train", settings | {"overlay": overlay, "resume": True})
    store_description(folder, arguments.results / name / "run.json")
    return folder


def score(checkpoint: Path, name: str, split: str, arguments: argparse.Namespace) -> None:
    """Fill RESULTS/NAME/SPLIT/ with a table of predictions for each set."""
    outside = arguments.outside
    sets = {
        "brisc": (arguments.work / "brisc.csv", arguments.brisc),
        "lgg": (outside / "lgg" / "slices.csv", outside / "lgg"),
        "tumor_free": (outside / "tumor_free" / "volumes.csv", outside / "tumor_free"),
    }
    if split == "test":
        sets["teaching"] = (outside / "teaching" / "slices.csv", outside / "teaching")
        sets["lgg_volumes"] = (outside / "lgg" / "volumes.csv", outside / "lgg")
    for title, (table, root) in sets.items():
        folder, stored = arguments.work / name / split / title, arguments.results / name / split
        if not (folder / "report.html").exists():
            shutil.rmtree(folder, ignore_errors=True)
            settings = {"checkpoint": checkpoint, "dataset_dir": table, "split": split, "output_dir": folder}
            launch("evaluate", settings | {"cache_dir": arguments.work / "cache"})
        if title != "lgg_volumes":
            rows = read_predictions(folder)
            if title == "lgg":
                depths = {path: len(read_scan(Path(path)).slices) for path in set(rows["path"])}
                rows["height"] = (rows["slice"] + 0.5) / rows["path"].map(depths)
            store(rows, stored / f"{title}.csv", root)
        if split == "test" and (folder / "scans.csv").exists():
            store(pd.read_csv(folder / "scans.csv").drop(columns="mask"), stored / f"{root.name}_scans.csv", root)


def other_mirroring(folder: Path) -> Path:
    """The same weights with mirror averaging switched the other way, to see whether it pays."""
    model = load_model(folder)
    other = replace(model.describe(), mirror_average=not model.mirror_average, other_kinds=[])
    save_model(Model(model.network, other, model.distance), folder / "other_mirroring.pt")
    return folder / "other_mirroring.pt"


def install(folder: Path, brisc: Path) -> None:
    held_out = pd.read_csv(folder / "split.csv").query("split == 'test'")
    store(held_out[["path", "label", "patient"]], ROOT / "bundle" / "models" / "test_set.csv", brisc)
    shutil.copyfile(folder / "model.pt", ROOT / "bundle" / "models" / "model.pt")


def main() -> None:
    def path(text: str) -> Path:
        return Path(text).absolute()

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--brisc", type=path, required=True, help="BRISC2025's classification_task folder.")
    parser.add_argument("--outside", type=path, required=True, help="The folder with lgg, teaching and tumor_free.")
    parser.add_argument("--work", type=path, default="runs/ship", help="Where runs and reports go.")
    parser.add_argument("--results", type=path, default=ROOT / "results" / "locating")
    parser.add_argument("--only", default="shipped", help="A pattern of run names, such as 'trials/*'.")
    parser.add_argument("--final", action="store_true", help="Install the shipped run, and score the test rows.")
    arguments = parser.parse_args()
    if not (names := fnmatch.filter(recipes(), arguments.only)):
        parser.error(f"--only matches none of {', '.join(recipes())}")
    if not (arguments.work / "with_negatives.csv").exists():
        write_tables(arguments.brisc, arguments.outside, arguments.work)
    for name in names:
        folder = train(name, recipes()[name], arguments)
        score(folder, name, "validation", arguments)
        if name == "shipped":
            score(other_mirroring(folder), "trials/other_mirroring", "validation", arguments)
        if arguments.final and name == "shipped":
            install(folder, arguments.brisc)
            score(folder, name, "test", arguments)


if __name__ == "__main__":
    main()
