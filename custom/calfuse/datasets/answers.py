"""A model's answers for a training run's own slices."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch

from calfuse.calibration.fitting import Sample
from calfuse.datasets.slices import SliceSet
from calfuse.inference.description import Description
from calfuse.inference.predictor import Outputs, Predictor, joined, without_maps


def run_model(predictor: Predictor, slices: SliceSet) -> Outputs:
    """Outside any engine."""

    def batches() -> Iterator[Outputs]:
        for start in range(0, len(slices), predictor.batch_size):
            grey = slices.grey(np.arange(start, min(start + predictor.batch_size, len(slices))))
            yield without_maps(predictor.outputs(grey), grey.shape[3])

    return joined(batches())


def slice_rows(predictor: Predictor, slices: SliceSet, outputs: Outputs) -> pd.DataFrame:
    """The image table with each slice's answer and flags."""
    answers = predictor.answers(predictor.probabilities(outputs["logits"]))
    flags = predictor.familiarity(outputs["features"], slices.table["kind"].tolist())
    return pd.concat([slices.table, answers, flags], axis=1).assign(peak_in_mask=_peak_in_mask(slices, outputs))


def sample_of(rows: pd.DataFrame, outputs: Outputs, description: Description) -> Sample:
    classes = description.classes
    own_kind = torch.tensor([not description.foreign_kind(kind) for kind in rows["kind"]])
    labels, groups = (torch.tensor(column.tolist()) for column in (rows["label"].map(classes.index), rows["group"]))
    return Sample(outputs["logits"], outputs["features"], labels, groups, classes, own_kind if own_kind.any() else None)


def _peak_in_mask(slices: SliceSet, outputs: Outputs) -> pd.Series:
    """For each slice whose mask is not empty, whether the map's highest point lies in it."""
    hits = pd.Series(pd.NA, slices.table.index, "boolean")
    for row in np.flatnonzero(slices.field("area")).tolist() if "peak" in outputs else ():
        hits[row] = slices.field("mask", [row])[0][tuple(outputs["peak"][row].tolist())] > 127
    return hits
