"""Fitting the rule for scans and the trust in a type, for `calibrate` and `train`."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

import numpy as np
import pandas as pd
from tqdm import tqdm

from calfuse.calibration.scans import fit_slice_threshold
from calfuse.calibration.temperature import soften_types
from calfuse.calibration.tumor_types import fit_type_deferral, fit_types
from calfuse.errors import CalfuseError
from calfuse.inference.model import Model
from calfuse.inference.torch_network import TorchNetwork
from calfuse.networks.context import cache_tokens
from calfuse.networks.folding import for_prediction
from calfuse.scans.catalog.sources import log_unreadable
from calfuse.scans.catalog.studies import Study
from calfuse.settings.records import CalibrateSettings, TrainSettings
from calfuse.studies.results.records import Results
from calfuse.studies.scoring.rule_fitting import FOLDS, Volume, fit_rule
from calfuse.studies.verdicts.finding import TUMOR_SEEN
from calfuse.studies.verdicts.predictor import ScanPredictor
from calfuse.studies.verdicts.rule import with_own_rule
from calfuse.studies.verdicts.study_loop import JudgedStudy, judge_studies

_MIN_LESIONS = 10
_TYPING = ("type_temperature", "type_doubt", "type_defer_below")


def predictor_for(model: Model, chosen: CalibrateSettings | TrainSettings) -> ScanPredictor:
    ready = for_prediction(model, chosen.device)
    cache_tokens(ready, chosen.cache_dir)
    return ScanPredictor(TorchNetwork(ready), atlas=None)


def answers_of(studies: Sequence[Study], predictor: ScanPredictor, series: str) -> Iterator[JudgedStudy]:
    answers = judge_studies(studies, predictor, series, references=True)
    for answer in tqdm(answers, "Studies", len(studies), leave=False, delay=1, disable=None):
        log_unreadable(Results.of(answer).problems)
        yield answer


def read_volumes(studies: Sequence[Study], model: Model, chosen: CalibrateSettings | TrainSettings) -> list[Volume]:
    predictor = predictor_for(model, chosen)
    cases = (case for answer in answers_of(studies, predictor, chosen.series) for case in answer.cases)
    return [Volume.of(case, predictor, seed) for seed, case in enumerate(cases)]


def with_fitted_rule(model: Model, volumes: Sequence[Volume], target: float) -> tuple[Model, pd.DataFrame]:
    rule, table = fit_rule(volumes, model.describe(), target)
    return model.described_as(replace(model.describe(), rule=asdict(rule))), table


def with_slice_threshold(studies: Sequence[Study], model: Model, chosen: CalibrateSettings) -> Model:
    """Fitted on the sample's tumor-free slices, if it has enough of them."""
    description = model.describe()
    free = [one for one in studies if one.is_slice and one.acquisitions[0].entry.label == description.absent]
    judged = answers_of(free, predictor_for(model, chosen), chosen.series) if free else ()
    threshold = fit_slice_threshold(np.array([case.finding.tumor_probability for one in judged for case in one.cases]))
    if threshold is None:
        return model
    return model.described_as(
        replace(description, slice_rule=description.slice_rule | {"weights": {"bias": -threshold, "peak": 1}})
    )


def with_fitted_types(
    studies: Sequence[Study], model: Model, chosen: CalibrateSettings, target: float
) -> tuple[Model, pd.DataFrame]:
    """For scans and slices alike. The table has each lesion found, under what the other patients call for."""
    description = with_own_rule(model.describe())
    plain = replace(
        description, rule=description.rule | dict(zip(_TYPING, (1.0, 0.0, None), strict=True)), slice_rule={}
    )
    answers = answers_of(studies, predictor_for(model.described_as(plain), chosen), chosen.series)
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
    rule, slice_rule = description.rule | typing, description.slice_rule | typing
    return model.described_as(replace(description, rule=rule, slice_rule=slice_rule)), table
