"""From a network's outputs on labelled slices to its temperature and thresholds. It touches no network and no file."""

from dataclasses import dataclass

from torch import Tensor

from calfuse.calibration.deferral import fit_deferral
from calfuse.calibration.familiarity import FeatureDistance, fit_unfamiliar_threshold
from calfuse.calibration.temperature import fit_temperature
from calfuse.metrics.scores import tally
from calfuse.metrics.tally import HEADLINE


@dataclass(frozen=True)
class Calibration:
    """All but `distance` are fields of a checkpoint's description."""

    temperature: float
    fitted_temperature: float
    defer_below: float
    unfamiliar_above: float | None
    validation: dict[str, float]
    distance: FeatureDistance


def fit_calibration(
    logits: Tensor, features: Tensor, labels: Tensor, groups: Tensor, *, temperature_scaling: bool, target_error: float
) -> Calibration:
    """`logits` are at a temperature of 1."""
    fitted = fit_temperature(logits.double(), labels)
    temperature = fitted if temperature_scaling else 1.0
    probabilities = (logits.double() / temperature).softmax(1)
    total = tally(probabilities, labels)
    return Calibration(
        temperature=temperature,
        fitted_temperature=fitted,
        defer_below=fit_deferral(probabilities, labels, target_error),
        unfamiliar_above=fit_unfamiliar_threshold(features, groups),
        validation={name: float(getattr(total, name)) for name in ("n", *HEADLINE)},
        distance=FeatureDistance.fit(features),
    )
