"""From a network's outputs on labelled slices to its calibration. It touches no network and no file."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import minimize
from torch import Tensor

from calfuse.calibration.familiarity import FeatureDistance, fit_unfamiliar_threshold
from calfuse.calibration.scans import DEFER_ALL
from calfuse.calibration.sets import fit_set_scores
from calfuse.calibration.temperature import TEMPERATURE_BOUNDS, Priors, fit_temperature
from calfuse.metrics.curves import risk_coverage
from calfuse.metrics.tally import HEADLINE, tally

_MAX_FOLDS = 10
# How far a site's log temperature, and each of its shifts, is expected to lie from the model's own.
_DEVIATIONS = (0.25, 0.5)


@dataclass(frozen=True)
class Sample:
    """`logits` are at a temperature of 1. `groups` number the patients. Only `own_sequence` slices become familiar.

    `start` is the temperature and the shifts that the model has so far.
    """

    logits: Tensor
    features: Tensor
    labels: Tensor
    groups: Tensor
    classes: Sequence[str]
    own_sequence: Tensor | None = None
    start: Priors = (1.0, ())

    def where(self, mask: Tensor) -> "Sample":
        return Sample(self.logits[mask], self.features[mask], self.labels[mask], self.groups[mask], self.classes)

    def folds(self) -> list[Tensor]:
        """Masks of whole patients, each of whom is in one."""
        fold = self.groups.unique(return_inverse=True)[1] % _MAX_FOLDS
        return [fold == number for number in fold.unique()]


@dataclass(frozen=True)
class Calibration:
    """All but `distance` are fields of a checkpoint's description."""

    temperature: float
    fitted_temperature: float
    class_shifts: list[float]
    defer_below: float
    unfamiliar_above: float | None
    set_scores: dict[str, list[float]]
    validation: dict[str, float]
    distance: FeatureDistance


def fit_calibration(
    sample: Sample, scaling: Literal["none", "temperature", "priors"], target_error: float
) -> Calibration:
    """With `priors` the sample is small and the fit freer, so the thresholds come from cross-fitted probabilities."""
    labels = sample.labels
    if scaling == "priors":
        fitted, shifts = fit_priors(sample.logits, labels, len(sample.groups.unique()), sample.start)
        temperature, probabilities = fitted, cross_fitted(sample)
    else:
        fitted, shifts = fit_temperature(sample.logits.double(), labels), []
        temperature = fitted if scaling == "temperature" else 1.0
        probabilities = (sample.logits.double() / temperature).softmax(1)
    ordinary = sample if sample.own_sequence is None else sample.where(sample.own_sequence)
    return Calibration(
        temperature=temperature,
        fitted_temperature=fitted,
        class_shifts=shifts,
        defer_below=fit_deferral(probabilities, labels, target_error),
        unfamiliar_above=fit_unfamiliar_threshold(ordinary.features, ordinary.groups),
        set_scores=fit_set_scores(probabilities, labels, sample.groups, sample.classes),
        validation=tally(probabilities, labels).scores("n", *HEADLINE),
        distance=FeatureDistance.fit(ordinary.features),
    )


def fit_priors(logits: Tensor, labels: Tensor, patients: int, start: Priors = (1.0, ())) -> tuple[float, list[float]]:
    """Temperature cannot move a wrong prior. The fewer the patients, the nearer the fit stays to `start`."""
    own = torch.tensor([math.log(start[0]), *(start[1] or [0] * logits.shape[1])], dtype=torch.float64)
    deviations = torch.tensor([_DEVIATIONS[0], *[_DEVIATIONS[1]] * logits.shape[1]])

    def cost(values: np.ndarray) -> tuple[float, np.ndarray]:
        with torch.enable_grad():
            fitted = torch.tensor(values, requires_grad=True)
            total = F.cross_entropy(logits.double() / fitted[0].exp() + fitted[1:], labels)
            total = total + ((fitted - own) / deviations).square().sum() / (2 * patients)
            return float(total.detach()), torch.autograd.grad(total, fitted)[0].numpy()

    bounds = [tuple(map(math.log, TEMPERATURE_BOUNDS))] + [(None, None)] * logits.shape[1]
    best = minimize(cost, own.numpy(), jac=True, bounds=bounds).x
    return round(math.exp(best[0]), 3), best[1:].round(4).tolist()


def cross_fitted(sample: Sample) -> Tensor:
    """Each patient's probabilities, under the priors and the temperature that the others call for."""
    probabilities = torch.empty(sample.logits.shape, dtype=torch.float64)
    for held in sample.folds():
        rest = sample.where(~held)
        temperature, shifts = fit_priors(rest.logits, rest.labels, len(rest.groups.unique()), sample.start)
        probabilities[held] = (sample.logits[held].double() / temperature + torch.tensor(shifts)).softmax(1)
    return probabilities


def fit_deferral(probabilities: Tensor, labels: Tensor, target_error: float) -> float:
    """The lowest confidence at and above which the error rate meets the target. It is empirical, not a guarantee."""
    confidence, _, risk = risk_coverage(probabilities, labels)
    meeting = confidence[risk <= target_error]
    return float(meeting.min()) if len(meeting) else DEFER_ALL
