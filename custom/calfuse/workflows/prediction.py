"""`predict`: classifying files that have no labels."""

import logging

import numpy as np
import torch
from monai.engines import SupervisedEvaluator
from torch import Tensor

from calfuse import processes
from calfuse.calibration.temperature import BOUNDS
from calfuse.datasets.slices import SliceSet, load_slices
from calfuse.datasets.sources import find_unlabelled
from calfuse.errors import CalfuseError
from calfuse.handlers import Recorder
from calfuse.inference.maps import outline
from calfuse.inference.model import Model
from calfuse.inference.predictor import Outputs, explain, tabulate
from calfuse.predictions import Predictions
from calfuse.report.answers import describe_answer, write_prediction_report
from calfuse.report.page import REPORT
from calfuse.report.pictures import Gallery, image_name, short
from calfuse.runs import folder as run
from calfuse.settings.chosen import Chosen
from calfuse.transforms.pipeline import Pipeline, Step, onto_slice

logger = logging.getLogger(__name__)

_MOST_PRINTED = 40


def read_inputs(chosen: Chosen, model: Model, preprocessing: Step | None = None) -> SliceSet:
    """Through the config's `preprocessing`, as far as it is cached, or else the checkpoint's own."""
    if chosen["dataset_dir"] is None:
        return load_slices([], 1)  # MONAI's check_properties builds the data set with no input named.
    run.check_unused(chosen["output_dir"], (run.PREDICTIONS, REPORT))
    pipeline = Pipeline.split(preprocessing, model.describe().image_size)[0] if preprocessing else model.pipeline()
    return load_slices(find_unlabelled(chosen["dataset_dir"]), pipeline, whole_volumes=True)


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
    evaluator.run()
    if not processes.is_main():
        return
    folder = chosen["output_dir"]
    predictions = tabulate(model, slices.rows(), recorder.outputs, _postprocess(recorder.logits, postprocessing))
    predictions.write(folder / run.PREDICTIONS)
    run.write_unreadable(slices.unreadable, folder)
    if len(slices) <= _MOST_PRINTED:
        for _, row in predictions.table.iterrows():
            logger.info("%s: %s", short(image_name(row)), describe_answer(row))
    gallery = gallery_for(chosen, model, slices, predictions, recorder.outputs)
    report = write_prediction_report(
        folder, predictions, slices, about_model(model, chosen), gallery, model.describe().note
    )
    logger.info("Predictions: %s\nReport: %s", folder / run.PREDICTIONS, report)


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
    data = f" Data: {short(str(chosen['dataset_dir']))}." if chosen["dataset_dir"] else ""
    scaled *= about.temperature != 1
    return f"Model: {about.architecture} at {about.image_size} px, epoch {about.epoch}{scaled}.{data}"
