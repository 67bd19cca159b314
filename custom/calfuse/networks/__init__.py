"""The fusion network and its baselines."""

from calfuse.networks.architectures import build_network
from calfuse.networks.fusion import FusionNet

__all__ = ["FusionNet", "build_network"]
