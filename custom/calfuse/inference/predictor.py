"""The one way from grey slices through a model to their probabilities and flags."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from monai.data import MetaTensor
from torch import Tensor

from calfuse.calibration.sets import name_sets, prediction_sets
from calfuse.errors import CalfuseError
from calfuse.inference.description import Description
from calfuse.inference.model import Model
from calfuse.inference.rule import Rule
from calfuse.measuring.atlas import Atlas
from calfuse.networks.base import MAPS
from calfuse.reading.grid import Grid
from calfuse.transforms.pipeline import Pipeline, Step
from calfuse.transforms.steps import normalise

# `logits` (N, C), `features` (N, D) and, from a locating network, `map` (N, 1, h, w), `types` (N, C - 1, h, w) and
# perhaps `core`.
Outputs = dict[str, Tensor]
FAR = "unlike the images that it was calibrated on"


@dataclass(frozen=True)
class Predictor:
    """A model, and how to run it. By default that is as its checkpoint says.

    A config may give its own `preprocessing`, from a file to the network's input, and `postprocessing`, from logits to
    probabilities. `runner` stands in for the model's `outputs`, and `change` alters each grey slice (1, H, W) first.
    With no `atlas`, lesions get no place.
    """

    model: Model
    preprocessing: Step | None = None
    postprocessing: Step | None = None
    runner: Callable[[Tensor], Outputs] | None = None
    change: Callable[[Tensor], Tensor] | None = None
    batch_size: int = 16
    coverage: float | None = None
    atlas: Atlas | None = Atlas()

    @cached_property
    def description(self) -> Description:
        return self.model.describe()

    @cached_property
    def _steps(self) -> tuple[Pipeline, Step | None]:
        if self.preprocessing:
            return Pipeline.split(self.preprocessing, self.description.image_size)
        return self.model.pipeline(), None

    @property
    def pipeline(self) -> Pipeline:
        return self._steps[0]

    def rule_for(self, grid: Grid) -> Rule:
        return self.description.rule if grid.depth > 1 else self.description.slice_rule

    @torch.no_grad()
    def outputs(self, grey: Tensor) -> Outputs:
        """For one batch (B, 1, H, W) from the pipeline. The results are on the CPU."""
        device, last_steps = self.model.description.device, self._steps[1]
        if self.change:
            grey = torch.stack([self.change(one) for one in grey])
        if last_steps:
            image = torch.stack([last_steps({"image": MetaTensor(one)})["image"].as_tensor() for one in grey])
        else:
            image = normalise(grey.to(device))
        outputs = (self.runner or self.model.outputs)(image.to(device))
        return {name: values.cpu() for name, values in outputs.items()}

    def probabilities(self, logits: Tensor) -> Tensor:
        if self.postprocessing is None:
            return logits.double().softmax(1)
        rows = [torch.as_tensor(self.postprocessing({"pred": row})["pred"]).as_subclass(Tensor) for row in logits]
        scores = torch.stack(rows).double()
        if scores.shape != logits.shape or not ((scores >= 0).all() and ((scores.sum(1) - 1).abs() < 1e-3).all()):
            raise CalfuseError("postprocessing must leave `pred` as one probability for each class, summing to 1.")
        return scores / scores.sum(1, keepdim=True)

    def answers(self, probabilities: Tensor) -> pd.DataFrame:
        """What follows from the probabilities alone: the prediction, `defer`, and with a coverage the `set`."""
        description = self.description
        confidence, predicted = probabilities.max(1)
        table = pd.DataFrame(probabilities.numpy(), columns=[f"p_{name}" for name in description.classes])
        table.insert(0, "prediction", np.array(description.classes)[predicted.numpy()])
        table.insert(1, "confidence", confidence.numpy())
        if description.defer_below is not None:
            # The threshold is one validation slice's own confidence, which rounding must not push under it.
            table["defer"] = table["confidence"] < description.defer_below - 1e-6
        if description.slice_rule.type_defer_below is not None:
            shares = table[[f"p_{name}" for name in description.types]].to_numpy()
            doubted = description.slice_rule.doubts_type(shares) & (table["prediction"] != description.absent)
            table["defer"] = table.get("defer", False) | doubted
        if self.coverage:
            members = prediction_sets(probabilities, description.set_scores, description.classes, self.coverage)
            table["set"] = name_sets(members, description.classes)
        return table

    @torch.no_grad()
    def familiarity(self, features: Tensor, kinds: Sequence[str]) -> pd.DataFrame:
        """`unfamiliar`, if a threshold was fitted or a kind is foreign, with its `distance` and `reason`."""
        description, features = self.description, features.to(self.model.description.device)
        distance = self.model.strangeness(features).cpu().double().numpy()
        reasons = []
        for stated, seen, apart in zip(kinds, self.model.recognise(features), distance, strict=True):
            if description.foreign_kind(stated):
                reasons.append(f"not the model's kind of image: {stated}")
            elif description.foreign_kind(seen):
                reasons.append(f"not the model's kind of image: looks like {seen}")
            else:
                reasons.append(
                    FAR if description.unfamiliar_above is not None and apart > description.unfamiliar_above else ""
                )
        table = pd.DataFrame({"unfamiliar": np.array(reasons) != "", "distance": distance.round(3), "reason": reasons})
        return table if description.unfamiliar_above is not None or any(reasons) else table.drop(columns="unfamiliar")


def joined(batches: Iterable[Outputs]) -> Outputs:
    batches = list(batches)
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}


def without_maps(outputs: Outputs, size: int) -> Outputs:
    """For sets too large to keep maps of. `peak` is the row and column of the map's highest point in the input."""
    kept = {name: values for name, values in outputs.items() if name not in MAPS}
    if "map" in outputs:
        place = F.interpolate(outputs.get("core", outputs["map"]).cpu(), size, mode="bicubic").flatten(1).argmax(1)
        kept["peak"] = torch.stack([place // size, place % size], 1)
    return kept
