"""`predict` and `evaluate` as a MONAI engine: each iteration chooses, reads, judges and writes a batch of studies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from calfuse import processes
from calfuse.catalog.studies import Study
from calfuse.handlers.inferers import FeatureInferer
from calfuse.inference.in_torch import Tensors, TorchNetwork
from calfuse.inference.model import Model
from calfuse.inference.predictor import Predictor
from calfuse.inference.studies import Answer, answer_batch, batches
from calfuse.networks.tokens import cache_tokens
from calfuse.results.rows import Rows
from calfuse.scoring.cases import fingerprints, with_scores
from calfuse.scoring.shrinking import shrunk_rows
from calfuse.settings.records import Evaluating, Judging, Predicting
from calfuse.transforms.pipeline import Step
from calfuse.workflows.loop import predictor_with, running, write_study
from calfuse.workflows.prediction import predict_batch

# A config that changes one of these has parts of its own in the network's way.
_NETWORKS_PARTS = ("network_def", "network", "inferer", "preprocessing")


@dataclass(frozen=True)
class StudyDataset:
    """`data` is the list, if a config gave one, that the studies came from."""

    studies: Sequence[Study]
    data: object = None

    def __len__(self) -> int:
        return len(self.studies)

    def __getitem__(self, index: int) -> Study:
        return self.studies[index]


def study_batches(dataset: StudyDataset, batch_size: int) -> list[list[int]]:
    """This process's share. One left without gets an empty batch, or its engine would leave the others waiting."""
    index = {study: position for position, study in enumerate(dataset.studies)}
    own = batches(dataset.studies, batch_size)[processes.rank() :: processes.count()]
    return [[index[study] for study in batch] for batch in own] or [[]]


def build_predictor(
    chosen: Judging,
    model: Model,
    inferer: FeatureInferer,
    bundle_root: Path,
    preprocessing: Step | None = None,
    postprocessing: Step | None = None,
) -> Predictor:
    """The same as that of `calfuse predict`, but for any parts that the config has changed."""
    changed = {at.partition("#")[0] for at in chosen.wiring}
    own = sorted(changed.intersection(_NETWORKS_PARTS))

    def run(image: Tensor) -> Tensors:
        inferer(image, model)
        return inferer.outputs

    def probabilities(logits: np.ndarray) -> np.ndarray:
        assert postprocessing
        return np.asarray(postprocessing({"pred": torch.from_numpy(logits)})["pred"])

    network = running(chosen, Path(bundle_root)).in_onnx(f"the config has its own {own[0]}" if own else "")
    if network is None:
        cache_tokens(model, chosen.cache_dir)
        network = TorchNetwork(model, preprocessing=preprocessing, run=run)
    return replace(
        predictor_with(network, chosen), postprocessing=probabilities if "postprocessing" in changed else None
    )


@dataclass(frozen=True)
class JudgeStudies:
    """An engine's `iteration_update`. Its output has each study's `rows`, and for `evaluate` the slices' `images`, with
    the `pred` and `label` that Ignite's metrics read."""

    chosen: Predicting | Evaluating
    predictor: Predictor

    def __call__(self, engine: Any, studies: Sequence[Study]) -> dict[str, Any]:
        if isinstance(self.chosen, Predicting):
            return {"rows": predict_batch(studies, self.chosen, self.predictor)}
        description = self.predictor.description
        answers = answer_batch(studies, self.predictor, self.chosen.series, references=True)
        rows = {answer.study: write_study(answer, self.chosen, description, self._scored) for answer in answers}
        device = engine.state.device if engine.state.device.type == "cuda" else "cpu"
        classes, slices = description.classes, Rows.join(rows.values()).slices
        known = [row for row in slices if row["label"] in classes and not (row["left_out"] or row["estimated"])]
        probabilities = torch.tensor([[row[f"p_{name}"] for name in classes] for row in known], dtype=torch.float64)
        return {
            "rows": rows,
            "images": {
                one.study: [fingerprints(case) for case in one.cases] for one in answers if rows[one.study].slices
            },
            "pred": probabilities.view(-1, len(classes)).log().to(device),
            "label": torch.tensor([classes.index(row["label"]) for row in known], dtype=torch.long, device=device),
        }

    def _scored(self, rows: Rows, answer: Answer) -> Rows:
        rows = with_scores(rows, answer.cases, self.predictor.description.absent)
        if isinstance(self.chosen, Evaluating) and self.chosen.shrink:
            rows.shrunk.extend(row for case in answer.cases for row in shrunk_rows(case, self.predictor))
        return rows
