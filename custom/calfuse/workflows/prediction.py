"""`predict`: verdicts for files that have no labels, kept study by study."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from calfuse import processes
from calfuse.errors import CalfuseError
from calfuse.inference.predictor import ModelInfo
from calfuse.locations import SHIPPED, is_shipped
from calfuse.report.page import REPORT
from calfuse.runs import folder as run
from calfuse.scans.catalog.sources import check_some_read, find_unlabelled
from calfuse.scans.catalog.studies import Study
from calfuse.scans.catalog.studies_table import STUDIES
from calfuse.scans.masks.external import with_external_masks
from calfuse.scans.masks.mask_sets import mask_files
from calfuse.scans.tables import write_table
from calfuse.settings.commands import PLACES
from calfuse.settings.records import PredictSettings
from calfuse.studies.measuring.follow_up import follow_up
from calfuse.studies.pages.prediction import write_predictions
from calfuse.studies.results.progress import Progress
from calfuse.studies.results.records import Results
from calfuse.studies.results.tables import predictions_table, write_tables
from calfuse.studies.results.visits import visits_of, with_follow_up
from calfuse.studies.results.writing import remove_files
from calfuse.studies.verdicts.rule import ScanPredictor
from calfuse.studies.verdicts.study_loop import batches, judge_batch, prefetched
from calfuse.workflows.studies import Inputs, checked_studies, network_for, page_for, predictor_with, write_study

logger = logging.getLogger(__name__)

_SETTINGS = "prediction.yaml"
# A resumed run may change these. The model is compared by its content.
_FREE = (*PLACES, "trust_code", "resume", "device", "runtime", "batch_size", "by", "change_margin", "encoding")


def predict_directly(chosen: PredictSettings) -> None:
    """With no config and no engine, so that MONAI need not be imported."""
    predictor = predictor_with(network_for(chosen), chosen)
    inputs = read_inputs(chosen, predictor.network.info)

    def judge_pending() -> None:
        work = partial(predict_batch, chosen=chosen, predictor=predictor)
        with tqdm(desc="Studies", total=len(inputs.pending), leave=False, **processes.bar_options()) as bar:
            for results in prefetched(work, batches(inputs.pending, chosen.batch_size)):
                bar.update(len(results))

    predict(chosen, inputs, predictor, judge_pending)


def predict_batch(studies: Sequence[Study], chosen: PredictSettings, predictor: ScanPredictor) -> dict[Study, Results]:
    answers = judge_batch(studies, predictor, chosen.series, references=False)
    results = {judged.study: write_study(judged, chosen, predictor.description) for judged in answers}
    Progress(chosen.output_dir).keep(results)
    return results


def read_inputs(chosen: PredictSettings, model: ModelInfo) -> Inputs:
    data = chosen.written("dataset::data")
    if chosen.dataset_dir is None and data is None:  # MONAI's check_properties names no input.
        return Inputs([], [])
    _check_folder(chosen, model)
    source, progress = chosen.dataset_dir or Path.cwd(), Progress(chosen.output_dir)
    entries = find_unlabelled(source, encoding=chosen.encoding, frame=chosen.frame, data=data)
    if isinstance(chosen.masks, Path) and source in chosen.masks.parents:
        given = set(mask_files(chosen.masks))
        entries = [entry for entry in entries if entry.path not in given] or entries
    studies = checked_studies(entries, chosen, model.description, source)
    if chosen.masks:
        studies = with_external_masks(studies, chosen.masks, source, chosen.mask_labels, chosen.encoding)
    elif chosen.mask_labels:
        raise CalfuseError("mask_labels says which part of another tool's masks counts. Pass those with --masks.")
    elif any(entry.masks for entry in entries):
        logger.info("The table's masks are not used. To measure and check them, add --masks.")
    studies = progress.with_free_keys(studies)
    return Inputs(studies, progress.pending(studies))


def predict(
    chosen: PredictSettings, inputs: Inputs, predictor: ScanPredictor, judge_pending: Callable[[], object]
) -> None:
    if not inputs.studies:
        raise CalfuseError("Nothing to classify. Pass --dataset_dir with a file, a folder or a table.")
    folder, progress, model = chosen.output_dir, Progress(chosen.output_dir), predictor.network.info
    acquisitions = [one for study in inputs.studies for one in study.acquisitions]
    if all(one.problem for one in acquisitions):
        check_some_read({str(one.entry.path): one.problem for one in acquisitions})
    processes.gather(None)  # Every process has looked at the folder before the first one writes to it.
    with run.lock(folder):
        if processes.is_main():
            _check_folder(chosen, model)
            run.write_config(_settings(chosen, model), folder / _SETTINGS)
            for key in progress.forget(inputs.pending):
                remove_files(key, folder)
        processes.gather(None)
        if done := len(inputs.studies) - len(inputs.pending):
            logger.info("Continuing in %s, where %d of %d inputs are done.", folder, done, len(inputs.studies))
        judge_pending()
        processes.gather(None)
        if processes.is_main():
            _finish(chosen, predictor, inputs.studies, Progress(folder).gather(inputs.studies))


def _settings(chosen: PredictSettings, model: ModelInfo) -> dict[str, Any]:
    described = hashlib.sha256(model.described.encode()).hexdigest()[:16]
    return {**chosen.config} | {"model": described, "weights": model.weights_digest}


def _check_folder(chosen: PredictSettings, model: ModelInfo) -> None:
    folder = chosen.output_dir
    if chosen.resume and (folder / _SETTINGS).exists():
        now = _settings(chosen, model)
        stored = {"weights": now["weights"]} | run.stored_config(folder / _SETTINGS, "predict")
        is_the_shipped = stored["checkpoint"] == now["checkpoint"] and is_shipped(chosen.checkpoint or SHIPPED)
        if is_the_shipped and (stored["model"], stored["weights"]) != (now["model"], now["weights"]):
            raise CalfuseError(f"Cannot continue in {folder}: {run.SHIPPED_MODEL_CHANGED}")
        run.check_same_settings(folder / _SETTINGS, stored, now, *_FREE)
    else:
        remedy = "Choose another output_dir, or pass --resume to continue that run."
        run.check_unused(folder, (run.PREDICTIONS, run.SCANS, STUDIES, REPORT, _SETTINGS), remedy)
        run.check_study_folders(folder)


def _finish(chosen: PredictSettings, predictor: ScanPredictor, studies: Sequence[Study], results: Results) -> None:
    folder, description = chosen.output_dir, predictor.description
    if not results.slices and not results.passed_over:
        check_some_read(results.problems)
    write_table(predictions_table(results, description.classes), folder / run.PREDICTIONS)
    followed = follow_up(
        visits_of(results, studies, folder), description.rule.get("change_margin"), chosen.change_margin
    )
    results = with_follow_up(results, followed)
    write_tables(results, description.classes, folder, followed)
    write_predictions(page_for(chosen, predictor), results, followed, description, chosen.by)
