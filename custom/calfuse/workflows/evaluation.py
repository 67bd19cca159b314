"""`evaluate`: scoring a checkpoint on a labelled set, and auditing that set against the training data."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from ignite.engine import Events
from monai.engines import SupervisedEvaluator
from torch import Tensor

from calfuse import processes
from calfuse.audit.fingerprints import Fingerprints
from calfuse.catalog import public
from calfuse.catalog.sources import find_labelled
from calfuse.catalog.studies import Study
from calfuse.catalog.unreadable import check_some_read
from calfuse.checkpoints import find_checkpoint
from calfuse.datasets.loading import check_labelled
from calfuse.errors import CalfuseError
from calfuse.export.answers import write_tables
from calfuse.inference.description import Description
from calfuse.inference.model import Model
from calfuse.inference.predictor import Predictor
from calfuse.inference.studies import answer_all
from calfuse.report.cases import cases_section
from calfuse.report.evaluation import write_evaluation_report
from calfuse.report.methods import methods
from calfuse.report.page import REPORT
from calfuse.report.patient_sections import patient_sections
from calfuse.report.patients import froc, summarise_scans
from calfuse.report.sizes import sizes_section, smallest_found, summarise_sizes
from calfuse.report.summary import METRICS, Summary, headline, summarise, write_summary
from calfuse.report.wording import findings
from calfuse.results import folder as run
from calfuse.results.predictions import Predictions, with_unknown_type
from calfuse.results.rows import Rows
from calfuse.scoring.cases import with_scores
from calfuse.settings.records import Evaluating
from calfuse.transforms.shifts import simulated_changes
from calfuse.workflows.auditing import Seen, seen_in_training
from calfuse.workflows.loop import Inputs, checked_studies, gallery_for, subtitle

logger = logging.getLogger(__name__)

_OUTPUTS = (run.PREDICTIONS, run.SCANS, METRICS, REPORT)


def read_test_set(chosen: Evaluating, model: Model, bundle_root: Path) -> Inputs:
    run.check_unused(chosen.output_dir, _OUTPUTS)
    run.check_study_folders(chosen.output_dir)
    description = model.describe()
    source, split = _source(chosen, description, bundle_root), chosen.split.replace("auto", "test")
    classes = with_unknown_type(description.classes, description.absent)
    entries = find_labelled(
        source, split, chosen.class_map, classes, encoding=chosen.encoding, mask_labels=chosen.mask_labels
    )
    studies = checked_studies(entries, chosen, description, source)
    check_labelled(studies, description.absent if description.absent in description.classes else None)
    return Inputs(studies, studies)


def evaluate(
    chosen: Evaluating, inputs: Inputs, predictor: Predictor, evaluator: SupervisedEvaluator, bundle_root: Path
) -> None:
    # This comes first, so that a mistake in its settings costs no pass over the data.
    paths = {one.entry.path for study in inputs.studies for one in study.acquisitions}
    seen = seen_in_training(chosen, paths, bundle_root) if processes.is_main() else None
    own: dict[str, tuple[Rows, list[Fingerprints]]] = {}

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
            rows = Rows.join(scored[study.key][0] for study in inputs.studies)
            images = [part for study in inputs.studies for part in scored[study.key][1]]
            _report(chosen, predictor, inputs.studies, rows, images, seen, evaluator.state.metrics)


def _source(chosen: Evaluating, description: Description, bundle_root: Path) -> Path:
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
    chosen: Evaluating,
    predictor: Predictor,
    studies: Sequence[Study],
    rows: Rows,
    images: list[Fingerprints],
    seen: Seen,
    engine: dict[str, float],
) -> None:
    folder, description = chosen.output_dir, predictor.description
    if not rows.slices:
        check_some_read(rows.unreadable)
        raise CalfuseError(f"Nothing can be scored: every series was passed over, as {rows.passed_over[0]['reason']}.")
    links = seen.audit(Fingerprints.join(images))
    every = Predictions(rows.slices_table(description.classes, links), description.classes)
    every.write(folder / run.PREDICTIONS)
    write_tables(rows, description.classes, folder)

    predictions, whole = every.scored(description.absent), rows.whole_scans
    if not (len(predictions.table) and set(every.table["label"]) <= set(description.classes)):
        engine = {}  # Its metrics have no class for a tumor of unknown type.
    summary: Summary = summarise(predictions, chosen.by, description.absent) if len(predictions.table) else {"n": 0}
    summary |= {
        "estimated": sum(row["estimated"] and not row["left_out"] for row in rows.slices),
        "unreadable": len(rows.unreadable),
        "engine": engine,
        "model": description.identity(),
        "audited": seen.searched,
    }
    scans = whole.scans_table(description.classes)
    if len(scans):
        summary["by_scan"] = summarise_scans(scans, description.classes, description.absent, chosen.by)
        found_at, false_at = (
            [p for row in whole.scans for p in row.get(name, [])] for name in ("_found_at", "_false_at")
        )
        summary["by_scan"] |= froc(scans, found_at, false_at)
    if chosen.shrink:
        summary["shrunk"] = summarise_sizes(pd.DataFrame(rows.shrunk), description.absent) if rows.shrunk else []
        summary["smallest_found"] = smallest_found(summary["shrunk"])
    if chosen.shift and summary["n"]:
        summary["simulated_shift"] = _under_shift(chosen, predictor, studies, predictions)
    write_summary(summary, folder)
    shown = predictions if summary["n"] else every
    logger.info("%s", "\n".join(findings(shown, summary)))
    if engine:
        logger.info(", ".join(f"{name} {value:.4f}" for name, value in engine.items()))
    outlined = [one for study in studies for one in study.acquisitions if one.entry.masks]
    gallery = gallery_for(chosen, predictor, outlined)
    page = write_evaluation_report(
        folder,
        shown,
        summary,
        subtitle(description, chosen),
        gallery,
        pd.DataFrame(rows.unreadable),
        description.note,
        methods(summary, description, {one.entry.mask_labels for one in outlined}),
        [
            *patient_sections(scans, summary),
            sizes_section(summary.get("shrunk")),
            cases_section(whole, description, folder, gallery),
        ],
    )
    logger.info("Report: %s", page)


def _under_shift(
    chosen: Evaluating, predictor: Predictor, studies: Sequence[Study], plain: Predictions
) -> list[Summary]:
    description, table = predictor.description, []
    for change, strength, alter in simulated_changes():
        if strength == 1:
            table.append({"change": change, "strength": 0, **headline(plain)})
        answers = answer_all(
            studies, replace(predictor, change=_on_array(alter), atlas=None), chosen.series, references=True
        )
        rows = Rows.join(with_scores(Rows.of(answer), answer.cases, description.absent) for answer in answers)
        changed = Predictions(rows.slices_table(description.classes), description.classes)
        scores = headline(changed.scored(description.absent))
        logger.info("Simulated %s, strength %d: accuracy %.4f", change, strength, scores["accuracy"])
        table.append({"change": change, "strength": strength, **scores})
    return table


def _on_array(alter: Callable[[Tensor], Tensor]) -> Callable[[np.ndarray], np.ndarray]:
    return lambda square: np.asarray(alter(torch.from_numpy(square)[None])[0])
