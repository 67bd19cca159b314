"""The fusion network, single backbones and the networks that locate and outline."""

from calfuse.networks.architectures import build_locator, build_network
from calfuse.networks.base import AllOutputs
from calfuse.networks.fusion import FusionNet
from calfuse.networks.locating import LocatingLoss, Locator
from calfuse.networks.outlining import Outliner, OutliningLoss
