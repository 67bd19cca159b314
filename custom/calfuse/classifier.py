"""A trained model, used from Python."""

from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from calfuse import processes
from calfuse.datasets.slices import SliceSet
from calfuse.datasets.sources import find_unlabelled
from calfuse.errors import CalfuseError
from calfuse.inference.model import Model
from calfuse.inference.scans import Judgement, assess
from calfuse.networks.folding import for_prediction
from calfuse.runs.checkpoint import Checkpoints, load_model

Paths = str | Path | Iterable[str | Path]


class Classifier:
    """`Classifier.load(path).predict(paths)` gives the table that `calfuse predict` writes. Nothing is downloaded."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.classes = model.describe().classes

    @classmethod
    def load(cls, path: Checkpoints = None, device: str = "cpu", trust_code: bool = False) -> "Classifier":
        """From a `model.pt` or a run folder, or several as an ensemble; with no path, the bundle's own model.

        A checkpoint whose network or transforms come from outside calfuse, MONAI and timm needs `trust_code`.
        """
        chosen = processes.choose_device(device)
        processes.use_full_float32(chosen)
        return cls(for_prediction(load_model(path, trust_code=trust_code), chosen))

    def predict(self, paths: Paths) -> pd.DataFrame:
        """A row for each slice of the given files, folders and tables.

        Unreadable files have no row. They are logged, and `attrs["unreadable"]` maps each to its cause.
        """
        judgement, slices = self._judge(paths, "auto")
        table = judgement.predictions.table
        table.attrs["unreadable"] = dict(zip(slices.unreadable["path"], slices.unreadable["problem"], strict=True))
        return table

    def predict_scans(self, paths: Paths, series: str = "auto") -> pd.DataFrame:
        """A row for each scan, as in `scans.csv`. No mask is written, so `mask` and `volume_ml` are empty."""
        return self._judge(paths, series)[0].table()

    def _judge(self, paths: Paths, series: str) -> tuple[Judgement, SliceSet]:
        sources = [Path(path) for path in ([paths] if isinstance(paths, str | Path) else paths)]
        if not sources:
            raise CalfuseError("predict was given no paths.")
        return assess(
            self._model, [entry for source in sources for entry in find_unlabelled(source, must_exist=False)], series
        )
