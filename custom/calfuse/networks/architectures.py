"""The networks by name: the paper's, its baselines, any timm model, or two timm models as LOCAL+CONTEXT."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from calfuse.errors import CalfuseError
from calfuse.networks import backbones
from calfuse.networks.base import SliceNetwork
from calfuse.networks.fusion import WIDTHS, FusionBlock, FusionNet, fusion_head
from calfuse.networks.locating import Locator

ARCHITECTURES = ("fusion", "resnet50", "swin_t", "fusion_cnn_only")


class WholeBackbone(SliceNetwork):
    """A timm classifier with a new linear head."""

    def __init__(self, name: str, num_classes: int, pretrained: bool | str | Path, image_size: int) -> None:
        backbone: Any = backbones.whole(name, pretrained, image_size)
        width = getattr(backbone, "head_hidden_size", backbone.num_features)
        super().__init__(width, nn.Linear(width, num_classes))
        self.backbone, self.name = backbone, name

    def embed(self, image: Tensor) -> Tensor:
        return self.backbone(image)

    def last_map(self) -> tuple[nn.Module, int] | None:
        known = {"resnet50": ("layer4", 1), "swin_t": ("norm", 3)}.get(self.name)
        return known and (self.backbone.get_submodule(known[0]), known[1])


class FusionCnnOnly(SliceNetwork):
    """M = alpha C: the fusion network's depth and head with no attention, which isolates what the fusion adds."""

    def __init__(self, num_classes: int, pretrained: bool | str | Path, image_size: int) -> None:
        super().__init__(sum(WIDTHS), fusion_head(num_classes))
        self.cnn = backbones.stages("resnet50", pretrained, image_size)
        self.blocks = nn.ModuleList(map(partial(FusionBlock, attend=False), self.cnn.feature_info.channels(), WIDTHS))

    def maps(self, image: Tensor) -> list[Tensor]:
        cnn = self.cnn(image)
        scaled = []
        for scale, block in enumerate(self.blocks):
            scaled.append(block(cnn[scale], cnn[scale]))  # Without attention, a block ignores its context.
        return scaled

    def embed(self, image: Tensor) -> Tensor:
        return torch.cat([scaled.mean((2, 3)) for scaled in self.maps(image)], 1)

    def last_map(self) -> tuple[nn.Module, int]:
        return self.blocks[-1], 1


def build_network(
    architecture: str,
    num_classes: int,
    pretrained: backbones.Pretrained,
    image_size: int,
    attention: str = "exact",
    **ablation: Any,
) -> SliceNetwork:
    """`attention`, and the `fusion` and `scales` of an `ablation`, are `FusionNet`'s."""
    network = _fused(architecture, num_classes, pretrained, image_size, attention=attention, **ablation)
    if ablation and not isinstance(network, FusionNet):
        raise CalfuseError(f"{architecture} fuses nothing, so it takes no {next(iter(ablation))}. Use fusion.")
    return network or WholeBackbone(architecture, num_classes, pretrained, image_size)


def build_locator(
    architecture: str,
    num_classes: int,
    pretrained: backbones.Pretrained,
    image_size: int,
    absent: int,
    attention: str = "exact",
) -> Locator:
    """The same architecture under the locating head. A map needs every query, whatever `attention` is."""
    fused = _fused(architecture, num_classes, pretrained, image_size)
    trunk = _FusedMaps(fused) if fused else _Stages(backbones.stages(architecture, pretrained, image_size, deepest=32))
    return Locator(trunk, num_classes, absent, image_size)


def _fused(
    architecture: str, num_classes: int, pretrained: backbones.Pretrained, image_size: int, **options: Any
) -> FusionNet | FusionCnnOnly | None:
    if architecture == "fusion_cnn_only":
        return FusionCnnOnly(num_classes, pretrained, image_size)
    local, joined, context = ("resnet50+swin_t" if architecture == "fusion" else architecture).partition("+")
    return FusionNet(num_classes, pretrained, image_size, local, context, **options) if joined else None


class _FusedMaps(nn.Module):
    def __init__(self, network: FusionNet | FusionCnnOnly) -> None:
        super().__init__()
        network.head = nn.Identity()
        self.network = network

    def forward(self, image: Tensor) -> list[Tensor]:
        return self.network.maps(image)


class _Stages(nn.Module):
    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone, self.permute = backbone, backbones.channels_last(backbone)

    def forward(self, image: Tensor) -> list[Tensor]:
        return backbones.channels_first(self.backbone(image), self.permute)
