"""Inferers that run in the chosen precision and return float32 logits."""

from typing import Any

import torch
from monai.inferers import Inferer
from torch import Tensor


class AutocastInferer(Inferer):
    """bfloat16 needs no loss scaling, which the engines' own `amp` would add, with a wait for the GPU each step."""

    def __init__(self, precision: str = "float32") -> None:
        self.precision = precision

    def autocast(self, inputs: Tensor) -> torch.autocast:
        return torch.autocast(inputs.device.type, torch.bfloat16, enabled=self.precision == "bfloat16")

    def __call__(self, inputs: Tensor, network: Any, *args: Any, **kwargs: Any) -> Tensor:
        with self.autocast(inputs):
            return network(inputs).float()


class FeatureInferer(AutocastInferer):
    """Runs a `Model` with its head in float32, and keeps the latest batch's `features`."""

    features: Tensor

    def __call__(self, inputs: Tensor, network: Any, *args: Any, **kwargs: Any) -> Tensor:
        with self.autocast(inputs):
            views = network.features(inputs) if len(inputs) else inputs.new_empty(0, 1, network.network.num_features)
        self.features = views[:, 0].float()
        return network.classify(views.float())
