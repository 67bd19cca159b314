"""`evaluate`: scoring a checkpoint on a labelled set, and auditing that set against the training data."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from ignite.engine import Events
from monai.engines import SupervisedEvaluator

from calfuse import processes
from calfuse.datasets.slices import check_labelled
from calfuse.errors import CalfuseError
from calfuse.evaluation.audit.fingerprints import Fingerprints
from calfuse.evaluation.audit.links import TrainingImages, reference_fingerprints
from calfuse.evaluation.predictions import Predictions, with_unknown_type
from calfuse.evaluation.summary import METRICS, Summary, headline
from calfuse.inference.description import Description
from calfuse.inference.model import Model
from calfuse.locations import find_checkpoint, find_checkpoints
from calfuse.report.evaluation import write_evaluation_report
from calfuse.report.methods import methods
from calfuse.report.page import REPORT
from calfuse.report.pictures import unreadable_section
from calfuse.runs import folder as run
from calfuse.runs.checkpoint import read_description
from calfuse.runs.lineage import stored_fingerprints, stored_patients
from calfuse.scans.catalog import public
from calfuse.scans.catalog.sources import check_some_read, find_labelled
from calfuse.scans.catalog.studies import Study
from calfuse.settings.records import EvaluateSettings
from calfuse.studies.pages.cases import cases_section
from calfuse.studies.pages.scan_conclusions import scan_findings, verdict_methods
from calfuse.studies.pages.scans import patient_sections, sizes_section, smallest_found
from calfuse.studies.pages.viewer_files import MarkedGallery
from calfuse.studies.results.records import Results
from calfuse.studies.results.tables import predictions_table, scans_table, write_tables
from calfuse.studies.scoring.scan_scores import with_scores
from calfuse.studies.scoring.scan_summary import summarise_results
from calfuse.studies.scoring.shrinking import summarise_sizes
from calfuse.studies.verdicts.rule import ScanPredictor
from calfuse.studies.verdicts.study_loop import judge_studies
from calfuse.transforms.shifts import simulated_changes
from calfuse.workflows.studies import Inputs, checked_studies, page_for

logger = logging.getLogger(__name__)

_OUTPUTS = (run.PREDICTIONS, run.SCANS, METRICS, REPORT)


def read_test_set(chosen: EvaluateSettings, model: Model, bundle_root: Path) -> Inputs:
    run.check_unused(chosen.output_dir, _OUTPUTS)
    run.check_study_folders(chosen.output_dir)
    description = model.describe()
    source, split = _source(chosen, description, bundle_root), chosen.split.replace("auto", "test")
    classes = with_unknown_type(description.classes, description.absent)
    entries = find_labelled(source, split, classes=classes, **chosen.reading)
    studies = checked_studies(entries, chosen, description, source)
    check_labelled(studies, description.absent if description.absent in description.classes else None)
    return Inputs(studies, studies)


def evaluate(
    chosen: EvaluateSettings,
    inputs: Inputs,
    predictor: ScanPredictor,
    evaluator: SupervisedEvaluator,
    bundle_root: Path,
) -> None:
    # This comes first, so that a mistake in its settings costs no pass over the data.
    paths = {one.entry.path for study in inputs.studies for one in study.acquisitions}
    seen = training_images(chosen, paths, bundle_root) if processes.is_main() else None
    own: dict[str, tuple[Results, list[Fingerprints]]] = {}

    def collect() -> None:
        output: Any = evaluator.state.output
        own.update({study.key: (rows, output["images"].get(study, [])) for study, rows in output["rows"].items()})

    processes.gather(None)
    with run.claim(chosen.output_dir, _OUTPUTS):
        processes.gather(None)
        evaluator.add_event_handler(Events.ITERATION_COMPLETED, collect)
        evaluator.run()
        scored = {key: one for part in processes.gather(own) for key, one in part.items()}
        if seen is not None:
            rows = Results.join(scored[study.key][0] for study in inputs.studies)
            images = [part for study in inputs.studies for part in scored[study.key][1]]
            _report(chosen, predictor, inputs.studies, rows, images, seen, evaluator.state.metrics)


def _source(chosen: EvaluateSettings, description: Description, bundle_root: Path) -> Path:
    if chosen.dataset_dir or chosen.split not in ("train", "validation", "test"):
        return chosen.dataset_dir or public.download(public.BT_MRI)
    source = find_checkpoint(chosen.checkpoint, bundle_root).parent / run.SPLIT
    if chosen.split not in description.counts or not source.exists():
        raise CalfuseError(
            f"The run has no {chosen.split} split to score, or its {run.SPLIT} is not beside the checkpoint. "
            "Train with --test_fraction 0.2, or pass --dataset_dir."
        )
    return source


def _report(
    chosen: EvaluateSettings,
    predictor: ScanPredictor,
    studies: Sequence[Study],
    results: Results,
    images: list[Fingerprints],
    seen: TrainingImages,
    engine: dict[str, float],
) -> None:
    folder, description = chosen.output_dir, predictor.description
    if not results.slices:
        check_some_read(results.problems)
        raise CalfuseError(f"Nothing can be scored: every series was passed over, as {results.passed_over[0].reason}.")
    links = seen.audit(Fingerprints.join(images))
    every = Predictions(predictions_table(results, description.classes, links), description.classes)
    every.write(folder / run.PREDICTIONS)
    write_tables(results, description.classes, folder)
    predictions = every.scored(description.absent)
    if not (len(predictions.table) and set(every.table["label"]) <= set(description.classes)):
        engine = {}  # Its metrics have no class for a tumor of unknown type.
    summary = summarise_results(results, predictions, description, chosen.by)
    summary |= {"engine": engine, "audited": seen.searched, "model": predictor.network.info.weights_digest}
    scans = scans_table(results.volumes, description.classes)
    if chosen.shrink:
        summary["shrunk"] = summarise_sizes(pd.DataFrame(results.shrunk), description.absent) if results.shrunk else []
        summary["smallest_found"] = smallest_found(summary["shrunk"])
    if chosen.shift and summary["n"]:
        summary["simulated_shift"] = _under_shift(chosen, predictor, studies, predictions)
    shown = predictions if summary["n"] else every
    by_scan = scan_findings(summary["by_scan"]) if results.volumes else []
    acquisitions = [one for study in studies for one in study.acquisitions]
    labels = {one.entry.mask_labels for one in acquisitions if one.entry.masks}
    page = page_for(chosen, predictor)
    if isinstance(page.gallery, MarkedGallery):
        outlines = {(scan.path, scan.series): folder / scan.mask for scan in results.volumes if scan.mask}
        page = replace(page, gallery=replace(page.gallery, acquisitions=acquisitions, outlines=outlines))
    if engine:
        page = replace(page, closing=[", ".join(f"{name} {value:.4f}" for name, value in engine.items())])
    first = [*patient_sections(scans, summary), sizes_section(summary.get("shrunk"))]
    first.append(cases_section(page, results.volumes, description))
    last = [unreadable_section(pd.DataFrame(results.unreadable), chosen.show_images)]
    of_scans = verdict_methods(summary["by_scan"], description, labels) if by_scan else ()
    write_evaluation_report(page, shown, summary, methods(summary, description, of_scans), first, last, by_scan)


def _under_shift(
    chosen: EvaluateSettings, predictor: ScanPredictor, studies: Sequence[Study], plain: Predictions
) -> list[Summary]:
    description, table = predictor.description, []
    for change, strength, alter in simulated_changes():
        if strength == 1:
            table.append({"change": change, "strength": 0, **headline(plain)})
        answers = judge_studies(studies, replace(predictor, change=alter, atlas=None), chosen.series, references=True)
        rows = Results.join(with_scores(Results.of(answer), answer.cases, description.absent) for answer in answers)
        changed = Predictions(predictions_table(rows, description.classes), description.classes)
        scores = headline(changed.scored(description.absent))
        logger.info("Simulated %s, strength %d: accuracy %.4f", change, strength, scores["accuracy"])
        table.append({"change": change, "strength": strength, **scores})
    return table


def training_images(chosen: EvaluateSettings, evaluated: Collection[Path], bundle_root: Path) -> TrainingImages:
    paths = find_checkpoints(chosen.checkpoint, bundle_root)
    stored = [stored_fingerprints(path, read_description(path)) for path in paths]
    parts, searched = [seen for seen, _ in stored if seen], ""
    if chosen.reference_dir:
        source, split = chosen.reference_dir, chosen.reference_split
        reference, searched = reference_fingerprints(source, split, chosen.encoding, evaluated)
        parts.append(reference)
    complete = bool(chosen.reference_dir) or all(whole for _, whole in stored)
    listed = [stored_patients(path) for path, (_, whole) in zip(paths, stored, strict=True) if not whole]
    patients = set() if complete or not all(listed) else {patient for one in listed for patient in one}
    if patients:
        searched = "The audit knew this model's training patients, and not its images. --reference_dir adds those."
    elif not complete:
        logger.warning("Not all of this model's fingerprints are beside it. Pass --reference_dir to audit for overlap.")
    return TrainingImages(Fingerprints.join(parts) if parts else None, complete, searched, patients)
