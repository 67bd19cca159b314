"""What calfuse needs from a network, and how it gets that from anyone's."""

from typing import Any

from torch import Tensor, nn


class SliceNetwork(nn.Module):
    """Maps normalised slices (B, 3, H, W) to `num_features` features, and those to logits."""

    def __init__(self, num_features: int, head: nn.Module) -> None:
        super().__init__()
        self.num_features = num_features
        self.head = head

    def embed(self, image: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, image: Tensor) -> Tensor:
        return self.head(self.embed(image))

    def outputs(self, image: Tensor) -> dict[str, Tensor]:
        features = self.embed(image)
        return {"logits": self.head(features), "features": features}


def outputs_of(network: Any, image: Tensor) -> dict[str, Tensor]:
    """`logits`, `features` and perhaps `map`. A network with no `outputs` method gives its logits alone, and its
    features are what its last linear layer reads."""
    if hasattr(network, "outputs"):
        return network.outputs(image)
    if (layer := last_linear(network)) is None:
        return dict.fromkeys(["logits", "features"], network(image))
    read: list[Tensor] = []
    with layer.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0])):
        logits = network(image)
    width = layer.in_features
    features = read[-1].reshape(len(image), -1, width).mean(1) if read else logits.new_zeros(len(image), width)
    return {"logits": logits, "features": features}


def feature_count(network: Any, num_classes: int) -> int:
    if hasattr(network, "outputs"):
        return network.num_features
    return getattr(last_linear(network), "in_features", num_classes)


def last_linear(network: nn.Module) -> nn.Linear | None:
    layers = list((network.head if isinstance(network, SliceNetwork) else network).modules())
    return next((layer for layer in reversed(layers) if isinstance(layer, nn.Linear)), None)


class AllOutputs(nn.Module):
    """For a loss that needs more than logits. DistributedDataParallel follows only what `forward` returns."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        return outputs_of(self.network, image)
