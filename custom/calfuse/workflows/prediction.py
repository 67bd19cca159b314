"""`predict`: verdicts for files that have no labels, kept study by study."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from calfuse import processes
from calfuse.catalog.given_masks import with_given_masks
from calfuse.catalog.listing import STUDIES
from calfuse.catalog.sources import find_unlabelled
from calfuse.catalog.studies import Study
from calfuse.catalog.unreadable import check_some_read
from calfuse.errors import CalfuseError
from calfuse.export.answers import remove_files, write_tables
from calfuse.inference.network import Facts
from calfuse.inference.overlapping import overlapped
from calfuse.inference.predictor import Predictor
from calfuse.inference.studies import answer_batch, batches
from calfuse.report.answers import write_prediction_report
from calfuse.report.meter import Meter
from calfuse.report.page import REPORT
from calfuse.report.terminal import closing_lines
from calfuse.results import folder as run
from calfuse.results.progress import Progress
from calfuse.results.rows import Rows
from calfuse.settings.records import Predicting
from calfuse.tables import write_table
from calfuse.workflows.follow_up import Margins, follow_up
from calfuse.workflows.loop import Inputs, checked_studies, gallery_for, predictor_with, running, subtitle, write_study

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
    "runtime",
    "batch_size",
    "by",
    "change_margin",
    "encoding",
)


def predict_directly(chosen: Predicting) -> None:
    """With no config and no engine, so that MONAI need not be imported."""
    predictor = predictor_with(running(chosen).network(), chosen)
    inputs = read_inputs(chosen, predictor.network.facts)

    def judge_pending() -> None:
        work = partial(predict_batch, chosen=chosen, predictor=predictor)
        with closing(Meter(len(inputs.pending))) as meter:
            for rows in overlapped(work, batches(inputs.pending, chosen.batch_size)):
                meter.update(len(rows))

    predict(chosen, inputs, predictor, judge_pending)


def predict_batch(studies: Sequence[Study], chosen: Predicting, predictor: Predictor) -> dict[Study, Rows]:
    answers = answer_batch(studies, predictor, chosen.series, references=False)
    rows = {answer.study: write_study(answer, chosen, predictor.description) for answer in answers}
    Progress(chosen.output_dir).keep(rows)
    return rows


def read_inputs(chosen: Predicting, model: Facts) -> Inputs:
    data = chosen.written("dataset::data")
    if chosen.dataset_dir is None and data is None:  # MONAI's check_properties names no input.
        return Inputs([], [])
    _check_folder(chosen, model)
    source, progress = chosen.dataset_dir or Path.cwd(), Progress(chosen.output_dir)
    entries = find_unlabelled(source, encoding=chosen.encoding, frame=chosen.frame, data=data)
    studies = checked_studies(entries, chosen, model.description, source)
    if chosen.masks:
        studies = with_given_masks(studies, chosen.masks, source, chosen.mask_labels, chosen.encoding)
    elif chosen.mask_labels:
        raise CalfuseError("mask_labels says which part of another tool's masks counts. Pass those with --masks.")
    elif any(entry.masks for entry in entries):
        logger.info("The table's masks are not used. To measure and check them, add --masks.")
    studies = progress.with_free_keys(studies)
    return Inputs(studies, progress.pending(studies))


def predict(chosen: Predicting, inputs: Inputs, predictor: Predictor, judge_pending: Callable[[], object]) -> None:
    if not inputs.studies:
        raise CalfuseError("Nothing to classify. Pass --dataset_dir with a file, a folder or a table.")
    folder, progress, model = chosen.output_dir, Progress(chosen.output_dir), predictor.network.facts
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
        judge_pending()
        processes.gather(None)
        if processes.is_main():
            _finish(
                chosen, predictor, inputs.studies, Progress(folder).gather(inputs.studies, model.description.absent)
            )


def _settings(chosen: Predicting, model: Facts) -> dict[str, object]:
    described = hashlib.sha256(model.described.encode()).hexdigest()[:16]
    return chosen.as_config() | {"model": described, "weights": model.weights_digest}


def _check_folder(chosen: Predicting, model: Facts) -> None:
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
    write_table(rows.slices_table(description.classes), folder / run.PREDICTIONS)
    write_tables(rows, description.classes, folder)
    followed = follow_up(rows, studies, Margins(description.rule.change_margin, chosen.change_margin), folder)
    for name, table in ((run.CHANGES, followed.changes_table()), (run.TRACKS, followed.tracks_table())):
        if table is None:
            (folder / name).unlink(missing_ok=True)
        else:
            write_table(table, folder / name)
    gallery, title = gallery_for(chosen, predictor), subtitle(description, chosen)
    report = write_prediction_report(folder, rows, followed, description, title, gallery, chosen.by)
    lines = [*closing_lines(rows, description, followed.changes), *followed.notes]
    logger.info("%s", "\n".join([*lines, f"Scans: {folder / run.SCANS}", f"Report: {report}"]))
