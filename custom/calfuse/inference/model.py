"""What `model.pt` holds: a network with its preprocessing and calibration. And several that answer as one."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import mean
from typing import Any

import torch
from torch import Tensor, nn

from calfuse.calibration.familiarity import FeatureDistance
from calfuse.errors import CalfuseError
from calfuse.inference import parts
from calfuse.inference.description import Description
from calfuse.inference.predictor import MAPS, ModelInfo
from calfuse.networks.base import feature_count, outputs_of
from calfuse.networks.locating import Locator
from calfuse.networks.outlining import Outliner
from calfuse.scans.preprocessing.pipeline import Pipeline
from calfuse.transforms.pipeline import pipeline_from


class Model(nn.Module):
    """Normalised slices (B, 3, H, W) to calibrated logits (B, C).

    Calibration and mirror averaging happen in `forward`, so every export and server applies them.
    """

    description: Tensor

    def __init__(self, network: nn.Module, description: Description, distance: FeatureDistance | None = None):
        super().__init__()
        self.network = network
        self.num_features = feature_count(network, len(description.classes))
        self.distance = distance or FeatureDistance(self.num_features)
        self.earlier = nn.ModuleList(FeatureDistance(self.num_features) for _ in description.earlier_limits)
        others = len(description.other_sequences)
        self.recogniser = nn.Linear(self.num_features, 1 + others) if others else nn.Identity()
        self.class_shifts = [float(shift) for shift in description.class_shifts or [0] * len(description.classes)]
        self.mirror_average = description.mirror_average
        self.temperature = float(description.temperature)
        self.weights_digest = ""  # Loading a checkpoint sets it.
        self.register_buffer("description", torch.tensor(list(description.to_json()), dtype=torch.uint8))

    def forward(self, image: Tensor) -> Tensor:
        logits = self.network(image)
        if self.mirror_average:
            logits = (logits + self.network(image.flip(3))) / 2
        return self.calibrate(logits)

    def outputs(self, image: Tensor) -> dict[str, Tensor]:
        """The one predictor: `forward`'s `logits`, `features`, and from a locating network the `map`'s logits."""
        found = {name: values.float() for name, values in outputs_of(self.network, image).items()}
        if self.mirror_average:
            mirrored = outputs_of(self.network, image.flip(3))
            found["logits"] = (found["logits"] + mirrored["logits"]) / 2
            for name in found.keys() & set(MAPS):
                found[name] = (found[name] + mirrored[name].flip(3)) / 2
        return found | {"logits": self.calibrate(found["logits"])}

    def calibrate(self, logits: Tensor) -> Tensor:
        return logits / self.temperature + torch.tensor(self.class_shifts, dtype=logits.dtype, device=logits.device)

    def feature_distance(self, features: Tensor) -> Tensor:
        """The distance to the nearest of the sets that it and its earlier models knew, on its own set's scale."""
        own, distances = self.describe().unfamiliar_above, [self.distance(features)]
        for limit, distance in zip(self.describe().earlier_limits, self.earlier, strict=True):
            if own and limit:
                distances.append(own / limit * distance(features))
        return torch.stack(distances).amin(0)

    def recognise(self, features: Tensor) -> Tensor:
        """For each slice, 0 if it looks like the model's own sequence, and from 1 one of its `other_sequences`."""
        scores = self.recogniser(features) if self.describe().other_sequences else features[:, :1]
        return scores.argmax(1)

    def familiarity(self, features: Tensor) -> dict[str, Tensor]:
        return {"distance": self.feature_distance(features), "sequence": self.recognise(features)}

    def facts(self) -> ModelInfo:
        described = self.description.cpu().numpy().tobytes().decode()
        return ModelInfo(described, self.weights_digest, self.locates(), ["", *self.describe().other_sequences])

    def describe(self) -> Description:
        return Description.from_json(self.description.cpu().numpy().tobytes())

    def with_description(self, **changes: Any) -> "Model":
        """The same weights and fitted layers, under changes to nothing that they depend on."""
        model = Model(self.network, replace(self.describe(), **changes), self.distance)
        model.earlier, model.recogniser = self.earlier, self.recogniser
        return model.train(self.training)

    def locates(self) -> bool:
        return isinstance(self.network, Locator | Outliner)

    def steps(self) -> list[Any]:
        """The checkpoint's own preprocessing, from a slice as read to a grey square."""
        return parts.build(self.describe().transforms)


def pipeline_of(transforms: list[dict[str, Any]], size: int) -> Pipeline:
    """A user's own transform may change between runs under the same name, so its results are not kept."""
    key = None if parts.untrusted_targets(transforms) else json.dumps(transforms)
    built = parts.build(transforms)  # This also refuses a wrong argument.
    return Pipeline.of_own_steps(transforms, size) or pipeline_from(built, size, key)


class _Members(nn.Module):
    """The mean of the members' own calibrated probabilities."""

    def __init__(self, members: Sequence[Model]) -> None:
        super().__init__()
        self.members, self.num_features = nn.ModuleList(members), sum(member.num_features for member in members)

    def outputs(self, image: Tensor) -> dict[str, Tensor]:
        each = [member.outputs(image) for member in self.members]  # type: ignore[operator]
        logits = torch.stack([one["logits"].log_softmax(1) for one in each]).logsumexp(0) - math.log(len(each))
        found = {"logits": logits, "features": torch.cat([one["features"] for one in each], 1)}
        for name in (name for name in MAPS if all(name in one for one in each)):
            found[name] = torch.stack([one[name] for one in each]).mean(0)
        return found

    def forward(self, image: Tensor) -> Tensor:
        return self.outputs(image)["logits"]


class Ensemble(Model):
    """It defers under its members' mean threshold. It has no prediction sets, which only its own errors could set."""

    def __init__(self, members: Sequence[Model]) -> None:
        each = [member.describe() for member in members]
        for name in ("classes", "transforms"):
            if any(getattr(one, name) != getattr(each[0], name) for one in each):
                raise CalfuseError(f"The checkpoints differ in their {name}, so they cannot predict together.")
        thresholds = [one.defer_below for one in each if one.defer_below is not None]
        description = replace(
            each[0],
            architecture=f"ensemble of {len(each)}",
            mirror_average=False,
            temperature=1.0,
            class_shifts=[],
            defer_below=mean(min(1, one) for one in thresholds) if thresholds else None,
            unfamiliar_above=1.0 if all(one.unfamiliar_above for one in each) else None,
            set_scores={},
            other_sequences=[],
            earlier_limits=[],
            rule=each[0].rule_for_new_weights() | {"defer_below": None, "unfamiliar_above": None},
            slice_rule={},
            split_digest=" ".join(one.identity() for one in each),
        )
        super().__init__(_Members(members), description)

    def members(self) -> list[Model]:
        return list(self.network.members)  # type: ignore[arg-type]

    def locates(self) -> bool:
        return all(member.locates() for member in self.members())

    def facts(self) -> ModelInfo:
        return replace(super().facts(), sequences=self.members()[0].facts().sequences)

    def recognise(self, features: Tensor) -> Tensor:
        first = self.members()[0]
        return first.recognise(features[:, : first.num_features])

    def feature_distance(self, features: Tensor) -> Tensor:
        parts = zip(self.members(), features.split([member.num_features for member in self.members()], 1), strict=True)
        scaled = [one.feature_distance(own) / (one.describe().unfamiliar_above or 1) for one, own in parts]
        return torch.stack(scaled).mean(0)
