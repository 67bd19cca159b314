"""`calibrate`: a checkpoint's calibration, fitted again on a labelled sample from a new site."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from calfuse.audit.fingerprints import Fingerprints
from calfuse.audit.links import find_groups, link_to
from calfuse.calibration.deferral import fit_deferral
from calfuse.calibration.fitting import Sample, cross_fitted, fit_calibration
from calfuse.calibration.types import UNNAMED
from calfuse.catalog.choosing import check_wanted
from calfuse.catalog.columns import is_answer
from calfuse.catalog.sources import find_labelled
from calfuse.catalog.studies import Study, find_studies
from calfuse.catalog.unreadable import check_some_read
from calfuse.checkpoints import find_checkpoint
from calfuse.datasets.answers import sample_of
from calfuse.datasets.loading import check_labelled
from calfuse.errors import CalfuseError
from calfuse.inference.model import Model
from calfuse.inference.predictor import Predictor
from calfuse.inference.rule import Rule
from calfuse.report.page import REPORT
from calfuse.report.site import write_calibration_report
from calfuse.report.summary import METRICS
from calfuse.results import folder as run
from calfuse.results.predictions import Predictions
from calfuse.results.rows import Rows
from calfuse.runs import lineage
from calfuse.runs.checkpoint import load_model, save_model
from calfuse.scoring.cases import fingerprints, with_scores
from calfuse.scoring.rule_fitting import FEWEST_OF_EACH
from calfuse.settings.records import Calibrating
from calfuse.tables import write_table
from calfuse.workflows.fitting import answers_of, predictor_for, read_volumes, with_fitted_rule, with_fitted_types

logger = logging.getLogger(__name__)

_FEWEST_PATIENTS = 3


@dataclass(frozen=True)
class _BySlice:
    """The sample, and its answers before and, cross-fitted, after."""

    images: Fingerprints
    unreadable: pd.DataFrame
    before: Predictions
    after: Predictions


def calibrate(chosen: Calibrating, bundle_root: Path) -> None:
    folder, outputs = chosen.output_dir, (run.BEST, run.PREDICTIONS, run.SCANS, METRICS, REPORT)
    run.check_unused(folder, outputs)
    checkpoint = find_checkpoint(chosen.checkpoint, bundle_root)
    parent = load_model(checkpoint, trust_code=chosen.trust_code)
    description = parent.describe()
    if chosen.scans_only and chosen.types_only:
        raise CalfuseError("Choose one of scans_only and types_only.")
    if chosen.dataset_dir is None:
        raise CalfuseError("Nothing to calibrate on. Pass --dataset_dir with labelled scans or slices from your site.")
    split = chosen.split.replace("auto", "validation")
    entries = find_labelled(
        chosen.dataset_dir,
        split,
        chosen.class_map,
        [*description.classes, UNNAMED] if chosen.types_only else description.classes,
        encoding=chosen.encoding,
        mask_labels=chosen.mask_labels,
    )
    target = description.recipe.get("target_error", 0.01) if chosen.target_error is None else chosen.target_error
    studies = find_studies(entries)
    check_wanted(studies, chosen.series)
    model, by_slice, by_scan, by_type = parent, None, None, None
    if chosen.types_only:
        model, by_type = with_fitted_types(studies, parent, chosen, target)
    else:
        check_labelled(studies, description.absent if description.absent in description.classes else None)
        if not chosen.scans_only:
            model, by_slice = _fit_slices(chosen, studies, parent, checkpoint, target)
        model, by_scan = _fit_scans(chosen, [study for study in studies if not study.is_slice], model, target)

    with run.claim(folder, outputs):
        if by_slice:
            by_slice.images.save(folder / run.FINGERPRINTS)
            lineage.pass_on_fingerprints(checkpoint, parent, folder)
            by_slice.after.write(folder / run.PREDICTIONS)
            run.write_unreadable(by_slice.unreadable, folder)
        else:
            lineage.copy_fingerprints(checkpoint, folder)
        save_model(model, folder / run.BEST, description.recipe.get("half_precision", False))
        for table in (table for table in (by_scan, by_type) if table is not None):
            write_table(table, folder / run.SCANS)
        tables = (by_slice.before, by_slice.after) if by_slice else None
        sentences, page = write_calibration_report(folder, tables, by_scan, model.describe(), by_type)
    logger.info("%s\nModel: %s\nReport: %s", "\n".join(sentences), folder / run.BEST, page)


def _fit_scans(
    chosen: Calibrating, studies: list[Study], model: Model, target: float
) -> tuple[Model, pd.DataFrame | None]:
    volumes = read_volumes(studies, model, chosen)
    tumors = sum(one.label != model.describe().absent for one in volumes)
    if min(tumors, len(volumes) - tumors) >= FEWEST_OF_EACH:
        return with_fitted_rule(model, volumes, target)
    problem = (
        f"The rule for scans needs {FEWEST_OF_EACH} whole volumes with a tumor and {FEWEST_OF_EACH} without, and the "
        f"sample has {tumors} and {len(volumes) - tumors}."
    )
    if chosen.scans_only:
        raise CalfuseError(problem)
    if studies:
        logger.warning("Warning: %s It stays as it was.", problem)
    return model, None


def _fit_slices(
    chosen: Calibrating, studies: list[Study], parent: Model, checkpoint: Path, target: float
) -> tuple[Model, _BySlice]:
    description = parent.describe().with_own_rule()
    # Every slice as it was acquired, at a temperature of 1.
    raw = parent.described_as(replace(description, temperature=1.0, class_shifts=[], rule=Rule()))
    table, images, features, unreadable = _read_sample(studies, predictor_for(raw, chosen), chosen)
    description = replace(description, kinds=lineage.kinds_of(images.table, description.absent, parent))
    logits = Predictions.of(table, description.classes).probabilities.clamp(min=1e-300).log().float()
    sample = sample_of(images.table, {"logits": logits, "features": features}, description)
    sample = replace(sample, start=(description.temperature, description.class_shifts))

    seen, complete = lineage.seen_by(checkpoint, description)
    site = {"target_error": target, "site_patients": len(sample.groups.unique()), "ancestry_known": complete}
    counts = table["label"].value_counts().reindex(description.classes, fill_value=0).to_dict()
    described = replace(
        description,
        recipe=description.recipe | site,
        counts=description.counts | {"validation": counts},
        split_digest=run.split_digest(images.table),
    )
    model = lineage.calibrated_model(parent.network, described, fit_calibration(sample, "priors", target), parent)

    rows = table.drop(columns=[name for name in table if is_answer(name)]).astype({"slice": "Int64", "frame": "Int64"})
    rows = rows.assign(group=images.table["group"], link=link_to(images, seen)["link"] if seen else "unknown")
    before = Predictions.build(rows, parent.calibrate(logits).double().softmax(1), description.classes, list(rows))
    probabilities = cross_fitted(sample)
    rows = rows.assign(defer=_deferred(sample, probabilities, target))
    return model, _BySlice(
        images, unreadable, before, Predictions.build(rows, probabilities, description.classes, list(rows))
    )


def _read_sample(
    studies: list[Study], predictor: Predictor, chosen: Calibrating
) -> tuple[pd.DataFrame, Fingerprints, Tensor, pd.DataFrame]:
    """The slices that show a head: their rows, fingerprints and features. And the files that could not be read."""
    parts, prints, features = [], [], []
    for answer in answers_of(studies, predictor, chosen.series):
        parts.append(with_scores(Rows.of(answer), answer.cases, predictor.description.absent))
        for case in answer.cases:
            own = fingerprints(case)
            prints.append(replace(own, table=own.table.assign(kind=case.scan.metadata.kind)))
            features.append(case.finding.inference.features)
    rows = Rows.join(parts)
    if not rows.slices:
        check_some_read(rows.unreadable)
        raise CalfuseError("Nothing to calibrate on: every series was passed over. `calfuse list` says why.")
    shown = np.array([not row["left_out"] for row in rows.slices])
    table, images = pd.DataFrame(rows.slices)[shown].reset_index(drop=True), Fingerprints.join(prints).where(shown)
    groups = find_groups(images)
    if (patients := len(set(groups))) < _FEWEST_PATIENTS:
        raise CalfuseError(
            f"The sample is too small: it needs {_FEWEST_PATIENTS} patients at the least, and has {patients}."
        )
    if table["label"].nunique() < 2:
        raise CalfuseError(
            f"Every slice is {table['label'][0]}, so calibration would only learn to say so. Add another class."
        )
    images = replace(images, table=images.table.assign(label=table["label"], group=groups, split="validation"))
    return table, images, torch.from_numpy(np.concatenate(features)), pd.DataFrame(rows.unreadable)


def _deferred(sample: Sample, probabilities: torch.Tensor, target: float) -> np.ndarray:
    """Each patient's flags, under the threshold that the others call for."""
    flags = torch.zeros(len(probabilities), dtype=torch.bool)
    for held in sample.folds():
        flags[held] = probabilities[held].amax(1) < fit_deferral(probabilities[~held], sample.labels[~held], target)
    return flags.numpy()
