"""What `calibrate` and fine-tuning gain at each TCGA-LGG site, from a drawn sample, on that site's other patients.

The weights are thrown away. Finished fine-tuning runs are reused.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from calfuse.calibration.fitting import fit_calibration
from calfuse.calibration.sets import patients_needed, prediction_sets
from calfuse.datasets.loading import load_slices
from calfuse.datasets.sources import find_labelled
from calfuse.inference.model import Model
from calfuse.inference.predictor import run_model, sample_of
from calfuse.metrics.curves import ece_noise_floor
from calfuse.metrics.scores import tally
from calfuse.networks.folding import for_prediction
from calfuse.runs import load_model
from calfuse.workflows.launch import launch

ROOT = Path(__file__).parents[1]
COVERAGE = 0.9
FINE_TUNING = {"epochs": 5, "validation_fraction": 0.2}


def measure(logits: Tensor, labels: Tensor, set_scores: dict[str, list[float]], classes: list[str]) -> dict[str, float]:
    probabilities = logits.double().softmax(1)
    total = tally(probabilities, labels)
    scores = {"accuracy": float(total.accuracy), "ece": float(total.ece)}
    scores["floor"] = float(ece_noise_floor(probabilities, draws=100).mean())
    if len(set_scores[""]) >= patients_needed(COVERAGE):
        sets = prediction_sets(probabilities, set_scores, classes, COVERAGE).double()
        scores |= {"coverage": float(sets[range(len(labels)), labels].mean()), "size": float(sets.sum(1).mean())}
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lgg", type=Path, required=True, help="The folder with slices.csv.")
    parser.add_argument("--split", default="test", help="validation pools its sites, for choosing settings.")
    parser.add_argument("--checkpoint", default="shipped")
    parser.add_argument("--patients", type=int, nargs="+", default=[5, 10, 20])
    parser.add_argument("--draws", type=int, default=50)
    parser.add_argument("--fine_tuned_draws", type=int, default=2)
    parser.add_argument("--work", type=Path, default=Path("runs/new_site"))
    parser.add_argument("--output", type=Path, default=ROOT / "results" / "locating" / "new_site.csv")
    arguments = parser.parse_args()
    model = load_model(arguments.checkpoint)
    about = model.describe()
    slices = load_slices(find_labelled(arguments.lgg / "slices.csv", arguments.split), model.pipeline(), masks=True)
    table = slices.table.assign(group=pd.factorize(slices.table["patient"])[0])
    raw = for_prediction(Model(model.network, replace(about, temperature=1.0, class_shifts=[])), "cpu")
    whole = sample_of(table, run_model(raw, slices), about)
    sites = table["site"] if arguments.split == "test" else pd.Series("pooled", table.index)

    rows = []
    for draw in range(arguments.draws):
        for site in sorted(set(sites)):
            patients = np.random.default_rng(draw).permutation(sorted(set(table["patient"][sites == site])))
            for count in (count for count in arguments.patients if count < len(patients)):
                given, rest = (
                    torch.tensor(table["patient"].isin(part).to_numpy()) for part in np.split(patients, [count])
                )
                fitted, other = fit_calibration(whole.where(given), "priors", 0.01), whole.where(rest)
                stages = {
                    "As shipped": (model.calibrate(other.logits), about.set_scores),
                    "Calibrated": (
                        other.logits / fitted.temperature + torch.tensor(fitted.class_shifts),
                        fitted.set_scores,
                    ),
                }
                if draw < arguments.fine_tuned_draws:
                    folder = arguments.work.absolute() / f"{site}-{count}-{draw}"
                    tuned = fine_tune(arguments.checkpoint, table[given.numpy()], folder)
                    stages["Fine-tuned"] = (
                        run_model(tuned, slices.where(rest.numpy()))["logits"],
                        tuned.describe().set_scores,
                    )
                for stage, (logits, scores) in stages.items():
                    place = {
                        "site": site,
                        "patients": count,
                        "others": len(patients) - count,
                        "draw": draw,
                        "stage": stage,
                    }
                    rows.append(place | measure(logits, other.labels, scores, about.classes))
        pd.DataFrame(rows).to_csv(arguments.output, index=False, float_format="%.4f")


def fine_tune(checkpoint: str, rows: pd.DataFrame, folder: Path) -> Model:
    if not (folder / "report.html").exists():
        folder.mkdir(parents=True, exist_ok=True)
        rows[["path", "slice", "label", "patient", "mask"]].to_csv(folder / "sample.csv", index=False)
        settings = {"checkpoint": checkpoint, "dataset_dir": folder / "sample.csv", "output_dir": folder}
        launch("train", FINE_TUNING | settings | {"resume": True})
    return for_prediction(load_model(folder), "cpu")


if __name__ == "__main__":
    main()
