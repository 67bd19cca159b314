"""`predict` and `evaluate` as a MONAI engine: each iteration chooses, reads, judges and writes a batch of studies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.inferers import Inferer
from torch import Tensor

from calfuse import processes
from calfuse.errors import CalfuseError
from calfuse.handlers.outputs import FeatureInferer
from calfuse.inference.model import Model
from calfuse.inference.predictor import Network
from calfuse.inference.torch_network import Tensors, TorchNetwork
from calfuse.networks.context import cache_tokens
from calfuse.scans.catalog.studies import Study
from calfuse.scans.phantoms import phantom
from calfuse.scans.preprocessing.head import Survey
from calfuse.settings.records import EvaluateSettings, InferenceSettings, PredictSettings
from calfuse.studies.results.records import Results
from calfuse.studies.scoring.scan_scores import fingerprints, with_scores
from calfuse.studies.scoring.shrinking import shrunk_rows
from calfuse.studies.verdicts.rule import ScanPredictor
from calfuse.studies.verdicts.study_loop import JudgedStudy, batches, judge_batch
from calfuse.transforms.pipeline import Step
from calfuse.workflows.prediction import predict_batch
from calfuse.workflows.studies import network_for, predictor_with, write_study


class StudyDataset(list[Study]):
    """`data` is the list, if a config gave one, that the studies came from."""

    def __init__(self, studies: Sequence[Study], data: object = None) -> None:
        super().__init__(studies)
        self.data = data


def study_batches(dataset: StudyDataset, batch_size: int) -> list[list[int]]:
    """This process's share. One left without gets an empty batch, or its engine would leave the others waiting."""
    index = {study: position for position, study in enumerate(dataset)}
    own = batches(dataset, batch_size)[processes.rank() :: processes.count()]
    return [[index[study] for study in batch] for batch in own] or [[]]


def build_predictor(
    chosen: InferenceSettings,
    model: Model,
    inferer: Inferer,
    bundle_root: Path,
    preprocessing: Step | None = None,
    postprocessing: Step | None = None,
) -> ScanPredictor:
    """It runs the config's own parts. Only `runtime: onnx` puts the checkpoint's graph in their place."""

    def run(image: Tensor) -> Tensors:
        logits = inferer(image, model)
        # Any other inferer gives the logits alone, so the maps and the features take a second pass.
        outputs = inferer.outputs if isinstance(inferer, FeatureInferer) else model.outputs(image)
        return outputs | {"logits": logits}

    def probabilities(logits: np.ndarray) -> np.ndarray:
        assert postprocessing
        return np.asarray(postprocessing({"pred": torch.from_numpy(logits)})["pred"])

    cache_tokens(model, chosen.cache_dir)
    network: Network = TorchNetwork(model, preprocessing=preprocessing, run=run)
    if chosen.runtime == "onnx":
        graph = network_for(chosen, Path(bundle_root))
        if not _answer_alike(network, graph):
            raise CalfuseError("runtime is onnx, which would not run the config's own parts. Leave it unset.")
        network = graph
    return replace(predictor_with(network, chosen), postprocessing=probabilities if postprocessing else None)


def _answer_alike(one: Network, other: Network) -> bool:
    values = phantom("glioma", 0)
    ours, theirs = (each(each.pipeline(values, Survey([values]), (1.0, 1.0))[0][None]) for each in (one, other))
    return all(np.allclose(ours[name], theirs[name], 1e-3, 1e-3) for name in ("logits", "features"))


@dataclass(frozen=True)
class JudgeStudies:
    """An engine's `iteration_update`. Its output has each study's `rows`, and for `evaluate` the slices' `images`, with
    the `pred` and `label` that Ignite's metrics read."""

    chosen: PredictSettings | EvaluateSettings
    predictor: ScanPredictor

    def __call__(self, engine: Any, studies: Sequence[Study]) -> dict[str, Any]:
        if isinstance(self.chosen, PredictSettings):
            return {"rows": predict_batch(studies, self.chosen, self.predictor)}
        description = self.predictor.description
        answers = judge_batch(studies, self.predictor, self.chosen.series, references=True)
        rows = {answer.study: write_study(answer, self.chosen, description, self._scored) for answer in answers}
        device = engine.state.device if engine.state.device.type == "cuda" else "cpu"
        classes, slices = description.classes, Results.join(rows.values()).slices
        known = [row for row in slices if row["label"] in classes and not (row["left_out"] or row["estimated"])]
        probabilities = torch.tensor([[row[f"p_{name}"] for name in classes] for row in known], dtype=torch.float64)
        labels = torch.tensor([classes.index(row["label"]) for row in known], dtype=torch.long, device=device)
        images = {one.study: list(map(fingerprints, one.cases)) for one in answers if rows[one.study].slices}
        logits = probabilities.view(-1, len(classes)).log().to(device)
        return {"rows": rows, "images": images, "pred": logits, "label": labels}

    def _scored(self, rows: Results, answer: JudgedStudy) -> Results:
        rows = with_scores(rows, answer.cases, self.predictor.description.absent)
        if isinstance(self.chosen, EvaluateSettings) and self.chosen.shrink:
            rows.shrunk.extend(row for case in answer.cases for row in shrunk_rows(case, self.predictor))
        return rows
