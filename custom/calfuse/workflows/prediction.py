"""`predict`: classifying files that have no labels."""

import logging

import numpy as np
from monai.engines import SupervisedEvaluator

from calfuse import processes
from calfuse.calibration.temperature import BOUNDS
from calfuse.classifier import explain, tabulate
from calfuse.data.slices import SliceSet, load_slices
from calfuse.data.sources import find_unlabelled
from calfuse.errors import CalfuseError
from calfuse.handlers import Recorder
from calfuse.predictions import Predictions
from calfuse.report.page import REPORT
from calfuse.report.pictures import Gallery, image_name, short
from calfuse.report.prediction import describe_answer, write_prediction_report
from calfuse.runs import folder as run
from calfuse.runs.model import Model
from calfuse.settings.chosen import Chosen

logger = logging.getLogger(__name__)

_MOST_PRINTED = 40


def read_inputs(chosen: Chosen, model: Model) -> SliceSet:
    if chosen["dataset_dir"] is None:
        return load_slices([], 1)  # MONAI's check_properties builds the data set with no input named.
    run.check_unused(chosen["output_dir"], (run.PREDICTIONS, REPORT))
    return load_slices(find_unlabelled(chosen["dataset_dir"]), model.describe().image_size, whole_volumes=True)


def predict(chosen: Chosen, model: Model, slices: SliceSet, evaluator: SupervisedEvaluator, recorder: Recorder) -> None:
    if not len(slices):
        raise CalfuseError("Nothing to classify. Pass --dataset_dir with a file, a folder or a table.")
    evaluator.run()
    if not processes.is_main():
        return
    folder = chosen["output_dir"]
    predictions = tabulate(model, slices.table, recorder.logits, recorder.features)
    predictions.write(folder / run.PREDICTIONS)
    run.write_unreadable(slices.unreadable, folder)
    if len(slices) <= _MOST_PRINTED:
        for _, row in predictions.table.iterrows():
            logger.info("%s: %s", short(image_name(row)), describe_answer(row))
    gallery = gallery_for(chosen, model, slices, predictions)
    report = write_prediction_report(
        folder, predictions, slices, about_model(model, chosen), gallery, model.describe().note
    )
    logger.info("Predictions: %s\nReport: %s", folder / run.PREDICTIONS, report)


def gallery_for(chosen: Chosen, model: Model, slices: SliceSet, predictions: Predictions) -> Gallery | None:
    def maps(rows: np.ndarray) -> np.ndarray:
        return explain(model, slices, rows, predictions.probabilities[rows.tolist()].argmax(1))

    return Gallery(explain=maps) if chosen["show_images"] else None


def about_model(model: Model, chosen: Chosen) -> str:
    about = model.describe()
    scaled = f", temperature {about.temperature:g}" + " (at its bound)" * (about.temperature in BOUNDS)
    data = f" Data: {short(str(chosen['dataset_dir']))}." if chosen["dataset_dir"] else ""
    scaled *= about.temperature != 1
    return f"Model: {about.architecture} at {about.image_size} px, epoch {about.epoch}{scaled}.{data}"
