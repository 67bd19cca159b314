"""A model's calibration by slice, fitted again on a labelled sample from a new site."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from calfuse.calibration.fitting import Sample, cross_fitted, fit_calibration, fit_deferral
from calfuse.calibration.scans import MIN_OF_EACH
from calfuse.errors import CalfuseError
from calfuse.evaluation.audit.fingerprints import Fingerprints
from calfuse.evaluation.audit.links import find_groups, link_to
from calfuse.evaluation.predictions import Predictions
from calfuse.inference.model import Model
from calfuse.runs import folder as run
from calfuse.runs import lineage
from calfuse.runs.plan import sample_of
from calfuse.scans.catalog.columns import is_answer
from calfuse.scans.catalog.sources import check_some_read
from calfuse.scans.catalog.studies import Study
from calfuse.settings.records import CalibrateSettings
from calfuse.studies.results.records import Results
from calfuse.studies.scoring.scan_calibration import answers_of, predictor_for, read_volumes, with_fitted_rule
from calfuse.studies.scoring.scan_scores import fingerprints, with_scores
from calfuse.studies.verdicts.predictor import ScanPredictor
from calfuse.studies.verdicts.rule import with_own_rule

logger = logging.getLogger(__name__)

_MIN_PATIENTS = 3


@dataclass(frozen=True)
class _BySlice:
    """The sample, and its answers before and, cross-fitted, after."""

    images: Fingerprints
    unreadable: pd.DataFrame
    before: Predictions
    after: Predictions


def fit_scans(
    chosen: CalibrateSettings, studies: list[Study], model: Model, target: float
) -> tuple[Model, pd.DataFrame | None]:
    volumes = read_volumes(studies, model, chosen)
    tumors = sum(one.label != model.describe().absent for one in volumes)
    if min(tumors, len(volumes) - tumors) >= MIN_OF_EACH:
        return with_fitted_rule(model, volumes, target)
    problem = (
        f"The rule for scans needs {MIN_OF_EACH} whole volumes with a tumor and {MIN_OF_EACH} without, and the "
        f"sample has {tumors} and {len(volumes) - tumors}."
    )
    if chosen.scans_only:
        raise CalfuseError(problem)
    if studies:
        logger.warning("Warning: %s It stays as it was.", problem)
    return model, None


def fit_slices(
    chosen: CalibrateSettings, studies: list[Study], parent: Model, checkpoint: Path, target: float
) -> tuple[Model, _BySlice]:
    description = with_own_rule(parent.describe())
    # Every slice as it was acquired, at a temperature of 1.
    raw = parent.described_as(replace(description, temperature=1.0, class_shifts=[], rule={}))
    table, images, features, unreadable = _read_sample(studies, predictor_for(raw, chosen), chosen)
    description = replace(description, sequences=lineage.sequences_of(images.table, description.absent, parent))
    logits = Predictions.of(table, description.classes).probabilities.clamp(min=1e-300).log().float()
    sample = sample_of(images.table, {"logits": logits, "features": features}, description)
    sample = replace(sample, start=(description.temperature, description.class_shifts))

    seen, complete = lineage.stored_fingerprints(checkpoint, description)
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
    studies: list[Study], predictor: ScanPredictor, chosen: CalibrateSettings
) -> tuple[pd.DataFrame, Fingerprints, Tensor, pd.DataFrame]:
    """The slices that show a head: their rows, fingerprints and features. And the files that could not be read."""
    parts, prints, features = [], [], []
    for answer in answers_of(studies, predictor, chosen.series):
        parts.append(with_scores(Results.of(answer), answer.cases, predictor.description.absent))
        for case in answer.cases:
            own = fingerprints(case)
            prints.append(replace(own, table=own.table.assign(_sequence=case.scan.metadata.sequence)))
            features.append(case.finding.inference.features)
    rows = Results.join(parts)
    if not rows.slices:
        check_some_read(rows.problems)
        raise CalfuseError("Nothing to calibrate on: every series was passed over. `calfuse list` says why.")
    shown = np.array([not row["left_out"] for row in rows.slices])
    table, images = pd.DataFrame(rows.slices)[shown].reset_index(drop=True), Fingerprints.join(prints).where(shown)
    groups = find_groups(images)
    if (patients := len(set(groups))) < _MIN_PATIENTS:
        raise CalfuseError(
            f"The sample is too small: it needs {_MIN_PATIENTS} patients at the least, and has {patients}."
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
