"""A network together with its preprocessing and calibration: what `model.pt` holds."""

import json
from typing import Any

import torch
from torch import Tensor, nn

from calfuse.calibration.familiarity import FeatureDistance
from calfuse.inference import parts
from calfuse.inference.description import Description
from calfuse.inference.network import MAPS, ModelInfo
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
        description = self.describe()
        scales = [
            limit and description.unfamiliar_above and description.unfamiliar_above / limit
            for limit in description.earlier_limits
        ]
        earlier = [scale * distance(features) for scale, distance in zip(scales, self.earlier, strict=True) if scale]
        return torch.stack([self.distance(features), *earlier]).amin(0)

    def recognise(self, features: Tensor) -> Tensor:
        """For each slice, the place among `recognised_sequences` of the sequence that it looks like."""
        scores = self.recogniser(features) if self.describe().other_sequences else features[:, :1]
        return scores.argmax(1)

    def recognised_sequences(self) -> list[str]:
        return ["", *self.describe().other_sequences]

    def familiarity(self, features: Tensor) -> dict[str, Tensor]:
        return {"distance": self.feature_distance(features), "sequence": self.recognise(features)}

    def facts(self) -> ModelInfo:
        described = self.description.cpu().numpy().tobytes().decode()
        return ModelInfo(described, self.weights_digest, self.locates(), self.recognised_sequences())

    def describe(self) -> Description:
        return Description.from_json(self.description.cpu().numpy().tobytes())

    def described_as(self, description: Description) -> "Model":
        """The same weights and fitted layers, for a description that differs in nothing that they depend on."""
        model = Model(self.network, description, self.distance)
        model.earlier, model.recogniser = self.earlier, self.recogniser
        return model.train(self.training)

    def locates(self) -> bool:
        return isinstance(self.network, Locator | Outliner)

    def steps(self) -> list[Any]:
        """The checkpoint's own preprocessing, from a slice as read to a grey square."""
        return parts.build(self.describe().transforms)

    def pipeline(self) -> Pipeline:
        return pipeline_of(self.describe().transforms, self.describe().image_size)


def pipeline_of(transforms: list[dict[str, Any]], size: int) -> Pipeline:
    """A user's own transform may change between runs under the same name, so its results are not kept."""
    key = None if parts.untrusted_targets(transforms) else json.dumps(transforms)
    built = parts.build(transforms)  # This also refuses a wrong argument.
    return Pipeline.of_own_steps(transforms, size) or pipeline_from(built, size, key)
