"""What is fitted once training has ended, on the weights as they are stored."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import Dataset

from calfuse.calibration.familiarity import FeatureDistance, fit_unfamiliar_threshold
from calfuse.calibration.recognising import fit_recogniser
from calfuse.datasets.answers import run_model
from calfuse.datasets.views import FixedViews
from calfuse.inference.in_torch import TorchNetwork
from calfuse.inference.model import Model
from calfuse.reading.kinds import family
from calfuse.runs.plan import Plan

# By kind of image, a function that gives a batch of grey slices its look.
Imitations = Mapping[str, Callable[[Tensor], Tensor]]
_MOST_OF_A_KIND, _MOST_IMITATED = 1000, 300


def finished(plan: Plan, stored: Model, network: TorchNetwork, trained_on: Dataset, imitations: Imitations) -> Model:
    """Calibrated again, since rounding may have changed the weights, and able to recognise other kinds of image.

    `network` runs the stored network at a temperature of 1.
    """
    model = plan.calibrated(stored.network, stored.describe().epoch, run_model(network, plan.part("validation")))
    if plan.parent and not plan.other_kinds():  # It keeps its parent's recogniser.
        return model
    rows, grey = _examples(plan, trained_on)
    own = ~rows["kind"].map(plan.description.foreign_kind).to_numpy(bool)
    imitated = {kind: change for kind, change in imitations.items() if plan.description.foreign_kind(kind)}
    others, description = sorted({*plan.other_kinds(), *imitated}), model.describe()
    if not others and not isinstance(trained_on, FixedViews):
        return model
    features, kinds = [_features(network, grey)], rows["kind"].tolist()
    if isinstance(trained_on, FixedViews):
        # A frozen context is no more at home on training slices than on others, and their views vary more.
        ordinary, groups = features[0][own], torch.tensor(rows["group"][own].tolist())
        model.distance, description = (
            FeatureDistance.fit(ordinary),
            replace(description, unfamiliar_above=fit_unfamiliar_threshold(ordinary, groups)),
        )
    for kind, change in imitated.items():
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            features.append(_features(network, change(grey[own][:_MOST_IMITATED])))
        kinds += [kind] * len(features[-1])
    if others:
        model = model.described_as(description := replace(description, other_kinds=others))
        model.recogniser = fit_recogniser(torch.cat(features), kinds, others)
    return model.described_as(description)


def _examples(plan: Plan, trained_on: Dataset) -> tuple[pd.DataFrame, Tensor]:
    """Training slices of every kind, in a random order: their rows, and their pixels or fixed views."""
    slices = plan.part("train")
    rows = slices.table.assign(kind=slices.table["kind"].map(family)).drop_duplicates("record")
    rows = rows.sample(frac=1, random_state=0).groupby("kind").head(_MOST_OF_A_KIND)
    if isinstance(trained_on, FixedViews):
        return rows, torch.stack([trained_on[row * trained_on.count]["image"] for row in rows.index])
    return rows, slices.grey(np.array(rows.index))


def _features(network: TorchNetwork, grey: Tensor) -> Tensor:
    return torch.cat([network.tensors(batch)["features"] for batch in grey.split(16)])
