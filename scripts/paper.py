"""The paper's experiment: its network, baselines and ablations with its seeds, and tables beside its figures.

Any other flag goes to `calfuse compare`, such as --dataset_dir, --test_dir or --epochs. Run it again to continue.
With --recipe, it trains one recipe and tests it on held-out patients instead, also under simulated shift.
"""

import argparse
import json
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import paper_tables
from storing import read_predictions, store, store_description

from calfuse import cli

# The ablations are the fusion without its attention, and the fusion from timm's default ResNet50 weights.
ARCHITECTURES = "fusion,resnet50,swin_t,fusion_cnn_only,resnet50.a1_in1k+swin_t"
OUTSIDE = {"lgg": "slices.csv", "teaching": "slices.csv", "tumor_free": "volumes.csv"}


# The stored results of these two are of the fusion from timm's default weights.
_HELD_OUT = "--split all --test_fraction 0.2 --architecture resnet50.a1_in1k+swin_t --image_size 112"
RECIPES = {
    "new_patients": f"{_HELD_OUT} --epochs 3",
    "calibrated": f"{_HELD_OUT} --epochs 7 --overlay calibrated.yaml --half_precision",
}


def calfuse(*words: object) -> None:
    if status := cli.main([str(word) for word in words]):
        sys.exit(status)


def keep_results(run: Path, arguments: argparse.Namespace) -> None:
    """Fill RESULTS with the run's description, and RESULTS/SET/ with its predictions on each set."""
    store(read_predictions(run / "evaluation"), arguments.results / "test" / f"{run.name}.csv")
    for name, table in OUTSIDE.items() if arguments.outside else ():
        if not (run / name / "report.html").exists():
            shutil.rmtree(run / name, ignore_errors=True)
            data = "--dataset_dir", arguments.outside / name / table, "--output_dir", run / name
            calfuse("evaluate", "--checkpoint", run, *data, "--device", arguments.device, "--show_images", "false")
        store(read_predictions(run / name), arguments.results / name / f"{run.name}.csv")
    epochs = json.loads((run / "cost.json").read_bytes())["epochs"]
    store_description(run, arguments.results / f"{run.name}.json", arguments.device, epochs_trained=epochs)


def run_recipe(arguments: argparse.Namespace, rest: Sequence[str]) -> None:
    """Fill RESULTS with the run's description, RESULTS/held_out/ with its predictions, and RESULTS/shift/."""
    run, device = arguments.output_dir / arguments.recipe, ("--device", arguments.device)
    calfuse("train", *RECIPES[arguments.recipe].split(), "--output_dir", run, "--resume", *device, *rest)
    if not (run / "test" / "report.html").exists():
        shutil.rmtree(run / "test", ignore_errors=True)
        calfuse("evaluate", "--checkpoint", run, "--split", "test", "--shift", "--output_dir", run / "test", *device)
    shifted = json.loads((run / "test" / "metrics.json").read_bytes())["simulated_shift"]
    store(read_predictions(run / "test"), arguments.results / "held_out" / "fusion-seed43.csv")
    store(pd.DataFrame(shifted), arguments.results / "shift" / "fusion-seed43.csv")
    store_description(run, arguments.results / "fusion-seed43.json", arguments.device)


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/paper"), help="Where runs and reports go.")
    parser.add_argument("--results", type=Path, help="Where the predictions are kept. Unset: OUTPUT_DIR/results.")
    parser.add_argument("--outside", type=Path, help="A folder with lgg, teaching and tumor_free, to test on too.")
    parser.add_argument("--architectures", default=ARCHITECTURES, help="The first is compared with the others.")
    parser.add_argument("--seeds", default="43,356,433")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--recipe", choices=RECIPES, help="The paper's recipe on new patients, or the calibrated one.")
    arguments, rest = parser.parse_known_args(words)
    folder, architectures = arguments.output_dir, arguments.architectures.replace(" ", "").split(",")
    arguments.results = arguments.results or folder / (arguments.recipe or "") / "results"
    if arguments.recipe:
        return run_recipe(arguments, rest)
    for name, table in OUTSIDE.items() if arguments.outside else ():
        if not (arguments.outside / name / table).is_file():
            parser.error(f"--outside has no {name}/{table}")
    passed = (f"--{name}={getattr(arguments, name)}" for name in ("output_dir", "architectures", "seeds", "device"))
    calfuse("compare", "--split_by", "image", *passed, *rest)
    for architecture in architectures:
        for seed in arguments.seeds.split(","):
            keep_results(folder / f"{architecture}-seed{int(seed)}", arguments)
    text = "\n\n".join(paper_tables.markdown(*table) for table in paper_tables.tables(arguments.results, architectures))
    (folder / "tables.md").write_text(text + "\n", encoding="utf-8")
    print(f"\n{text}\n\nTables: {folder / 'tables.md'}")


if __name__ == "__main__":
    main()
