"""`evaluate`: scoring a checkpoint on a labelled set, and auditing that set against the training data."""

import logging
from dataclasses import replace
from pathlib import Path

import pandas as pd
from monai.engines import SupervisedEvaluator

from calfuse import processes
from calfuse.audit.fingerprints import Fingerprints
from calfuse.datasets import public
from calfuse.datasets.entries import Entry
from calfuse.datasets.loading import check_labelled_volume, check_some_read, load_slices
from calfuse.datasets.sources import find_labelled
from calfuse.datasets.studies import Study
from calfuse.errors import CalfuseError
from calfuse.export.answers import write_answer, write_tables
from calfuse.handlers.recorder import Recorder
from calfuse.inference.answering import answer_study
from calfuse.inference.description import Description
from calfuse.inference.model import Model
from calfuse.inference.picked import run_model, slice_rows
from calfuse.inference.predictor import Predictor
from calfuse.inference.tables import Rows, records, rows_by_entry
from calfuse.predictions import Predictions, with_unknown_type
from calfuse.report.cases import cases_section, write_pictures
from calfuse.report.evaluation import write_evaluation_report
from calfuse.report.methods import methods
from calfuse.report.page import REPORT
from calfuse.report.patient_sections import patient_sections
from calfuse.report.patients import froc, summarise_scans
from calfuse.report.summary import METRICS, Summary, headline, summarise, write_summary
from calfuse.report.wording import findings
from calfuse.runs import folder as run
from calfuse.runs.checkpoint import find_checkpoint
from calfuse.settings.records import Evaluating
from calfuse.transforms.shifts import simulated_changes
from calfuse.workflows.auditing import Seen, seen_in_training
from calfuse.workflows.inputs import Inputs, about_model, gallery_for, list_items, on_runtime, predictor_for, share_of
from calfuse.workflows.scoring import References, Scored, score_study, slice_labels

logger = logging.getLogger(__name__)

_OUTPUTS = (run.PREDICTIONS, run.SCANS, METRICS, REPORT)


def read_test_set(chosen: Evaluating, model: Model, bundle_root: Path) -> Inputs:
    run.check_unused(chosen.output_dir, _OUTPUTS)
    run.check_study_folders(chosen.output_dir)
    predictor = predictor_for(chosen, model)
    about, source = predictor.description, _source(chosen, predictor.description, bundle_root)
    absent = about.absent if about.absent in about.classes else None
    classes = with_unknown_type(about.classes, about.absent)
    split = chosen.split.replace("auto", "test")
    entries = find_labelled(
        source, split, chosen.class_map, classes, encoding=chosen.encoding, mask_labels=chosen.mask_labels
    )
    items = list_items(entries, chosen, about, source)
    for volume in (volume for item in items if isinstance(item, Study) for volume in item.volumes):
        check_labelled_volume(volume.entry, absent)
    picked = [item for item in items if isinstance(item, Entry)]
    only = len(picked) == len(items)
    slices = load_slices(
        picked, predictor.pipeline, chosen.cache_dir, masks=model.locates(), absent=absent, required=only
    )
    return Inputs(**vars(slices), items=items, picked=picked, predictor=predictor)


def evaluate(
    chosen: Evaluating,
    model: Model,
    slices: Inputs,
    evaluator: SupervisedEvaluator,
    recorder: Recorder,
    bundle_root: Path,
) -> None:
    # This comes first, so that a mistake in its settings costs no pass over the data.
    paths = {entry.path for entry in [*slices.picked, *(entry for study in slices.studies for entry in study.entries)]}
    seen = seen_in_training(chosen, paths, bundle_root) if processes.is_main() else None
    predictor = on_runtime(slices, chosen, evaluator)
    processes.gather(None)
    with run.claim(chosen.output_dir, _OUTPUTS):
        processes.gather(None)
        scored = _score_picked(slices, predictor, evaluator, recorder)
        own = {study.key: _score(study, chosen, predictor) for study in share_of(slices.studies)}
        studies = {key: one for part in processes.gather(own) for key, one in part.items()}
        if seen is not None:
            parts = [studies[one.key] if isinstance(one, Study) else scored.get(id(one)) for one in slices.items]
            _report(chosen, predictor, slices, [part for part in parts if part], seen, evaluator.state.metrics)


def _source(chosen: Evaluating, about: Description, bundle_root: Path) -> Path:
    if chosen.dataset_dir or chosen.split not in ("train", "validation", "test"):
        return chosen.dataset_dir or public.download(public.BT_MRI)
    source = find_checkpoint(chosen.checkpoint, bundle_root).parent / run.SPLIT
    if chosen.split not in about.counts or not source.exists():
        raise CalfuseError(
            f"The run has no {chosen.split} split to score, or its {run.SPLIT} is not beside the checkpoint. "
            "Train with --test_fraction 0.2, or pass --dataset_dir."
        )
    return source


def _score_picked(
    inputs: Inputs, predictor: Predictor, evaluator: SupervisedEvaluator, recorder: Recorder
) -> dict[int, Scored]:
    """By the identity of each slice's entry."""
    if not len(inputs):
        return {}
    if not set(inputs.table["label"]) <= set(predictor.description.classes):
        outputs = run_model(predictor, inputs)  # The engine's metrics have no class for a tumor of unknown type.
    else:
        evaluator.run()
        outputs = recorder.outputs
    return _one_part(inputs, slice_rows(predictor, inputs, outputs))


def _one_part(inputs: Inputs, table: pd.DataFrame) -> dict[int, Scored]:
    """Entries that follow each other in the input share a part, under the first of them."""
    place = {id(item): position for position, item in enumerate(inputs.items)}
    studies_before = [place[id(inputs.picked[entry])] - entry for entry in table["entry"]]
    images, parts = Fingerprints.of(inputs), {}
    for _, rows in table.groupby(studies_before):
        part = Rows.join(rows_by_entry(rows).values())
        parts[id(inputs.picked[rows["entry"].iloc[0]])] = Scored(
            part, [images.where(table.index.isin(rows.index))], [], []
        )
    return parts


def _score(study: Study, chosen: Evaluating, predictor: Predictor) -> Scored:
    references, about = References(), predictor.description
    answer = answer_study(study, predictor, chosen.series, references.read)
    rows = write_answer(answer, about.classes, chosen.output_dir)
    for case in answer.cases if chosen.show_images else ():
        write_pictures(case, chosen.output_dir, references.masks[case.volume])
    return score_study(answer.cases, rows, references, about.absent)


def _report(
    chosen: Evaluating, predictor: Predictor, inputs: Inputs, parts: list[Scored], seen: Seen, engine: dict[str, float]
) -> None:
    folder, about = chosen.output_dir, predictor.description
    rows = Rows.join([*(part.rows for part in parts), Rows(unreadable=records(inputs.unreadable))])
    if not rows.slices:
        check_some_read(pd.DataFrame(rows.unreadable))
        raise CalfuseError(f"Nothing can be scored: every series was passed over, as {rows.passed_over[0]['reason']}.")
    links = seen.audit(Fingerprints.join([images for part in parts for images in part.images]))
    every = rows.predictions(about.classes, links)
    every.write(folder / run.PREDICTIONS)
    write_tables(rows, about.classes, folder)

    predictions = every.scored(about.absent)
    summary = summarise(predictions, chosen.by, about.absent)
    summary |= {
        "unreadable": len(rows.unreadable),
        "engine": engine,
        "model": about.identity(),
        "audited": seen.searched,
    }
    scans = rows.scans_table(about.classes).dropna(subset="prediction")
    if len(scans):
        summary["by_scan"] = summarise_scans(scans, about.classes, about.absent, chosen.by)
        found_at, false_at = ([p for part in parts for p in getattr(part, name)] for name in ("found_at", "false_at"))
        summary["by_scan"] |= froc(scans, found_at, false_at)
    if chosen.shift:
        summary["simulated_shift"] = _under_shift(chosen, predictor, inputs, predictions)
    write_summary(summary, folder)
    if engine:
        logger.info(", ".join(f"{name} {value:.4f}" for name, value in engine.items()))
    logger.info("%s", "\n".join(findings(predictions, summary)))
    gallery, of_scans = gallery_for(chosen, predictor), replace(rows, slices=[])
    page = write_evaluation_report(
        folder,
        predictions,
        summary,
        about_model(about, chosen),
        gallery,
        pd.DataFrame(rows.unreadable),
        about.note,
        methods(summary, about),
        [*patient_sections(scans, summary), cases_section(of_scans, about, folder, gallery)],
    )
    logger.info("Report: %s", page)


def _under_shift(chosen: Evaluating, predictor: Predictor, inputs: Inputs, plain: Predictions) -> list[Summary]:
    about, table = predictor.description, []
    for change, strength, alter in simulated_changes():
        if strength == 1:
            table.append({"change": change, "strength": 0, **headline(plain)})
        changed = replace(predictor, change=alter)
        parts = [slice_rows(changed, inputs, run_model(changed, inputs))] if len(inputs) else []
        for study in inputs.studies:
            references = References()
            for case in answer_study(study, changed, chosen.series, references.read).cases:
                labels = slice_labels(case.scan, references.masks[case.volume], case.volume.entry.label, about.absent)
                parts.append(case.finding.slices.assign(label=labels))
        scores = headline(Predictions.of(pd.concat(parts, ignore_index=True), about.classes).scored(about.absent))
        logger.info("Simulated %s, strength %d: accuracy %.4f", change, strength, scores["accuracy"])
        table.append({"change": change, "strength": strength, **scores})
    return table
