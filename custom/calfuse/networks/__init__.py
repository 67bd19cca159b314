"""The fusion network, single backbones and the locating head."""

from calfuse.networks.architectures import build_locator, build_network
from calfuse.networks.base import AllOutputs
from calfuse.networks.fusion import FusionNet
from calfuse.networks.locating import LocatingLoss, Locator

__all__ = ["AllOutputs", "FusionNet", "LocatingLoss", "Locator", "build_locator", "build_network"]
