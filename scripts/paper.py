"""The paper's experiment: its network, baselines and ablations with its seeds, and tables beside its figures.

Any other flag goes to `calfuse compare`, such as --dataset_dir or --epochs. Run it again to continue.
With --recipe, it trains the fusion alone on a schedule that fits a CPU, and other flags go to `calfuse train`.
"""

import argparse
import json
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import paper_tables
from PIL import Image
from storing import install, read_predictions, store, store_description

from calfuse import Classifier, cli
from calfuse.locations import BUNDLE, FUSION
from calfuse.runs.folder import stored_config

# The ablations are the fusion without its attention, and the fusion from timm's default ResNet50 weights.
ARCHITECTURES = "fusion,resnet50,swin_t,fusion_cnn_only,resnet50.a1_in1k+swin_t"
OUTSIDE = {"lgg": "slices.csv", "teaching": "slices.csv", "tumor_free": "volumes.csv"}
NOTE = "Made for single contrast T1 slices like BRISC's. Measure it before you use it at another hospital."
RECIPES: dict[str, list[object]] = {
    "calibrated": ["--overlay", "calibrated.yaml", "--epochs", 15, "--val_interval", 3, "--half_precision"],
    "paper": ["--overlay", Path(__file__).with_name("short_schedule.yaml")],
}


def calfuse(*words: object) -> None:
    if status := cli.main([str(word) for word in words]):
        sys.exit(status)


def keep_test(run: Path, name: str, data: Path | None, arguments: argparse.Namespace) -> None:
    """Fill RESULTS/NAME/ with the run's predictions on one set. With no `data`, that is the paper's test set."""
    if not (run / name / "report.html").exists():
        shutil.rmtree(run / name, ignore_errors=True)
        places = "--checkpoint", run, "--output_dir", run / name, *(["--dataset_dir", data] if data else [])
        calfuse("evaluate", *places, "--device", arguments.device, "--show_images", "false")
    store(read_predictions(run / name), arguments.results / name / f"{run.name}.csv")


def keep_results(run: Path, arguments: argparse.Namespace) -> None:
    """Fill RESULTS with the run's description, and RESULTS/SET/ with its predictions on each set."""
    store(read_predictions(run / "evaluation"), arguments.results / "test" / f"{run.name}.csv")
    for name, table in OUTSIDE.items() if arguments.outside else ():
        keep_test(run, name, arguments.outside / name / table, arguments)
    epochs = json.loads((run / "cost.json").read_bytes())["epochs"]
    store_description(run, arguments.results / f"{run.name}.json", arguments.device, epochs_trained=epochs)


def blurred_tumors_missed(run: Path, device: str) -> tuple[int, int]:
    """How many validation tumors are called tumor-free once they have only 112 pixels a side, and of how many."""
    tumors = pd.read_csv(run / "split.csv").query(f"split == 'validation' and label != '{paper_tables.NONE}'")
    with tempfile.TemporaryDirectory() as folder:
        for number, path in enumerate(tumors["path"]):
            Image.open(path).convert("L").resize((112, 112), Image.Resampling.BOX).save(Path(folder, f"{number}.png"))
        answers = Classifier.load(run, device=device).predict(folder)["prediction"]
    return int((answers == paper_tables.NONE).sum()), len(answers)


def run_recipe(arguments: argparse.Namespace, rest: Sequence[str]) -> None:
    run = arguments.output_dir / f"{arguments.recipe}-seed43"
    shared = "--split_by", "image", "--data_name", "BRISC2025", "--output_dir", run, "--device", arguments.device
    calfuse("train", *RECIPES[arguments.recipe], *shared, "--note", NOTE, "--resume", *rest)
    keep_test(run, "test", arguments.test_dir, arguments)
    for name in ("lgg", "teaching") if arguments.outside else ():
        keep_test(run, name, arguments.outside / name / OUTSIDE[name], arguments)
    more = {"epochs_trained": stored_config(run / "config.yaml", "train")["epochs"]}
    more["blurred_tumors_missed"] = blurred_tumors_missed(run, arguments.device)
    store_description(run, arguments.results / f"{run.name}.json", arguments.device, **more)
    if arguments.install:
        install(run, run / "split.csv", BUNDLE / "models" / FUSION)
    print(f"\n{paper_tables.markdown(*paper_tables.recipes(arguments.results))}")


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/paper"), help="Where runs and reports go.")
    parser.add_argument("--results", type=Path, help="Where the predictions are kept. Unset: OUTPUT_DIR/results.")
    parser.add_argument("--outside", type=Path, help="A folder with lgg, teaching and tumor_free, to test on too.")
    parser.add_argument("--architectures", default=ARCHITECTURES, help="The first is compared with the others.")
    parser.add_argument("--seeds", default="43,356,433")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--recipe", choices=RECIPES, help="Train by this recipe, with seed 43.")
    parser.add_argument("--install", action="store_true", help="Make that run the checkpoint `fusion`.")
    parser.add_argument("--test_dir", type=Path, help="Unset: BT-MRI, from Kaggle.")
    arguments, rest = parser.parse_known_args(words)
    folder, architectures = arguments.output_dir, arguments.architectures.replace(" ", "").split(",")
    arguments.results = arguments.results or folder / "results"
    for name, table in OUTSIDE.items() if arguments.outside else ():
        if not (arguments.outside / name / table).is_file():
            parser.error(f"--outside has no {name}/{table}")
    if arguments.recipe:
        return run_recipe(arguments, rest)
    names = "output_dir", "architectures", "seeds", "device", "test_dir"
    passed = (f"--{name}={value}" for name in names if (value := getattr(arguments, name)))
    calfuse("compare", "--split_by", "image", *passed, *rest)
    for architecture in architectures:
        for seed in arguments.seeds.split(","):
            keep_results(folder / f"{architecture}-seed{int(seed)}", arguments)
    text = "\n\n".join(paper_tables.markdown(*table) for table in paper_tables.tables(arguments.results, architectures))
    (folder / "tables.md").write_text(text + "\n", encoding="utf-8")
    print(f"\n{text}\n\nTables: {folder / 'tables.md'}")


if __name__ == "__main__":
    main()
