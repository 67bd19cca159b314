"""How often a model's Grad-CAM peak falls inside BRISC's tumor masks, and what its `unfamiliar` flag catches."""

import argparse
import tempfile
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import torch
from PIL import Image

from calfuse import Classifier
from calfuse.classifier import explain
from calfuse.datasets.entries import Entry
from calfuse.datasets.slices import load_slices
from calfuse.runs.checkpoint import load_model


def peaks_in_masks(checkpoint: Path | None, images: list[Path], masks: Path) -> pd.DataFrame:
    """The map is the one that a report shows, for the predicted class. `centre` is a guess that ignores the image."""
    model = load_model(checkpoint)
    classes, size = model.describe().classes, model.describe().image_size
    predicted = Classifier.load(checkpoint).predict(images)["prediction"]
    slices, rows = load_slices([Entry(path) for path in images], size), []
    for row, path in enumerate(images):
        heat = explain(model, slices, np.array([row]), torch.tensor([classes.index(predicted[row])]))[0]
        mask = np.asarray(Image.open(masks / f"{path.stem}.png").convert("L").resize((size, size))) > 127
        rows.append((path.parent.name, mask.flat[heat.argmax()], mask[size // 2, size // 2], mask.mean()))
    return pd.DataFrame(rows, columns=["label", "peak", "centre", "chance"])


def write_strangers(folder: Path) -> None:
    """Blanks, noise, and the photograph that Matplotlib ships, turned four ways."""
    random = np.random.default_rng(0)
    photograph = np.asarray(Image.open(Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg")))
    kinds = {
        "blank": [np.full((256, 256), level) for level in (0, 64, 128, 192, 255)],
        "noise": [random.integers(0, 256, (side, side)) for side in (32, 64, 128, 256, 512)],
        "photograph": [np.rot90(photograph, turns) for turns in range(4)],
    }
    for kind, pictures in kinds.items():
        for number, picture in enumerate(pictures):
            Image.fromarray(picture.astype(np.uint8)).save(folder / f"{kind}-{number}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--brisc", type=Path, required=True, help="The folder with classification_task in it.")
    parser.add_argument("--checkpoint", type=Path, help="Unset: the shipped model.")
    parser.add_argument("--held_out", type=Path, default=Path(__file__).parents[1] / "bundle/models/test_set.csv")
    arguments = parser.parse_args()
    masks = arguments.brisc / "segmentation_task" / "test" / "masks"
    images = [arguments.brisc / "classification_task" / path for path in pd.read_csv(arguments.held_out)["path"]]
    hits = peaks_in_masks(
        arguments.checkpoint, [path for path in images if (masks / f"{path.stem}.png").exists()], masks
    )
    by_class = pd.concat([hits, hits.assign(label="all")]).groupby("label")
    print(by_class.mean().assign(n=by_class.size()).round(3), end="\n\n")
    with tempfile.TemporaryDirectory() as folder:
        write_strangers(Path(folder))
        table = Classifier.load(arguments.checkpoint).predict(folder)
    kinds = table["path"].map(lambda path: Path(path).name.partition("-")[0])
    print(table.groupby(kinds)["unfamiliar"].agg(flagged="sum", n="size"))


if __name__ == "__main__":
    main()
