"""After the last epoch: calibrating the stored weights, and comparing a fine-tuned model with its parent."""

import logging
from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import Dataset

from calfuse.calibration.familiarity import FeatureDistance, fit_recogniser, fit_unfamiliar_threshold
from calfuse.datasets.slices import SliceSet
from calfuse.datasets.views import FixedViews
from calfuse.evaluation.audit.fingerprints import Fingerprints
from calfuse.evaluation.audit.links import TrainingImages
from calfuse.evaluation.comparison import compare_models
from calfuse.evaluation.predictions import Predictions
from calfuse.inference.model import Model
from calfuse.inference.predictor import Predictor
from calfuse.inference.torch_network import Tensors, TorchNetwork
from calfuse.locations import find_checkpoint
from calfuse.report.comparison import write_comparison
from calfuse.report.page import Page
from calfuse.runs import folder as run
from calfuse.runs.checkpoint import load_model, save_model
from calfuse.runs.lineage import stored_fingerprints
from calfuse.runs.plan import Plan, run_model
from calfuse.scans.sequences import base_sequence
from calfuse.settings.records import TrainSettings

logger = logging.getLogger(__name__)

# By sequence, a function that gives a batch of grey slices its look.
Imitations = Mapping[str, Callable[[Tensor], Tensor]]
_MAX_PER_SEQUENCE, _MAX_IMITATED = 1000, 300


def finish_stored_model(plan: Plan, trained_on: Dataset, imitations: Imitations, chosen: TrainSettings) -> None:
    """Calibrate it again, since rounding may have changed the weights, and teach it to recognise other sequences."""
    stored = load_model(plan.folder / run.BEST, trust_code=True)
    network = TorchNetwork.on(chosen.device, Model(stored.network, plan.description), chosen.cache_dir)
    model = plan.calibrated(stored.network, stored.describe().epoch, run_model(network, plan.part("validation")))
    if plan.other_sequences() or not plan.parent:  # Otherwise it keeps its parent's recogniser.
        model = _recognising(model, plan, network, trained_on, imitations)
    save_model(model, plan.folder / run.BEST, chosen.half_precision)


def _recognising(model: Model, plan: Plan, network: TorchNetwork, trained_on: Dataset, imitations: Imitations) -> Model:
    rows, grey = _examples(plan, trained_on)
    own = ~rows["_sequence"].map(plan.description.is_foreign_sequence).to_numpy(bool)
    imitated = {name: change for name, change in imitations.items() if plan.description.is_foreign_sequence(name)}
    others = sorted({*plan.other_sequences(), *imitated})
    if not others and not isinstance(trained_on, FixedViews):
        return model
    features, sequences = [_features(network, grey)], rows["_sequence"].tolist()
    if isinstance(trained_on, FixedViews):
        # A frozen context is no more at home on training slices than on others, and their views vary more.
        ordinary, groups = features[0][own], torch.tensor(rows["group"][own].tolist())
        model.distance = FeatureDistance.fit(ordinary)
        model = model.with_description(unfamiliar_above=fit_unfamiliar_threshold(ordinary, groups))
    for sequence, change in imitated.items():
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            features.append(_features(network, change(grey[own][:_MAX_IMITATED])))
        sequences += [sequence] * len(features[-1])
    if others:
        model = model.with_description(other_sequences=others)
        model.recogniser = fit_recogniser(torch.cat(features), sequences, others)
    return model


def _examples(plan: Plan, trained_on: Dataset) -> tuple[pd.DataFrame, Tensor]:
    """Training slices of every sequence, in a random order: their rows, and their pixels or fixed views."""
    slices = plan.part("train")
    rows = slices.table.assign(_sequence=slices.table["_sequence"].map(base_sequence)).drop_duplicates("record")
    rows = rows.sample(frac=1, random_state=0).groupby("_sequence").head(_MAX_PER_SEQUENCE)
    if isinstance(trained_on, FixedViews):
        return rows, torch.stack([trained_on[row * trained_on.count]["image"] for row in rows.index])
    return rows, slices.grey(np.array(rows.index))


def _features(network: TorchNetwork, grey: Tensor) -> Tensor:
    return torch.cat([network.tensors(batch)["features"] for batch in grey.split(16)])


def report_before_and_after(plan: Plan, parent: Model, chosen: TrainSettings) -> None:
    split = "test" if "test" in plan.description.counts else "validation"
    held_out, tables = plan.part(split), {}
    models = {"before": parent} if parent.describe().classes == plan.classes else {}
    links = _seen_before(plan, parent, split, chosen).audit(Fingerprints.of(held_out)).drop(columns="group")
    for name, model in (models | {"after": load_model(plan.folder / run.BEST, trust_code=True)}).items():
        rows = _slice_rows(TorchNetwork.on(chosen.device, model), held_out).assign(**links)
        tables[name] = [Predictions.of(rows, plan.classes, held_out.extra)]
        tables[name][0].write(plan.folder / f"{name}.csv")
    subtitle = f"Before and after fine-tuning, on the {split} split."
    if split == "validation":
        subtitle += " It chose the epoch and fitted the calibration, which flatters the result:"
        subtitle += " --test_fraction avoids that."
    logger.info("%s", subtitle)
    write_comparison(Page(plan.folder, subtitle, plan.description.note), compare_models(tables))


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
