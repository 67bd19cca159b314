"""Single backbones, such as the paper's two baselines, and the fusion network without its Swin branch."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from calfuse.networks import backbones
from calfuse.networks.base import SliceNetwork
from calfuse.networks.fusion import WIDTHS, fusion_head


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


class CnnOnlyBlock(nn.Module):
    """M = alpha C."""

    def __init__(self, cnn_width: int, width: int) -> None:
        super().__init__()
        self.project = nn.Conv2d(cnn_width, width, 1)
        self.alpha = nn.Parameter(torch.tensor(1.0))

    def forward(self, cnn: Tensor) -> Tensor:
        return self.alpha * self.project(cnn)


class FusionCnnOnly(SliceNetwork):
    """The fusion network's depth and head with no attention, which isolates what the fusion adds."""

    def __init__(self, num_classes: int, pretrained: bool | str | Path, image_size: int) -> None:
        super().__init__(sum(WIDTHS), fusion_head(num_classes))
        self.cnn = backbones.stages("resnet50", pretrained, image_size)
        self.blocks = nn.ModuleList(map(CnnOnlyBlock, self.cnn.feature_info.channels(), WIDTHS))

    def maps(self, image: Tensor) -> list[Tensor]:
        cnn = self.cnn(image)
        scaled = []
        for scale, block in enumerate(self.blocks):
            scaled.append(block(cnn[scale]))
        return scaled

    def embed(self, image: Tensor) -> Tensor:
        return torch.cat([scaled.mean((2, 3)) for scaled in self.maps(image)], 1)

    def last_map(self) -> tuple[nn.Module, int]:
        return self.blocks[-1], 1
