"""Fitting the rule for scans and the trust in a type, for `calibrate` and `train`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from tqdm import tqdm

from calfuse.calibration.types import fit_type_deferral, fit_types, soften
from calfuse.catalog.studies import Study
from calfuse.catalog.unreadable import log_unreadable
from calfuse.errors import CalfuseError
from calfuse.inference.finding import SEEN
from calfuse.inference.in_torch import TorchNetwork
from calfuse.inference.model import Model
from calfuse.inference.predictor import Predictor
from calfuse.inference.rule import ONE_SLICE
from calfuse.inference.studies import Answer, answer_all
from calfuse.networks.folding import for_prediction
from calfuse.networks.tokens import cache_tokens
from calfuse.results.rows import Rows
from calfuse.scoring.rule_fitting import FOLDS, Volume, fit_rule, starting_rule
from calfuse.settings.records import Calibrating, Training

_FEWEST_LESIONS = 10


def predictor_for(model: Model, chosen: Calibrating | Training) -> Predictor:
    ready = for_prediction(model, chosen.device)
    cache_tokens(ready, chosen.cache_dir)
    return Predictor(TorchNetwork(ready), atlas=None)


def answers_of(studies: Sequence[Study], predictor: Predictor, series: str) -> Iterator[Answer]:
    answers = answer_all(studies, predictor, series, references=True)
    for answer in tqdm(answers, "Studies", len(studies), leave=False, delay=1, disable=None):
        log_unreadable(Rows.of(answer).unreadable)
        yield answer


def read_volumes(studies: Sequence[Study], model: Model, chosen: Calibrating | Training) -> list[Volume]:
    description = model.describe()
    predictor = predictor_for(model.described_as(replace(description, rule=starting_rule(description.rule))), chosen)
    cases = (case for answer in answers_of(studies, predictor, chosen.series) for case in answer.cases)
    return [Volume.of(case, predictor, seed) for seed, case in enumerate(cases)]


def with_fitted_rule(model: Model, volumes: Sequence[Volume], target: float) -> tuple[Model, pd.DataFrame]:
    rule, table = fit_rule(volumes, model.describe(), target)
    return model.described_as(replace(model.describe(), rule=rule)), table


def with_fitted_types(
    studies: Sequence[Study], model: Model, chosen: Calibrating, target: float
) -> tuple[Model, pd.DataFrame]:
    """For scans and slices alike. The table has each lesion found, under what the other patients call for."""
    description = model.describe().with_own_rule()
    plain = replace(description, rule=description.rule.without_types(), slice_rule=ONE_SLICE)
    answers = answers_of(studies, predictor_for(model.described_as(plain), chosen), chosen.series)
    table = pd.DataFrame(
        {"path": str(case.acquisition.entry.path), "patient": case.scan.metadata.patient}
        | {"label": case.acquisition.entry.label, "prediction": case.finding.prediction}
        | {name: case.finding.probabilities[name] / case.finding.tumor_probability for name in description.types}
        for answer in answers
        for case in answer.cases
        if case.finding.presence == SEEN and case.acquisition.entry.label != description.absent
    )
    if len(table) < _FEWEST_LESIONS or len(description.types) < 2:
        raise CalfuseError(
            f"The types need {_FEWEST_LESIONS} labelled lesions that the model finds, and a model with two types. "
            f"It found {len(table)}, and has {len(description.types)}."
        )
    shares, right = table[description.types].to_numpy(), (table["label"] == table["prediction"]).to_numpy()

    def fitted(among: np.ndarray) -> tuple[float, float, float]:
        temperature, doubt = fit_types(shares[among], right[among])
        least = fit_type_deferral(soften(shares[among], temperature, doubt).max(1), right[among], target)
        return temperature, doubt, least

    table = table.drop(columns=description.types).assign(right=right, before=shares.max(1), after=0.0, defer=False)
    folds = pd.factorize(table["patient"].where(table["patient"] != "", table["path"]))[0] % FOLDS
    for held in (folds == fold for fold in set(folds)):
        temperature, doubt, least = fitted(~held)
        table.loc[held, "after"] = after = soften(shares[held], temperature, doubt).max(1)
        table.loc[held, "defer"] = after < least
    numbers = dict(zip(("type_temperature", "type_doubt", "type_defer_below"), fitted(folds >= 0), strict=True))
    rule, slice_rule = (replace(one, **numbers) for one in (description.rule, ONE_SLICE))  # type: ignore[arg-type]
    return model.described_as(replace(description, rule=rule, slice_rule=slice_rule)), table
