"""From a network's answers on the validation split to a model with its temperature and thresholds."""

import logging
from dataclasses import replace

import torch
from torch import Tensor

from calfuse.calibration.deferral import fit_deferral
from calfuse.calibration.familiarity import FeatureDistance, fit_unfamiliar_threshold
from calfuse.calibration.temperature import BOUNDS, fit_temperature
from calfuse.metrics.scores import tally
from calfuse.metrics.tally import HEADLINE
from calfuse.networks.base import SliceNetwork
from calfuse.runs.model import Model
from calfuse.runs.plan import Plan

logger = logging.getLogger(__name__)


def calibrated(network: SliceNetwork, plan: Plan, epoch: int, logits: Tensor, features: Tensor) -> Model:
    """`logits` and `features` have a row for each validation slice, at a temperature of 1."""
    rows, recipe, logits = plan.part("validation").table, plan.description.recipe, logits.double()
    labels = torch.tensor([plan.classes.index(label) for label in rows["label"]])
    fitted = fit_temperature(logits, labels)
    temperature = fitted if recipe["temperature_scaling"] else 1.0
    if temperature in BOUNDS:
        logger.warning("The temperature stopped at its bound of %g: validation cannot fix it.", temperature)
    probabilities = (logits / temperature).softmax(1)
    total = tally(probabilities, labels)
    description = replace(
        plan.description,
        epoch=epoch,
        temperature=temperature,
        fitted_temperature=fitted,
        defer_below=fit_deferral(probabilities, labels, recipe["target_error"]),
        unfamiliar_above=fit_unfamiliar_threshold(features, torch.tensor(rows["group"].to_numpy())),
        validation={name: float(getattr(total, name)) for name in ("n", *HEADLINE)},
    )
    return Model(network, description, FeatureDistance.fit(features))
