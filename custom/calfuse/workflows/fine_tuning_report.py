"""The end of a run that fine-tunes: the model before and after, on the held-out slices."""

import logging

import numpy as np
import pandas as pd

from calfuse.datasets.slices import SliceSet
from calfuse.evaluation.audit.fingerprints import Fingerprints
from calfuse.evaluation.audit.training_images import TrainingImages
from calfuse.evaluation.comparison import compare_models
from calfuse.evaluation.predictions import Predictions
from calfuse.inference.model import Model
from calfuse.inference.predictor import Predictor
from calfuse.inference.torch_network import Tensors, TorchNetwork
from calfuse.networks.folding import for_prediction
from calfuse.report.comparison import write_comparison
from calfuse.runs import folder as run
from calfuse.runs.checkpoint import load_model
from calfuse.runs.lineage import stored_fingerprints
from calfuse.runs.paths import find_checkpoint
from calfuse.runs.plan import Plan, run_model
from calfuse.settings.records import TrainSettings

logger = logging.getLogger(__name__)


def report_before_and_after(plan: Plan, parent: Model, chosen: TrainSettings) -> None:
    split = "test" if "test" in plan.description.counts else "validation"
    held_out, tables = plan.part(split), {}
    models = {"before": parent} if parent.describe().classes == plan.classes else {}
    links = _seen_before(plan, parent, split, chosen).audit(Fingerprints.of(held_out)).drop(columns="group")
    for name, model in (models | {"after": load_model(plan.folder / run.BEST, trust_code=True)}).items():
        rows = _slice_rows(TorchNetwork(for_prediction(model, chosen.device)), held_out).assign(**links)
        tables[name] = [Predictions.of(rows, plan.classes, held_out.extra)]
        tables[name][0].write(plan.folder / f"{name}.csv")
    subtitle = f"Before and after fine-tuning, on the {split} split."
    if split == "validation":
        subtitle += (
            " It chose the epoch and fitted the calibration, which flatters the result: --test_fraction avoids that."
        )
    sentences, page = write_comparison(plan.folder, compare_models(tables), subtitle, plan.description.note)
    logger.info("%s\n%s\nReport: %s", subtitle, "\n".join(sentences), page)


def _seen_before(plan: Plan, parent: Model, split: str, chosen: TrainSettings) -> TrainingImages:
    """What either model had seen before it was scored on this split."""
    earlier, complete = stored_fingerprints(find_checkpoint(chosen.checkpoint), parent.describe())
    own = Fingerprints.of(plan.slices.where(~plan.slices.table["split"].isin([split, "test"])))
    return TrainingImages(Fingerprints.join([own, earlier] if earlier else [own]), complete)


def _slice_rows(network: TorchNetwork, slices: SliceSet) -> pd.DataFrame:
    """The image table with each slice's answer and flags."""
    predictor, outputs = Predictor(network), run_model(network, slices)
    arrays = {name: values.numpy() for name, values in outputs.items()}
    answers = predictor.answers(predictor.probabilities(arrays["logits"]))
    flags = predictor.familiarity(arrays, slices.table["_sequence"].tolist())
    return pd.concat([slices.table, answers, flags], axis=1).assign(peak_in_mask=_peak_in_mask(slices, outputs))


def _peak_in_mask(slices: SliceSet, outputs: Tensors) -> pd.Series:
    """For each slice whose mask is not empty, whether the map's highest point lies in it."""
    hits = pd.Series(pd.NA, slices.table.index, "boolean")
    for row in np.flatnonzero(slices.field("area")).tolist() if "peak" in outputs else ():
        hits[row] = slices.field("mask", [row])[0][tuple(outputs["peak"][row].tolist())] > 127
    return hits
