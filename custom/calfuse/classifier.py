"""A trained model, used from Python."""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from calfuse import processes
from calfuse.data.batches import normalise
from calfuse.data.slices import SliceSet, load_slices
from calfuse.data.sources import find_unlabelled
from calfuse.errors import CalfuseError
from calfuse.handlers.inferers import FeatureInferer
from calfuse.networks.gradcam import grad_cam
from calfuse.networks.prediction import for_prediction
from calfuse.predictions import Predictions
from calfuse.runs.checkpoint import load_model
from calfuse.runs.model import Model

_BATCH = 16


class Classifier:
    """`Classifier.load(path).predict(paths)` gives the table that `calfuse predict` writes. Nothing is downloaded."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.classes = model.describe().classes

    @classmethod
    def load(cls, path: str | Path | None = None, device: str = "cpu") -> "Classifier":
        """From a `model.pt` or a run folder; with no path, the bundle's own model."""
        chosen = processes.choose_device(device)
        processes.use_full_float32(chosen)
        return cls(for_prediction(load_model(path), chosen))

    def predict(self, paths: str | Path | Iterable[str | Path]) -> pd.DataFrame:
        """A row for each slice of the given files, folders and tables.

        Unreadable files have no row. They are logged, and `attrs["unreadable"]` maps each to its cause.
        """
        sources = [Path(path) for path in ([paths] if isinstance(paths, str | Path) else paths)]
        if not sources:
            raise CalfuseError("predict was given no paths.")
        entries = [entry for source in sources for entry in find_unlabelled(source, must_exist=False)]
        slices = load_slices(entries, self._model.describe().image_size, whole_volumes=True)
        table = tabulate(self._model, slices.table, *run_model(self._model, slices)).table
        table.attrs["unreadable"] = dict(zip(slices.unreadable["path"], slices.unreadable["problem"], strict=True))
        return table


@torch.no_grad()
def run_model(
    model: Model, slices: SliceSet, change: Callable[[Tensor], Tensor] | None = None, precision: str = "float32"
) -> tuple[Tensor, Tensor]:
    """Logits and features, outside any engine. `change` alters each grey slice (1, H, W) in 0..1 first."""
    logits, features, inferer = [], [], FeatureInferer(precision)
    for start in range(0, len(slices), _BATCH):
        grey = _grey(slices, np.arange(start, min(start + _BATCH, len(slices))))
        if change:
            grey = torch.stack([change(one) for one in grey])
        logits.append(inferer(normalise(grey.to(model.description.device)), model).cpu())
        features.append(inferer.features.cpu())
    return torch.cat(logits), torch.cat(features)


def tabulate(model: Model, rows: pd.DataFrame, logits: Tensor, features: Tensor) -> Predictions:
    description = model.describe()
    probabilities = logits.double().softmax(1)
    distance = model.distance(features.to(model.description.device)).cpu()
    flags = {name: flag.numpy() for name, flag in description.flags(probabilities.amax(1), distance).items()}
    rows = rows.assign(**flags, distance=distance.double().numpy().round(3))
    return Predictions.build(rows, probabilities, description.classes)


def explain(model: Model, slices: SliceSet, rows: np.ndarray, classes: Tensor) -> np.ndarray:
    """Grad-CAM maps (N, H, W) for the given class of each row."""
    device = model.description.device
    return grad_cam(model.network, normalise(_grey(slices, rows).to(device)), classes.to(device)).cpu().numpy()


def _grey(slices: SliceSet, rows: np.ndarray) -> Tensor:
    return torch.from_numpy(slices.pixels(rows))[:, None] / 255
