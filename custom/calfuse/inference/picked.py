"""Answers for picked slices, which come as an image table and belong to no verdict."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch

from calfuse.calibration.fitting import Sample
from calfuse.datasets.slices import SliceSet
from calfuse.inference.description import Description
from calfuse.inference.predictor import Outputs, Predictor, joined, without_maps
from calfuse.networks.gradcam import grad_cam
from calfuse.reading.kinds import kind_from_pixels
from calfuse.reading.scan import Scan
from calfuse.transforms.head import Survey
from calfuse.transforms.pipeline import onto_slice
from calfuse.transforms.steps import normalise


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


def answer_slice(predictor: Predictor, scan: Scan, number: int) -> pd.DataFrame:
    """One row, for one slice of a scan that is in memory."""
    grey, _, survey = _prepared(predictor, scan, number)
    outputs = predictor.outputs(grey)
    flags = predictor.familiarity(outputs["features"], [scan.about.kind or kind_from_pixels(survey.sample)])
    return pd.concat([predictor.answers(predictor.probabilities(outputs["logits"])), flags], axis=1)


def mark(predictor: Predictor, scan: Scan, number: int) -> np.ndarray:
    """On one slice's own grid: where the map has half of its peak's probability, or with no map, Grad-CAM's heat."""
    values, about, model = scan.slices[number], predictor.description, predictor.model
    grey, affine, _ = _prepared(predictor, scan, number)
    outputs = predictor.outputs(grey)
    predicted = predictor.probabilities(outputs["logits"]).argmax(1)
    if "map" not in outputs:
        device = model.description.device
        heat = grad_cam(model.network, normalise(grey.to(device)), predicted.to(device))[0].cpu().numpy()
        return onto_slice(heat, affine, about.image_size, values.shape)
    strength = torch.nn.functional.interpolate(outputs["map"], about.image_size, mode="bicubic")[0, 0].sigmoid().numpy()
    inside = onto_slice(strength, affine, about.image_size, values.shape) >= strength.max() / 2
    return inside & (about.classes[int(predicted)] != about.absent)


def _prepared(predictor: Predictor, scan: Scan, number: int) -> tuple[torch.Tensor, np.ndarray, Survey]:
    survey = Survey(list(scan.slices.values()))
    square, affine = predictor.pipeline(scan.slices[number], survey, scan.grid.spacing)
    return torch.from_numpy(square)[None, None], affine, survey


def _peak_in_mask(slices: SliceSet, outputs: Outputs) -> pd.Series:
    """For each slice whose mask is not empty, whether the map's highest point lies in it."""
    hits = pd.Series(pd.NA, slices.table.index, "boolean")
    for row in np.flatnonzero(slices.field("area")).tolist() if "peak" in outputs else ():
        hits[row] = slices.field("mask", [row])[0][tuple(outputs["peak"][row].tolist())] > 127
    return hits
