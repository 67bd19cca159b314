"""`evaluate`: scoring a checkpoint on a labelled set, and auditing that set against the training data."""

import logging
from pathlib import Path

import pandas as pd
from monai.engines import SupervisedEvaluator

from calfuse import processes
from calfuse.audit.fingerprints import Fingerprints
from calfuse.audit.links import find_groups, link_to, name_nearest
from calfuse.datasets import public
from calfuse.datasets.slices import SliceSet, load_slices
from calfuse.datasets.sources import find_labelled
from calfuse.errors import CalfuseError
from calfuse.handlers import Recorder
from calfuse.inference.maps import peak_in_mask
from calfuse.inference.model import Model
from calfuse.inference.predictor import run_model, tabulate
from calfuse.predictions import Predictions
from calfuse.report.evaluation import write_evaluation_report
from calfuse.report.page import REPORT
from calfuse.report.summary import METRICS, Summary, headline, summarise, write_summary
from calfuse.report.wording import findings
from calfuse.runs import folder as run
from calfuse.runs.checkpoint import find_checkpoint
from calfuse.settings.chosen import Chosen
from calfuse.transforms.shifts import simulated_changes
from calfuse.workflows.auditing import read_fingerprints
from calfuse.workflows.prediction import about_model, gallery_for

logger = logging.getLogger(__name__)


def read_test_set(chosen: Chosen, model: Model, bundle_root: Path) -> SliceSet:
    run.check_unused(chosen["output_dir"], (run.PREDICTIONS, METRICS, REPORT))
    source, split, description = chosen["dataset_dir"], chosen["split"], model.describe()
    if source is None and split in ("train", "validation", "test"):
        source = find_checkpoint(chosen["checkpoint"], bundle_root).parent / run.SPLIT
        if split not in description.counts or not source.exists():
            raise CalfuseError(
                f"The run has no {split} split to score, or its {run.SPLIT} is not beside the checkpoint. "
                "Train with --test_fraction 0.2, or pass --dataset_dir."
            )
    source = source or public.download(public.BT_MRI)
    entries = find_labelled(source, "test" if split == "auto" else split, chosen["class_map"], description.classes)
    absent = description.absent if description.absent in description.classes else None
    return load_slices(entries, model.pipeline(), chosen["cache_dir"], masks=model.locates(), absent=absent)


def evaluate(
    chosen: Chosen,
    model: Model,
    slices: SliceSet,
    evaluator: SupervisedEvaluator,
    recorder: Recorder,
    bundle_root: Path,
) -> None:
    # The audit comes first, so that a mistake in its settings costs no pass over the data.
    audit = _audit(chosen, model, slices, bundle_root) if processes.is_main() else None
    evaluator.run()
    if audit is None:
        return
    folder = chosen["output_dir"]
    rows = slices.rows().assign(**audit, peak_in_mask=peak_in_mask(slices, recorder.outputs))
    predictions = tabulate(model, rows, recorder.outputs)
    predictions.write(folder / run.PREDICTIONS)
    run.write_unreadable(slices.unreadable, folder)
    summary = summarise(predictions) | {"unreadable": len(slices.unreadable), "engine": evaluator.state.metrics}
    summary["model"] = model.describe().identity()
    if chosen["shift"]:
        summary["simulated_shift"] = _under_shift(model, slices, predictions, chosen["precision"])
    write_summary(summary, folder)
    logger.info(", ".join(f"{name} {value:.4f}" for name, value in evaluator.state.metrics.items()))
    logger.info("\n".join(findings(predictions, summary)))
    gallery = gallery_for(chosen, model, slices, predictions, recorder.outputs)
    about, note = about_model(model, chosen), model.describe().note
    logger.info(
        "Report: %s", write_evaluation_report(folder, predictions, summary, about, gallery, slices.unreadable, note)
    )


def _audit(chosen: Chosen, model: Model, slices: SliceSet, bundle_root: Path) -> pd.DataFrame:
    images = Fingerprints.of(slices)
    seen = _training_images(chosen, model, bundle_root)
    links = name_nearest(link_to(images, seen), seen) if seen else pd.DataFrame({"link": ["unknown"] * len(slices)})
    return links.assign(group=find_groups(images))


def _training_images(chosen: Chosen, model: Model, bundle_root: Path) -> Fingerprints | None:
    if chosen["reference_dir"]:
        return read_fingerprints(chosen["reference_dir"], "train", None)[0]
    path = find_checkpoint(chosen["checkpoint"], bundle_root).parent / run.FINGERPRINTS
    stored = Fingerprints.load(path) if path.exists() else None
    if stored and run.split_digest(stored.table) == model.describe().split_digest:
        return stored.where(stored.table["split"] != "test")
    logger.warning("This run's fingerprints are not beside the checkpoint. Pass --reference_dir to audit for overlap.")
    return None


def _under_shift(model: Model, slices: SliceSet, predictions: Predictions, precision: str) -> list[Summary]:
    rows = []
    for change, strength, alter in simulated_changes():
        if strength == 1:
            rows.append({"change": change, "strength": 0, **headline(predictions)})
        scores = headline(tabulate(model, slices.table, run_model(model, slices, alter, precision)))
        logger.info("Simulated %s, strength %d: accuracy %.4f", change, strength, scores["accuracy"])
        rows.append({"change": change, "strength": strength, **scores})
    return rows
