"""The networks by name."""

from pathlib import Path

from calfuse.networks.base import SliceNetwork
from calfuse.networks.baselines import FusionCnnOnly, ResNet50, SwinT
from calfuse.networks.fusion import FusionNet

ARCHITECTURES = {"fusion": FusionNet, "resnet50": ResNet50, "swin_t": SwinT, "fusion_cnn_only": FusionCnnOnly}


def build_network(architecture: str, num_classes: int, pretrained: bool | str | Path, image_size: int) -> SliceNetwork:
    return ARCHITECTURES[architecture](num_classes, pretrained, image_size)
