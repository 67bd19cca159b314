"""A model's calibration by slice, by scan and by type, fitted on labelled studies for `calibrate` and `train`."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from tqdm import tqdm

from calfuse import processes
from calfuse.calibration.fitting import Sample, cross_fitted, fit_calibration, fit_deferral
from calfuse.calibration.scans import MIN_OF_EACH, fit_slice_threshold, fit_type_deferral, fit_types
from calfuse.calibration.temperature import soften_types
from calfuse.errors import CalfuseError
from calfuse.evaluation.audit.fingerprints import Fingerprints
from calfuse.evaluation.audit.links import find_groups, link_to
from calfuse.evaluation.predictions import Predictions
from calfuse.inference.model import Model
from calfuse.inference.torch_network import TorchNetwork
from calfuse.runs import folder as run
from calfuse.runs import lineage
from calfuse.runs.plan import sample_of
from calfuse.scans.catalog.columns import is_answer
from calfuse.scans.catalog.sources import check_some_read, log_unreadable
from calfuse.scans.catalog.studies import Study
from calfuse.settings.records import CalibrateSettings, TrainSettings
from calfuse.studies.results.records import Results
from calfuse.studies.scoring.rule_fitting import FOLDS, Volume, fit_rule
from calfuse.studies.scoring.scan_scores import fingerprints, with_scores
from calfuse.studies.verdicts.finding import TUMOR_SEEN
from calfuse.studies.verdicts.rule import ScanPredictor, with_own_rule
from calfuse.studies.verdicts.study_loop import JudgedStudy, judge_studies

logger = logging.getLogger(__name__)

FitSettings = CalibrateSettings | TrainSettings
_MIN_PATIENTS, _MIN_LESIONS = 3, 10
_TYPING = ("type_temperature", "type_doubt", "type_defer_below")


def predictor_for(model: Model, chosen: FitSettings) -> ScanPredictor:
    return ScanPredictor(TorchNetwork.on(chosen.device, model, chosen.cache_dir), atlas=None)


def answers_of(studies: Sequence[Study], predictor: ScanPredictor, series: str) -> Iterator[JudgedStudy]:
    answers = judge_studies(studies, predictor, series, references=True)
    for answer in tqdm(answers, "Studies", len(studies), leave=False, **processes.bar_options()):
        log_unreadable(Results.of(answer).problems)
        yield answer


def with_slice_threshold(studies: Sequence[Study], model: Model, chosen: CalibrateSettings) -> Model:
    """Fitted on the sample's tumor-free slices, if it has enough of them."""
    description = model.describe()
    free = [one for one in studies if one.is_slice and one.acquisitions[0].entry.label == description.absent]
    judged = answers_of(free, predictor_for(model, chosen), chosen.series) if free else ()
    threshold = fit_slice_threshold(np.array([case.finding.tumor_probability for one in judged for case in one.cases]))
    if threshold is None:
        return model
    return model.with_description(slice_rule=description.slice_rule | {"weights": {"bias": -threshold, "peak": 1}})


def with_fitted_types(
    studies: Sequence[Study], model: Model, chosen: CalibrateSettings, target: float
) -> tuple[Model, pd.DataFrame]:
    """For scans and slices alike. The table has each lesion found, under what the other patients call for."""
    description = with_own_rule(model.describe())
    plain = model.with_description(
        rule=description.rule | dict(zip(_TYPING, (1.0, 0.0, None), strict=True)), slice_rule={}
    )
    answers = answers_of(studies, predictor_for(plain, chosen), chosen.series)
    table = pd.DataFrame(
        {"path": str(case.acquisition.entry.path), "patient": case.scan.metadata.patient}
        | {"label": case.acquisition.entry.label, "prediction": case.finding.prediction}
        | {name: case.finding.probabilities[name] / case.finding.tumor_probability for name in description.types}
        for answer in answers
        for case in answer.cases
        if case.finding.presence == TUMOR_SEEN and case.acquisition.entry.label != description.absent
    )
    if len(table) < _MIN_LESIONS or len(description.types) < 2:
        raise CalfuseError(
            f"The types need {_MIN_LESIONS} labelled lesions that the model finds, and a model with two types. "
            f"It found {len(table)}, and has {len(description.types)}."
        )
    shares, right = table[description.types].to_numpy(), (table["label"] == table["prediction"]).to_numpy()

    def fitted(among: np.ndarray) -> tuple[float, float, float]:
        temperature, doubt = fit_types(shares[among], right[among])
        least = fit_type_deferral(soften_types(shares[among], temperature, doubt).max(1), right[among], target)
        return temperature, doubt, least

    table = table.drop(columns=description.types).assign(right=right, before=shares.max(1), after=0.0, defer=False)
    folds = pd.factorize(table["patient"].where(table["patient"] != "", table["path"]))[0] % FOLDS
    for held in (folds == fold for fold in set(folds)):
        temperature, doubt, least = fitted(~held)
        table.loc[held, "after"] = after = soften_types(shares[held], temperature, doubt).max(1)
        table.loc[held, "defer"] = after < least
    typing = dict(zip(_TYPING, fitted(folds >= 0), strict=True))
    return model.with_description(rule=description.rule | typing, slice_rule=description.slice_rule | typing), table


@dataclass(frozen=True)
class _BySlice:
    """The sample, and its answers before and, cross-fitted, after."""

    images: Fingerprints
    unreadable: pd.DataFrame
    before: Predictions
    after: Predictions


def read_volumes(studies: Sequence[Study], model: Model, chosen: FitSettings) -> list[Volume]:
    predictor = predictor_for(model, chosen)
    cases = (case for answer in answers_of(studies, predictor, chosen.series) for case in answer.cases)
    return [Volume.of(case, predictor, seed) for seed, case in enumerate(cases)]


def why_too_few(volumes: Sequence[Volume], absent: str) -> str:
    """Empty if there are enough of both kinds to fit the rule on."""
    free = sum(one.label == absent for one in volumes)
    if min(len(volumes) - free, free) >= MIN_OF_EACH:
        return ""
    return (
        f"The rule for scans needs {MIN_OF_EACH} whole volumes with a tumor and {MIN_OF_EACH} without, and the "
        f"sample has {len(volumes) - free} and {free}."
    )


def with_fitted_rule(model: Model, volumes: Sequence[Volume], target: float) -> tuple[Model, pd.DataFrame]:
    rule, table = fit_rule(volumes, model.describe(), target)
    return model.with_description(rule=asdict(rule)), table


def fit_scans(
    chosen: CalibrateSettings, studies: list[Study], model: Model, target: float
) -> tuple[Model, pd.DataFrame | None]:
    volumes = read_volumes(studies, model, chosen)
    if not (problem := why_too_few(volumes, model.describe().absent)):
        return with_fitted_rule(model, volumes, target)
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
    raw = parent.with_description(temperature=1.0, class_shifts=[], rule={})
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
    after = Predictions.build(rows, probabilities, description.classes, list(rows))
    return model, _BySlice(images, unreadable, before, after)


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
