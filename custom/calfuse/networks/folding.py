"""A copy of a trained network for prediction. Released configs name this module."""

import copy
from typing import Any, TypeVar

import torch
from torch import nn

Network = TypeVar("Network", bound=nn.Module)


def for_prediction(network: Network, device: torch.device | str) -> Network:
    """Frozen and channels-last on `device`. Weights that were frozen already never change, so they are shared."""
    frozen = (weight for weight in network.parameters() if not weight.requires_grad)
    ready: Any = copy.deepcopy(network, {id(weight): nn.Parameter(weight.detach(), False) for weight in frozen})
    return ready.eval().requires_grad_(False).to(device, memory_format=torch.channels_last)
