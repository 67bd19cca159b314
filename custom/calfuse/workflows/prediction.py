"""`predict`: classifying files that have no labels."""

import logging
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from monai.engines import SupervisedEvaluator
from torch import Tensor

from calfuse import processes
from calfuse.calibration.sets import check_coverage
from calfuse.calibration.temperature import BOUNDS
from calfuse.datasets.slices import SliceSet, load_slices
from calfuse.datasets.sources import find_unlabelled
from calfuse.errors import CalfuseError
from calfuse.export.outlines import write_judgement
from calfuse.handlers import Recorder
from calfuse.inference.maps import outline
from calfuse.inference.model import Model
from calfuse.inference.predictor import Outputs, explain, tabulate
from calfuse.inference.runtime import with_runtime
from calfuse.inference.scans import Judgement, judge_scans
from calfuse.predictions import Predictions
from calfuse.report.answers import describe_answer, write_prediction_report
from calfuse.report.page import REPORT
from calfuse.report.pictures import Gallery, image_name, short
from calfuse.report.summary import check_column
from calfuse.runs import folder as run
from calfuse.settings.chosen import Chosen
from calfuse.transforms.pipeline import Pipeline, Step, onto_slice

logger = logging.getLogger(__name__)

_MOST_PRINTED = 40
_OUTPUTS = (run.PREDICTIONS, run.SCANS, REPORT)


def read_inputs(chosen: Chosen, model: Model, preprocessing: Step | None = None) -> SliceSet:
    """Through the config's `preprocessing`, as far as it is cached, or else the checkpoint's own."""
    source, data = chosen["dataset_dir"], chosen.written("dataset::data")
    if source is None and data is None:
        return load_slices([], 1)  # MONAI's check_properties builds the data set with no input named.
    run.check_unused(chosen["output_dir"], _OUTPUTS)
    if chosen["coverage"]:
        check_coverage(model.describe().set_scores, chosen["coverage"])
    pipeline = Pipeline.split(preprocessing, model.describe().image_size)[0] if preprocessing else model.pipeline()
    entries = find_unlabelled(source or Path.cwd(), encoding=chosen["encoding"], frame=chosen["frame"], data=data)
    check_column(chosen["by"], (dict(entry.extra) for entry in entries))
    return load_slices(entries, pipeline, whole_volumes=True, thumbnails=False, previews=chosen["show_images"])


def uncached(preprocessing: Step, model: Model) -> Step | None:
    """Whatever a config adds to the end of `preprocessing`, for the data set to run."""
    return Pipeline.split(preprocessing, model.describe().image_size)[1]


def predict(
    chosen: Chosen,
    model: Model,
    slices: SliceSet,
    evaluator: SupervisedEvaluator,
    recorder: Recorder,
    postprocessing: Step | None = None,
) -> None:
    if not len(slices):
        raise CalfuseError("Nothing to classify. Pass --dataset_dir with a file, a folder or a table.")
    evaluator.network = with_runtime(evaluator.network, chosen["runtime"], chosen["precision"], len(slices))
    evaluator.run()
    if not processes.is_main():
        return
    folder, description, outputs = chosen["output_dir"], model.describe(), recorder.outputs
    predictions = tabulate(model, slices, outputs, _postprocess(recorder.logits, postprocessing), chosen["coverage"])
    judgement = judge_scans(description, slices, predictions, outputs, str(chosen["series"]))
    gallery = gallery_for(chosen, model, slices, predictions, outputs)
    with run.claim(folder, _OUTPUTS):
        write_judgement(judgement, folder)
        run.write_unreadable(slices.unreadable, folder)
        _print_answers(judgement, slices)
        by = chosen["by"] and str(chosen["by"])
        report = write_prediction_report(
            folder, judgement, slices, about_model(model, chosen), gallery, description, by
        )
    logger.info("Predictions: %s\nReport: %s", folder / run.PREDICTIONS, report)


def _print_answers(judgement: Judgement, slices: SliceSet) -> None:
    loose = judgement.predictions.table[~slices.table["whole"]]
    lines = [f"{short(image_name(row))}: {describe_answer(row)}" for _, row in loose.head(_MOST_PRINTED + 1).iterrows()]
    lines += [f"{short(case.answer['path'])}: {describe_answer(pd.Series(case.answer))}" for case in judgement.cases]
    lines += [
        f"Passed over {row.series} of {short(row.path)}: {row.reason}." for row in judgement.passed_over.itertuples()
    ]
    if 0 < len(lines) <= _MOST_PRINTED:
        logger.info("%s", "\n".join(lines))


def _postprocess(logits: Tensor, postprocessing: Step | None) -> Tensor | None:
    if postprocessing is None:
        return None
    rows = [torch.as_tensor(postprocessing({"pred": row})["pred"]).as_subclass(Tensor) for row in logits]
    scores = torch.stack(rows).double()
    if scores.shape != logits.shape or not ((scores >= 0).all() and ((scores.sum(1) - 1).abs() < 1e-3).all()):
        raise CalfuseError("postprocessing must leave `pred` as one probability for each class, summing to 1.")
    return scores / scores.sum(1, keepdim=True)


def gallery_for(
    chosen: Chosen, model: Model, slices: SliceSet, predictions: Predictions, outputs: Outputs
) -> Gallery | None:
    description = model.describe()

    def mark(row: int, shape: tuple[int, ...]) -> np.ndarray:
        place = slices.field("affine", [row])[0], description.image_size, shape
        if "map" not in outputs:
            return onto_slice(
                explain(model, slices, np.array([row]), predictions.probabilities[[row]].argmax(1))[0], *place
            )
        return outline(outputs["map"][row, 0], *place) & (predictions.table["prediction"][row] != description.absent)

    return Gallery(mark=mark, outlines="map" in outputs) if chosen["show_images"] else None


def about_model(model: Model, chosen: Chosen) -> str:
    about = model.describe()
    scaled = f", temperature {about.temperature:g}" + " (at its bound)" * (about.temperature in BOUNDS)
    data = f" Data: {short(str(chosen['dataset_dir']))}." if chosen["dataset_dir"] and chosen["show_images"] else ""
    scaled *= about.temperature != 1
    return f"Model: {about.architecture} at {about.image_size} px, epoch {about.epoch}{scaled}.{data}"
