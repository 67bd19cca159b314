"""The paper's two baselines, and the fusion network without its Swin branch."""

from pathlib import Path

import torch
from torch import Tensor, nn

from calfuse.networks import backbones
from calfuse.networks.base import SliceNetwork
from calfuse.networks.fusion import CNN_WIDTHS, WIDTHS, fusion_head


class WholeBackbone(SliceNetwork):
    """A timm classifier with a new linear head."""

    def __init__(self, backbone: backbones.Backbone, num_classes: int) -> None:
        super().__init__(backbone.num_features, nn.Linear(backbone.num_features, num_classes))
        backbone.reset_classifier(0)
        self.backbone = backbone

    def embed(self, image: Tensor) -> Tensor:
        return self.backbone(image)


class ResNet50(WholeBackbone):
    def __init__(self, num_classes: int, pretrained: bool | str | Path, image_size: int) -> None:
        super().__init__(backbones.resnet50(pretrained), num_classes)

    def last_map(self) -> tuple[nn.Module, int]:
        return self.backbone.get_submodule("layer4"), 1


class SwinT(WholeBackbone):
    def __init__(self, num_classes: int, pretrained: bool | str | Path, image_size: int) -> None:
        super().__init__(backbones.swin_t(pretrained, image_size), num_classes)

    def last_map(self) -> tuple[nn.Module, int]:
        return self.backbone.get_submodule("norm"), 3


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
        self.cnn = backbones.resnet50_stages(pretrained)
        self.blocks = nn.ModuleList(map(CnnOnlyBlock, CNN_WIDTHS, WIDTHS))

    def embed(self, image: Tensor) -> Tensor:
        cnn = self.cnn(image)
        pooled = []
        for scale, block in enumerate(self.blocks):
            pooled.append(block(cnn[scale]).mean((2, 3)))
        return torch.cat(pooled, 1)

    def last_map(self) -> tuple[nn.Module, int]:
        return self.blocks[-1], 1
