"""What is fitted once training has ended, on the weights as they are stored."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import Dataset

from calfuse.calibration.familiarity import FeatureDistance, fit_recogniser, fit_unfamiliar_threshold
from calfuse.datasets.views import FixedViews
from calfuse.inference.model import Model
from calfuse.inference.torch_network import TorchNetwork
from calfuse.networks.context import cache_tokens
from calfuse.networks.folding import for_prediction
from calfuse.runs import folder as run
from calfuse.runs.checkpoint import load_model, save_model
from calfuse.runs.plan import Plan, run_model
from calfuse.scans.sequences import base_sequence
from calfuse.settings.records import TrainSettings

# By sequence, a function that gives a batch of grey slices its look.
Imitations = Mapping[str, Callable[[Tensor], Tensor]]
_MAX_PER_SEQUENCE, _MAX_IMITATED = 1000, 300


def finish_stored_model(plan: Plan, trained_on: Dataset, imitations: Imitations, chosen: TrainSettings) -> None:
    stored = load_model(plan.folder / run.BEST, trust_code=True)
    unscaled = for_prediction(Model(stored.network, plan.description), chosen.device)
    cache_tokens(unscaled, chosen.cache_dir)
    model = _finished(plan, stored, TorchNetwork(unscaled), trained_on, imitations)
    save_model(model, plan.folder / run.BEST, chosen.half_precision)


def _finished(plan: Plan, stored: Model, network: TorchNetwork, trained_on: Dataset, imitations: Imitations) -> Model:
    """Calibrated again, since rounding may have changed the weights, and able to recognise other sequences.

    `network` runs the stored network at a temperature of 1.
    """
    model = plan.calibrated(stored.network, stored.describe().epoch, run_model(network, plan.part("validation")))
    if plan.parent and not plan.other_sequences():  # It keeps its parent's recogniser.
        return model
    rows, grey = _examples(plan, trained_on)
    own = ~rows["_sequence"].map(plan.description.is_foreign_sequence).to_numpy(bool)
    imitated = {
        sequence: change for sequence, change in imitations.items() if plan.description.is_foreign_sequence(sequence)
    }
    others, description = sorted({*plan.other_sequences(), *imitated}), model.describe()
    if not others and not isinstance(trained_on, FixedViews):
        return model
    features, sequences = [_features(network, grey)], rows["_sequence"].tolist()
    if isinstance(trained_on, FixedViews):
        # A frozen context is no more at home on training slices than on others, and their views vary more.
        ordinary, groups = features[0][own], torch.tensor(rows["group"][own].tolist())
        model.distance, description = (
            FeatureDistance.fit(ordinary),
            replace(description, unfamiliar_above=fit_unfamiliar_threshold(ordinary, groups)),
        )
    for sequence, change in imitated.items():
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            features.append(_features(network, change(grey[own][:_MAX_IMITATED])))
        sequences += [sequence] * len(features[-1])
    if others:
        model = model.described_as(description := replace(description, other_sequences=others))
        model.recogniser = fit_recogniser(torch.cat(features), sequences, others)
    return model.described_as(description)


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
