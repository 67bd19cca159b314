"""`predict`: verdicts for files that have no labels, kept study by study."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path

from ignite.engine import Events
from monai.engines import SupervisedEvaluator

from calfuse import processes
from calfuse.catalog.listing import STUDIES
from calfuse.catalog.sources import find_unlabelled
from calfuse.catalog.studies import Study
from calfuse.datasets.loading import check_some_read
from calfuse.errors import CalfuseError
from calfuse.export.answers import remove_files, write_tables
from calfuse.inference.model import Model
from calfuse.inference.predictor import Predictor
from calfuse.report.answers import write_prediction_report
from calfuse.report.changes import changes_table
from calfuse.report.page import REPORT
from calfuse.report.terminal import closing_lines
from calfuse.results.progress import Progress
from calfuse.results.rows import Rows
from calfuse.runs import folder as run
from calfuse.settings.records import Predicting
from calfuse.tables import write_table
from calfuse.workflows.follow_up import follow_up
from calfuse.workflows.loop import Inputs, checked_studies, gallery_for, subtitle

logger = logging.getLogger(__name__)

_SETTINGS = "prediction.yaml"
# A resumed run may change these. The model is compared by its content.
_FREE = (
    "dataset_dir",
    "output_dir",
    "cache_dir",
    "checkpoint",
    "trust_code",
    "resume",
    "device",
    "batch_size",
    "by",
    "encoding",
)


def read_inputs(chosen: Predicting, model: Model) -> Inputs:
    data = chosen.written("dataset::data")
    if chosen.dataset_dir is None and data is None:  # MONAI's check_properties names no input.
        return Inputs([], [])
    _check_folder(chosen, model)
    source, progress = chosen.dataset_dir or Path.cwd(), Progress(chosen.output_dir)
    entries = find_unlabelled(source, encoding=chosen.encoding, frame=chosen.frame, data=data)
    studies = progress.with_free_keys(checked_studies(entries, chosen, model.describe(), source))
    return Inputs(studies, progress.pending(studies))


def predict(
    chosen: Predicting, model: Model, inputs: Inputs, predictor: Predictor, evaluator: SupervisedEvaluator
) -> None:
    if not inputs.studies:
        raise CalfuseError("Nothing to classify. Pass --dataset_dir with a file, a folder or a table.")
    folder, progress = chosen.output_dir, Progress(chosen.output_dir)
    acquisitions = [one for study in inputs.studies for one in study.acquisitions]
    if all(one.problem for one in acquisitions):
        check_some_read([{"path": str(one.entry.path), "problem": one.problem} for one in acquisitions])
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
        evaluator.add_event_handler(Events.ITERATION_COMPLETED, lambda: progress.keep(evaluator.state.output["rows"]))
        evaluator.run()
        processes.gather(None)
        if processes.is_main():
            _finish(chosen, predictor, inputs.studies, Progress(folder).gather(inputs.studies, model.describe().absent))


def _settings(chosen: Predicting, model: Model) -> dict[str, object]:
    described, weights = hashlib.sha256(model.description.cpu().numpy().tobytes()), hashlib.sha256()
    for tensor in model.state_dict().values():
        weights.update(tensor.cpu().numpy().tobytes())
    return chosen.as_config() | {"model": described.hexdigest()[:16], "weights": weights.hexdigest()[:16]}


def _check_folder(chosen: Predicting, model: Model) -> None:
    folder = chosen.output_dir
    if chosen.resume and (folder / _SETTINGS).exists():
        now = _settings(chosen, model)
        run.check_same_settings(folder / _SETTINGS, now, {"weights": now["weights"]}, _FREE)
    else:
        remedy = "Choose another output_dir, or pass --resume to continue that run."
        run.check_unused(folder, (run.PREDICTIONS, run.SCANS, STUDIES, REPORT, _SETTINGS), remedy)
        run.check_study_folders(folder)


def _finish(chosen: Predicting, predictor: Predictor, studies: Sequence[Study], rows: Rows) -> None:
    folder, description = chosen.output_dir, predictor.description
    if not rows.slices and not rows.passed_over:
        check_some_read(rows.unreadable)
    rows.predictions(description.classes).write(folder / run.PREDICTIONS)
    write_tables(rows, description.classes, folder)
    changes, notes = follow_up(rows.scans, studies, description.rule.change_margin, folder)
    if changes:
        write_table(changes_table(changes), folder / run.CHANGES)
    else:
        (folder / run.CHANGES).unlink(missing_ok=True)
    gallery, title = gallery_for(chosen, predictor), subtitle(description, chosen)
    report = write_prediction_report(folder, rows, changes, notes, description, title, gallery, chosen.by)
    lines = [*closing_lines(rows, description, changes), *notes]
    logger.info("%s", "\n".join([*lines, f"Scans: {folder / run.SCANS}", f"Report: {report}"]))
