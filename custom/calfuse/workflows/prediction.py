"""`predict`: verdicts for files that have no labels, kept study by study."""

import hashlib
import logging
from dataclasses import replace
from pathlib import Path

import pandas as pd
from ignite.engine import Events
from monai.engines import SupervisedEvaluator

from calfuse import processes
from calfuse.datasets.entries import Entry
from calfuse.datasets.loading import check_some_read, load_slices
from calfuse.datasets.sources import find_unlabelled
from calfuse.datasets.studies import Study
from calfuse.datasets.tables import write_table
from calfuse.errors import CalfuseError
from calfuse.export.answers import write_answer, write_tables
from calfuse.handlers.recorder import Recorder
from calfuse.inference.answering import answer_study
from calfuse.inference.model import Model
from calfuse.inference.picked import slice_rows
from calfuse.inference.predictor import Predictor
from calfuse.inference.tables import Rows, records, rows_by_entry
from calfuse.report.answers import write_prediction_report
from calfuse.report.cases import write_pictures
from calfuse.report.changes import changes_table
from calfuse.report.page import REPORT
from calfuse.report.terminal import closing_lines
from calfuse.runs import folder as run
from calfuse.runs.progress import Progress, signature
from calfuse.settings.records import Predicting
from calfuse.transforms.pipeline import Pipeline, Step
from calfuse.workflows.follow_up import follow_up
from calfuse.workflows.inputs import Inputs, about_model, gallery_for, list_items, on_runtime, predictor_for, share_of

logger = logging.getLogger(__name__)

_SETTINGS = "prediction.yaml"
# A resumed run may change these. The model is compared by its content.
_FREE = ("dataset_dir", "output_dir", "checkpoint", "trust_code", "resume", "device", "batch_size", "by", "encoding")


def read_inputs(chosen: Predicting, model: Model, preprocessing: Step | None = None) -> Inputs:
    """Picked slices that are not yet done go through the config's `preprocessing`, or else the checkpoint's own."""
    data, predictor = chosen.written("dataset::data"), predictor_for(chosen, model, preprocessing)
    items, picked = [], []
    if chosen.dataset_dir is not None or data is not None:  # MONAI's check_properties names no input.
        _check_folder(chosen, model)
        source = chosen.dataset_dir or Path.cwd()
        entries = find_unlabelled(source, encoding=chosen.encoding, frame=chosen.frame, data=data)
        items, done = list_items(entries, chosen, predictor.description, source), Progress(chosen.output_dir).done()
        picked = [item for item in items if isinstance(item, Entry) and signature(item) not in done]
    slices = load_slices(picked, predictor.pipeline, thumbnails=False, required=False)
    return Inputs(**vars(slices), items=items, picked=picked, predictor=predictor)


def uncached(preprocessing: Step, model: Model) -> Step | None:
    """Whatever a config adds to the end of `preprocessing`, for the data set to run."""
    return Pipeline.split(preprocessing, model.describe().image_size)[1]


def predict(
    chosen: Predicting,
    model: Model,
    slices: Inputs,
    evaluator: SupervisedEvaluator,
    recorder: Recorder,
    postprocessing: Step | None = None,
) -> None:
    if not slices.items:
        raise CalfuseError("Nothing to classify. Pass --dataset_dir with a file, a folder or a table.")
    folder, progress = chosen.output_dir, Progress(chosen.output_dir)
    signatures = {id(item): signature(item) for item in slices.items}
    done = progress.done() & set(signatures.values())
    if not done and not len(slices) and not any(study.volumes for study in slices.studies):
        problems = [{"path": study.entries[0].path, "problem": study.problem} for study in slices.studies]
        check_some_read(pd.DataFrame([*problems, *records(slices.unreadable)]))
    predictor = replace(on_runtime(slices, chosen, evaluator), postprocessing=postprocessing)
    processes.gather(None)  # Every process has looked at the folder before the first one writes to it.
    with run.lock(folder):
        if processes.is_main():
            _check_folder(chosen, model)
            run.write_config(_settings(chosen, model), folder / _SETTINGS)
        processes.gather(None)
        if done:
            logger.info("Continuing in %s, where %d of %d inputs are done.", folder, len(done), len(slices.items))
        if len(slices):
            evaluator.add_event_handler(
                Events.ITERATION_COMPLETED, lambda: _keep_batch(slices, recorder, predictor, progress)
            )
            evaluator.run()
        for study in share_of([study for study in slices.studies if signatures[id(study)] not in done]):
            answer = answer_study(study, predictor, chosen.series)
            rows = write_answer(answer, predictor.description.classes, folder)
            for case in answer.cases if chosen.show_images else ():
                write_pictures(case, folder)
            progress.keep(study.key, {signatures[id(study)]: rows})
        processes.gather(None)
        if processes.is_main():
            rows = progress.gather([signatures[id(item)] for item in slices.items])
            _finish(chosen, predictor, slices.studies, Rows.join([rows, Rows(unreadable=records(slices.unreadable))]))


def _settings(chosen: Predicting, model: Model) -> dict[str, object]:
    return chosen.as_config() | {"model": hashlib.sha256(model.describe().to_json()).hexdigest()[:16]}


def _check_folder(chosen: Predicting, model: Model) -> None:
    folder = chosen.output_dir
    if chosen.resume and (folder / _SETTINGS).exists():
        run.check_same_settings(folder / _SETTINGS, _settings(chosen, model), {}, _FREE)
    else:
        remedy = "Choose another output_dir, or pass --resume to continue that run."
        run.check_unused(folder, (run.PREDICTIONS, run.SCANS, REPORT, _SETTINGS), remedy)
        run.check_study_folders(folder)


def _keep_batch(inputs: Inputs, recorder: Recorder, predictor: Predictor, progress: Progress) -> None:
    outputs = recorder.latest
    if len(outputs["row"]):
        batch = inputs.where(inputs.table.index.isin(outputs["row"].tolist()))
        by_entry = rows_by_entry(slice_rows(predictor, batch, outputs))
        rows = {signature(inputs.picked[entry]): part for entry, part in by_entry.items()}
        progress.keep(next(iter(rows)), rows)


def _finish(chosen: Predicting, predictor: Predictor, studies: list[Study], rows: Rows) -> None:
    folder, about = chosen.output_dir, predictor.description
    if not rows.slices and not rows.passed_over:
        check_some_read(pd.DataFrame(rows.unreadable))
    rows.predictions(about.classes).write(folder / run.PREDICTIONS)
    write_tables(rows, about.classes, folder)
    changes = follow_up(rows.scans, studies, about.rule.change_margin, folder)
    if changes:
        write_table(changes_table(changes), folder / run.CHANGES)
    else:
        (folder / run.CHANGES).unlink(missing_ok=True)
    gallery = gallery_for(chosen, predictor)
    report = write_prediction_report(folder, rows, changes, about, about_model(about, chosen), gallery, chosen.by)
    tables = f"Scans: {folder / run.SCANS}" if rows.scans else f"Predictions: {folder / run.PREDICTIONS}"
    logger.info("%s", "\n".join([*closing_lines(rows, about.absent, changes), tables, f"Report: {report}"]))
