"""`evaluate`: scoring a checkpoint on a labelled set, and auditing that set against the training data."""

import logging
from pathlib import Path

import pandas as pd
from monai.engines import SupervisedEvaluator

from calfuse import processes
from calfuse.audit.fingerprints import Fingerprints
from calfuse.audit.links import find_groups, link_to, name_nearest
from calfuse.calibration.sets import check_coverage
from calfuse.datasets import public
from calfuse.datasets.slices import SliceSet, load_slices
from calfuse.datasets.sources import find_labelled
from calfuse.errors import CalfuseError
from calfuse.export.outlines import write_judgement
from calfuse.handlers import Recorder
from calfuse.inference.maps import peak_in_mask, score_case
from calfuse.inference.model import Model
from calfuse.inference.predictor import run_model, tabulate
from calfuse.inference.runtime import with_runtime
from calfuse.inference.scans import judge_scans
from calfuse.predictions import Predictions
from calfuse.report.evaluation import write_evaluation_report
from calfuse.report.methods import methods
from calfuse.report.page import REPORT
from calfuse.report.summary import METRICS, Summary, check_column, headline, summarise, summarise_scans, write_summary
from calfuse.report.wording import findings
from calfuse.runs import folder as run
from calfuse.runs.checkpoint import find_checkpoint, find_checkpoints, read_description
from calfuse.runs.lineage import seen_by
from calfuse.settings.chosen import Chosen
from calfuse.transforms.shifts import simulated_changes
from calfuse.workflows.auditing import read_fingerprints
from calfuse.workflows.prediction import about_model, gallery_for

logger = logging.getLogger(__name__)

_OUTPUTS = (run.PREDICTIONS, run.SCANS, METRICS, REPORT)


def read_test_set(chosen: Chosen, model: Model, bundle_root: Path) -> SliceSet:
    run.check_unused(chosen["output_dir"], _OUTPUTS)
    source, split, description = chosen["dataset_dir"], chosen["split"], model.describe()
    if source is None and split in ("train", "validation", "test"):
        source = find_checkpoint(chosen["checkpoint"], bundle_root).parent / run.SPLIT
        if split not in description.counts or not source.exists():
            raise CalfuseError(
                f"The run has no {split} split to score, or its {run.SPLIT} is not beside the checkpoint. "
                "Train with --test_fraction 0.2, or pass --dataset_dir."
            )
    source = source or public.download(public.BT_MRI)
    entries = find_labelled(
        source,
        "test" if split == "auto" else split,
        chosen["class_map"],
        description.classes,
        encoding=chosen["encoding"],
    )
    check_column(chosen["by"], (dict(entry.extra) for entry in entries))
    if chosen["coverage"]:
        check_coverage(description.set_scores, chosen["coverage"])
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
    audit = _audit(chosen, slices, bundle_root) if processes.is_main() else None
    evaluator.network = with_runtime(evaluator.network, chosen["runtime"], chosen["precision"], len(slices))
    evaluator.run()
    if audit is None:
        return
    folder, description, outputs = chosen["output_dir"], model.describe(), recorder.outputs
    predictions = tabulate(
        model, slices, outputs, None, chosen["coverage"], **audit, peak_in_mask=peak_in_mask(slices, outputs)
    )
    judgement = judge_scans(description, slices, predictions, outputs, str(chosen["series"]))
    for case in judgement.cases:
        case.answer.update(score_case(case, description.absent))
    with run.claim(folder, _OUTPUTS):
        write_judgement(judgement, folder)
        run.write_unreadable(slices.unreadable, folder)
        summary = summarise(predictions, chosen["by"] and str(chosen["by"]), description.absent)
        summary |= {
            "unreadable": len(slices.unreadable),
            "engine": evaluator.state.metrics,
            "model": description.identity(),
        }
        if judgement.cases:
            summary["by_scan"] = summarise_scans(judgement.table().dropna(subset="prediction"), description.absent)
        if chosen["shift"]:
            summary["simulated_shift"] = _under_shift(model, slices, predictions, chosen["precision"])
        write_summary(summary, folder)
        logger.info(", ".join(f"{name} {value:.4f}" for name, value in evaluator.state.metrics.items()))
        logger.info("%s", "\n".join(findings(predictions, summary)))
        gallery, about = gallery_for(chosen, model, slices, predictions, outputs), about_model(model, chosen)
        page = write_evaluation_report(
            folder,
            predictions,
            summary,
            about,
            gallery,
            slices.unreadable,
            description.note,
            methods(summary, description),
        )
    logger.info("Report: %s", page)


def _audit(chosen: Chosen, slices: SliceSet, bundle_root: Path) -> pd.DataFrame:
    images = Fingerprints.of(slices)
    seen, complete = _training_images(chosen, bundle_root)
    links = name_nearest(link_to(images, seen), seen) if seen else pd.DataFrame({"link": ["unknown"] * len(slices)})
    if not complete:
        logger.warning("Not all of this model's fingerprints are beside it. Pass --reference_dir to audit for overlap.")
        links["link"] = links["link"].replace("none", "unknown")
    return links.assign(group=find_groups(images))


def _training_images(chosen: Chosen, bundle_root: Path) -> tuple[Fingerprints | None, bool]:
    """What the model has seen, as far as that is at hand, and whether it is all."""
    stored = [seen_by(path, read_description(path)) for path in find_checkpoints(chosen["checkpoint"], bundle_root)]
    parts = [seen for seen, _ in stored if seen]
    if chosen["reference_dir"]:
        parts.append(read_fingerprints(chosen["reference_dir"], "train", None, chosen["encoding"])[0])
    return Fingerprints.join(parts) if parts else None, bool(chosen["reference_dir"]) or all(
        whole for _, whole in stored
    )


def _under_shift(model: Model, slices: SliceSet, predictions: Predictions, precision: str) -> list[Summary]:
    rows = []
    for change, strength, alter in simulated_changes():
        if strength == 1:
            rows.append({"change": change, "strength": 0, **headline(predictions)})
        scores = headline(tabulate(model, slices, run_model(model, slices, alter, precision)))
        logger.info("Simulated %s, strength %d: accuracy %.4f", change, strength, scores["accuracy"])
        rows.append({"change": change, "strength": strength, **scores})
    return rows
