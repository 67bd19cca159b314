"""The paper's experiment: its network, baselines and ablations with its seeds, and tables beside its figures.

Any other flag goes to `calfuse compare`, such as --dataset_dir, --test_dir or --epochs. Run it again to continue.
"""

import argparse
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import paper_tables
import torch
from storing import read_predictions, store, store_description

from calfuse import cli

# The ablations are the fusion without its attention, and the fusion from timm's default ResNet50 weights.
ARCHITECTURES = "fusion,resnet50,swin_t,fusion_cnn_only,resnet50.a1_in1k+swin_t"
OUTSIDE = {"lgg": "slices.csv", "teaching": "slices.csv", "tumor_free": "volumes.csv"}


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
    epochs = torch.load(run / "last.pt", map_location="cpu", mmap=True)["epoch"]
    store_description(run, arguments.results / f"{run.name}.json", arguments.device, epochs_trained=epochs)


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/paper"), help="Where runs and reports go.")
    parser.add_argument("--results", type=Path, help="Where the predictions are kept. Unset: OUTPUT_DIR/results.")
    parser.add_argument("--outside", type=Path, help="A folder with lgg, teaching and tumor_free, to test on too.")
    parser.add_argument("--architectures", default=ARCHITECTURES, help="The first is compared with the others.")
    parser.add_argument("--seeds", default="43,356,433")
    parser.add_argument("--device", default="auto")
    arguments, rest = parser.parse_known_args(words)
    folder, architectures = arguments.output_dir, arguments.architectures.replace(" ", "").split(",")
    arguments.results = arguments.results or folder / "results"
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
