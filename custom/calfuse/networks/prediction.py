"""A faster copy of a trained network, for prediction only."""

import copy
from typing import TypeVar

import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

Network = TypeVar("Network", bound=nn.Module)


def for_prediction(network: Network, device: torch.device | str) -> Network:
    """The same function with each batch norm folded into its convolution, channels-last on `device`."""
    network = copy.deepcopy(network).eval()
    for parent in list(network.modules()):
        # In timm's ResNet a batch norm is registered straight after the convolution that feeds it.
        children = list(parent.named_children())
        for (conv_name, conv), (norm_name, norm) in zip(children, children[1:], strict=False):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())
    return network.requires_grad_(False).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
