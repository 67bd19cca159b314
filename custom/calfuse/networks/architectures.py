"""The networks by name: the paper's, any timm model, or two timm models fused as LOCAL+CONTEXT."""

from torch import Tensor, nn

from calfuse.networks import backbones
from calfuse.networks.base import SliceNetwork
from calfuse.networks.baselines import FusionCnnOnly, WholeBackbone
from calfuse.networks.fusion import FusionNet
from calfuse.networks.locating import Locator

ARCHITECTURES = ("fusion", "resnet50", "swin_t", "fusion_cnn_only")


def build_network(
    architecture: str, num_classes: int, pretrained: backbones.Pretrained, image_size: int
) -> SliceNetwork:
    fused = _fused(architecture, num_classes, pretrained, image_size)
    return fused or WholeBackbone(architecture, num_classes, pretrained, image_size)


def build_locator(
    architecture: str, num_classes: int, pretrained: backbones.Pretrained, image_size: int, absent: int
) -> Locator:
    """The same architecture under the locating head."""
    fused = _fused(architecture, num_classes, pretrained, image_size)
    trunk = _FusedMaps(fused) if fused else _Stages(backbones.stages(architecture, pretrained, image_size, deepest=32))
    return Locator(trunk, num_classes, absent, image_size)


def _fused(
    architecture: str, num_classes: int, pretrained: backbones.Pretrained, image_size: int
) -> FusionNet | FusionCnnOnly | None:
    if architecture == "fusion_cnn_only":
        return FusionCnnOnly(num_classes, pretrained, image_size)
    local, joined, context = ("resnet50+swin_t" if architecture == "fusion" else architecture).partition("+")
    return FusionNet(num_classes, pretrained, image_size, local, context) if joined else None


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
