"""From decoded slices to a model's outputs, and from those to the predictions table."""

from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from calfuse.datasets.slices import SliceSet
from calfuse.inference.model import Model
from calfuse.networks.gradcam import grad_cam
from calfuse.predictions import Predictions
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


def joined(batches: list[Outputs]) -> Outputs:
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}


def tabulate(model: Model, rows: pd.DataFrame, outputs: Outputs, probabilities: Tensor | None = None) -> Predictions:
    """`probabilities` stand in for the logits' softmax, where a config's postprocessing has made them."""
    description = model.describe()
    probabilities = outputs["logits"].double().softmax(1) if probabilities is None else probabilities
    distance = model.distance(outputs["features"].to(model.description.device)).cpu()
    flags = {name: flag.numpy() for name, flag in description.flags(probabilities.amax(1), distance).items()}
    rows = rows.assign(**flags, distance=distance.double().numpy().round(3))
    return Predictions.build(rows, probabilities, description.classes)


def explain(model: Model, slices: SliceSet, rows: np.ndarray, classes: Tensor) -> np.ndarray:
    """Grad-CAM maps (N, H, W) for the given class of each row."""
    device = model.description.device
    return grad_cam(model.network, normalise(slices.grey(rows).to(device)), classes.to(device)).cpu().numpy()
