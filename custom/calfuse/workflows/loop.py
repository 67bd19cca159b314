"""`predict` and `evaluate` as a MONAI engine: each iteration chooses, reads, judges and writes a batch of studies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from calfuse import processes
from calfuse.calibration.sets import check_coverage
from calfuse.calibration.temperature import BOUNDS
from calfuse.catalog.choosing import check_wanted, choose
from calfuse.catalog.entries import Entry
from calfuse.catalog.listing import listed_rows
from calfuse.catalog.studies import Study, find_studies
from calfuse.datasets.loading import log_unreadable
from calfuse.errors import is_out_of_memory
from calfuse.export.answers import remove_files, write_answer
from calfuse.handlers.context import cache_tokens
from calfuse.handlers.inferers import FeatureInferer
from calfuse.inference.description import Description
from calfuse.inference.model import Model
from calfuse.inference.predictor import Outputs, Predictor
from calfuse.inference.runtime import with_runtime
from calfuse.inference.studies import Answer, answer_batch, batches
from calfuse.measuring.atlas import Atlas
from calfuse.reading.failures import TOO_LARGE
from calfuse.report.cases import write_pictures
from calfuse.report.pictures import Gallery, short
from calfuse.report.summary import check_column
from calfuse.results.rows import Rows
from calfuse.scoring.cases import fingerprints, with_scores
from calfuse.scoring.shrinking import shrunk_rows
from calfuse.settings.records import Evaluating, Judging, Predicting
from calfuse.transforms.pipeline import Step


@dataclass(frozen=True)
class Inputs:
    """Every study in the input's order, and those that are `pending`."""

    studies: Sequence[Study]
    pending: Sequence[Study]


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


def checked_studies(entries: Sequence[Entry], chosen: Judging, description: Description, source: Path) -> list[Study]:
    check_column(chosen.by, (dict(entry.extra) for entry in entries))
    if chosen.coverage:
        check_coverage(description.set_scores, chosen.coverage)
    studies = find_studies(entries, source if source.is_dir() else source.parent)
    check_wanted(studies, chosen.series)
    return studies


def build_predictor(
    chosen: Judging,
    model: Model,
    dataset: StudyDataset,
    inferer: FeatureInferer,
    preprocessing: Step | None = None,
    postprocessing: Step | None = None,
) -> Predictor:
    """It runs the config's own parts, on the runtime that about so many slices repay."""
    description, atlas = model.describe(), Atlas(chosen.atlas)
    if chosen.atlas:
        atlas.region(np.zeros((1, 3)))  # A mistake in it must show now, and not at the first tumor.
    judged = [
        one for study in dataset.studies for one in choose(study.acquisitions, chosen.series, description.kinds).judged
    ]
    grids = [one.series.grid for one in judged if one.series and not one.is_slice]
    slices = len(judged) + sum(round(grid.depth / max(1, description.rule.step / grid.thickness)) for grid in grids)
    cache_tokens(model, chosen.cache_dir)
    network = model if chosen.cache_dir else with_runtime(model, chosen.runtime, chosen.precision, slices)

    def runner(image: Tensor) -> Outputs:
        inferer(image, network)
        return inferer.outputs

    running = {"batch_size": chosen.batch_size, "coverage": chosen.coverage, "atlas": atlas}
    return Predictor(model, preprocessing, postprocessing, runner, **running)  # type: ignore[arg-type]


@dataclass(frozen=True)
class JudgeStudies:
    """An engine's `iteration_update`. Its output has each study's `rows`, and for `evaluate` the slices' `images`, with
    the `pred` and `label` that Ignite's metrics read."""

    chosen: Judging
    predictor: Predictor

    def __call__(self, engine: Any, studies: Sequence[Study]) -> dict[str, Any]:
        scoring, description = isinstance(self.chosen, Evaluating), self.predictor.description
        answers = answer_batch(studies, self.predictor, self.chosen.series, references=scoring)
        rows = {answer.study: self._written(answer, scoring) for answer in answers}
        if not scoring:
            return {"rows": rows}
        device = engine.state.device if engine.state.device.type == "cuda" else "cpu"
        classes, slices = description.classes, Rows.join(rows.values()).slices
        known = [row for row in slices if row["label"] in classes and not row["left_out"]]
        probabilities = torch.tensor([[row[f"p_{name}"] for name in classes] for row in known], dtype=torch.float64)
        return {
            "rows": rows,
            "images": {
                one.study: [fingerprints(case) for case in one.cases] for one in answers if rows[one.study].slices
            },
            "pred": probabilities.view(-1, len(classes)).log().to(device),
            "label": torch.tensor([classes.index(row["label"]) for row in known], dtype=torch.long, device=device),
        }

    def _written(self, answer: Answer, scoring: bool) -> Rows:
        description, folder = self.predictor.description, self.chosen.output_dir
        try:
            rows = write_answer(answer, description, folder)
            if self.chosen.show_images and not (scoring and answer.study.is_slice):
                rows.files.extend(path for case in answer.cases for path in write_pictures(case, folder))
            rows = with_scores(rows, answer.cases, description.absent) if scoring else rows
            if isinstance(self.chosen, Evaluating) and self.chosen.shrink:
                rows.shrunk.extend(row for case in answer.cases for row in shrunk_rows(case, self.predictor))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            remove_files(answer.study.key, folder)
            rows = Rows.of(replace(answer, cases=[], failed={case.acquisition: TOO_LARGE for case in answer.cases}))
        log_unreadable(rows.unreadable)
        return replace(rows, studies=listed_rows(answer.study, self.chosen.series, description.kinds))


def gallery_for(chosen: Judging, predictor: Predictor) -> Gallery | None:
    return Gallery(predictor=predictor) if chosen.show_images else None


def subtitle(description: Description, chosen: Predicting | Evaluating) -> str:
    text = f"Model: {description.architecture} at {description.image_size} px, epoch {description.epoch}"
    if description.temperature != 1:
        text += f", temperature {description.temperature:g}"
        text += " (at its bound)" if description.temperature in BOUNDS else ""
    return (
        f"{text}. Data: {short(str(chosen.dataset_dir))}." if chosen.dataset_dir and chosen.show_images else f"{text}."
    )
