"""A network together with its calibration: what `model.pt` holds."""

import torch
from torch import Tensor, nn

from calfuse.calibration.familiarity import FeatureDistance
from calfuse.networks.base import SliceNetwork
from calfuse.runs.description import Description


class Model(nn.Module):
    """Normalised slices (B, 3, H, W) to calibrated logits (B, C).

    Temperature and mirror averaging happen in `forward`, so every export and server applies them.
    """

    description: Tensor

    def __init__(self, network: SliceNetwork, description: Description, distance: FeatureDistance | None = None):
        super().__init__()
        self.network = network
        self.distance = distance or FeatureDistance(network.num_features)
        self.mirror_average = description.mirror_average
        self.temperature = float(description.temperature)
        self.register_buffer("description", torch.tensor(list(description.to_json()), dtype=torch.uint8))

    def features(self, image: Tensor) -> Tensor:
        """(B, views, D). The first view is the slice itself."""
        views = [self.network.embed(image)]
        if self.mirror_average:
            views.append(self.network.embed(image.flip(3)))
        return torch.stack(views, 1)

    def classify(self, features: Tensor) -> Tensor:
        return self.network.head(features).mean(1) / self.temperature

    def forward(self, image: Tensor) -> Tensor:
        return self.classify(self.features(image))

    def describe(self) -> Description:
        return Description.from_json(bytes(self.description.tolist()))
