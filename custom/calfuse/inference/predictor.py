"""From decoded slices to a model's outputs, and from those to the predictions table."""

from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from calfuse.calibration.fitting import Sample
from calfuse.calibration.sets import name_sets, prediction_sets
from calfuse.datasets.slices import SliceSet
from calfuse.inference.description import Description
from calfuse.inference.model import Model
from calfuse.networks.gradcam import grad_cam
from calfuse.predictions import Predictions, is_ours
from calfuse.transforms.steps import normalise

# `logits` (N, C), `features` (N, D) and, from a locating network, `map` (N, 1, h, w).
Outputs = dict[str, Tensor]

_BATCH = 16


def autocast(device: torch.device, precision: str) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=precision == "bfloat16")


@torch.no_grad()
def run_model(
    model: Model, slices: SliceSet, change: Callable[[Tensor], Tensor] | None = None, precision: str = "float32"
) -> Outputs:
    """Outside any engine. `change` alters each grey slice (1, H, W) first."""
    batches, device = [], model.description.device
    for start in range(0, len(slices), _BATCH):
        grey = slices.grey(np.arange(start, min(start + _BATCH, len(slices))))
        if change:
            grey = torch.stack([change(one) for one in grey])
        with autocast(device, precision):
            batches.append({name: values.cpu() for name, values in model.outputs(normalise(grey.to(device))).items()})
    return joined(batches)


def sample_of(rows: pd.DataFrame, outputs: Outputs, description: Description) -> Sample:
    classes = description.classes
    own_kind = torch.tensor([not description.foreign_kind(kind) for kind in rows["kind"]])
    labels, groups = (torch.tensor(column.tolist()) for column in (rows["label"].map(classes.index), rows["group"]))
    return Sample(outputs["logits"], outputs["features"], labels, groups, classes, own_kind if own_kind.any() else None)


def joined(batches: list[Outputs]) -> Outputs:
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}


def tabulate(
    model: Model,
    slices: SliceSet,
    outputs: Outputs,
    probabilities: Tensor | None = None,
    coverage: float | None = None,
    **columns: object,
) -> Predictions:
    """`probabilities` stand in for the logits' softmax, where a config's postprocessing has made them."""
    description = model.describe()
    probabilities = outputs["logits"].double().softmax(1) if probabilities is None else probabilities
    flags = flag(model, probabilities.amax(1), outputs["features"], slices.table["kind"].tolist())
    rows = slices.rows()
    rows = rows.drop(columns=[name for name in slices.extra if is_ours(name)])
    rows = rows.assign(**columns, **flags)
    if coverage:
        rows["set"] = name_sets(
            prediction_sets(probabilities, description.set_scores, description.classes, coverage), description.classes
        )
    return Predictions.build(rows, probabilities, description.classes, slices.extra)


@torch.no_grad()
def flag(model: Model, confidence: Tensor, features: Tensor, kinds: list[str]) -> dict[str, np.ndarray]:
    """`defer` and `unfamiliar`, as far as their thresholds were fitted, with the second's `distance` and `reason`."""
    description, features = model.describe(), features.to(model.description.device)
    distance = model.strangeness(features).cpu()
    flags = {name: values.cpu().numpy() for name, values in description.flags(confidence, distance).items()}
    reasons = []
    for stated, seen, far in zip(
        kinds, model.recognise(features), flags.get("unfamiliar", [False] * len(kinds)), strict=True
    ):
        if description.foreign_kind(stated):
            reasons.append(f"not the model's kind of image: {stated}")
        elif description.foreign_kind(seen):
            reasons.append(f"not the model's kind of image: looks like {seen}")
        else:
            reasons.append("unlike the images that it was calibrated on" if far else "")
    if "unfamiliar" in flags or any(reasons):
        flags["unfamiliar"] = np.array(reasons) != ""
    return flags | {"distance": distance.double().numpy().round(3), "reason": np.array(reasons)}


def explain(model: Model, slices: SliceSet, rows: np.ndarray, classes: Tensor) -> np.ndarray:
    """Grad-CAM maps (N, H, W) for the given class of each row."""
    device = model.description.device
    return grad_cam(model.network, normalise(slices.grey(rows).to(device)), classes.to(device)).cpu().numpy()
