"""A model's answers for a training run's own slices."""

import numpy as np
import pandas as pd
import torch

from calfuse.calibration.fitting import Sample
from calfuse.datasets.slices import SliceSet
from calfuse.inference.description import Description
from calfuse.inference.in_torch import Tensors, TorchNetwork, joined_tensors
from calfuse.inference.network import peaks
from calfuse.inference.predictor import Predictor
from calfuse.maps import MAPS

_BATCH = 16


def run_model(network: TorchNetwork, slices: SliceSet) -> Tensors:
    """Outside any engine. A set is too large to keep maps of, so only each map's `peak` stays."""
    batches = []
    for start in range(0, len(slices), _BATCH):
        grey = slices.grey(np.arange(start, min(start + _BATCH, len(slices))))
        outputs = network.tensors(grey)
        if maps := {name: outputs.pop(name).numpy() for name in MAPS if name in outputs}:
            outputs["peak"] = torch.from_numpy(peaks(maps, grey.shape[3]))
        batches.append(outputs)
    return joined_tensors(batches)


def slice_rows(network: TorchNetwork, slices: SliceSet) -> pd.DataFrame:
    """The image table with each slice's answer and flags."""
    predictor, outputs = Predictor(network), run_model(network, slices)
    arrays = {name: values.numpy() for name, values in outputs.items()}
    answers = predictor.answers(predictor.probabilities(arrays["logits"]))
    flags = predictor.familiarity(arrays, slices.table["kind"].tolist())
    return pd.concat([slices.table, answers, flags], axis=1).assign(peak_in_mask=_peak_in_mask(slices, outputs))


def sample_of(rows: pd.DataFrame, outputs: Tensors, description: Description) -> Sample:
    classes = description.classes
    own_kind = torch.tensor([not description.foreign_kind(kind) for kind in rows["kind"]])
    labels, groups = (torch.tensor(column.tolist()) for column in (rows["label"].map(classes.index), rows["group"]))
    return Sample(outputs["logits"], outputs["features"], labels, groups, classes, own_kind if own_kind.any() else None)


def _peak_in_mask(slices: SliceSet, outputs: Tensors) -> pd.Series:
    """For each slice whose mask is not empty, whether the map's highest point lies in it."""
    hits = pd.Series(pd.NA, slices.table.index, "boolean")
    for row in np.flatnonzero(slices.field("area")).tolist() if "peak" in outputs else ():
        hits[row] = slices.field("mask", [row])[0][tuple(outputs["peak"][row].tolist())] > 127
    return hits
