"""A faster copy of a trained network, for prediction only."""

import copy
from typing import Any, TypeVar

import torch
from timm.layers import BatchNormAct2d
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

Network = TypeVar("Network", bound=nn.Module)


def for_prediction(network: Network, device: torch.device | str) -> Network:
    """The same function with each batch norm folded into its convolution, channels-last on `device`."""
    plain: Any = _copy(network).cpu().eval().requires_grad_(False)
    folded = _fold(_copy(plain))
    if hasattr(plain, "describe"):
        # A user's network may register its layers in any order, so folding must prove itself.
        size = plain.describe().image_size
        probe = torch.rand(1, 3, size, size, generator=torch.Generator().manual_seed(0))
        folded = folded if _agree(folded, plain, probe) else plain
    return folded.requires_grad_(False).to(device, memory_format=torch.channels_last)


def _copy(network: Network) -> Network:
    """Frozen weights never change, so the copy shares their memory."""
    frozen = (weight for weight in network.parameters() if not weight.requires_grad)
    return copy.deepcopy(network, {id(weight): nn.Parameter(weight.detach(), False) for weight in frozen})


def _fold(network: Any) -> Any:
    for parent in list(network.modules()):
        # In timm a batch norm is registered straight after the convolution that feeds it, and may hold an activation.
        children = list(parent.named_children())
        for (conv_name, conv), (norm_name, norm) in zip(children, children[1:], strict=False):
            foldable = isinstance(conv, nn.Conv2d) and type(norm) in (nn.BatchNorm2d, BatchNormAct2d)
            if foldable and conv.out_channels == norm.num_features and norm.track_running_stats:
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, norm.act if isinstance(norm, BatchNormAct2d) else nn.Identity())
    return network


def _agree(folded: Any, plain: Any, probe: torch.Tensor) -> bool:
    ours, theirs = folded.outputs(probe), plain.outputs(probe)
    return all((ours[name] - theirs[name]).abs().max() <= 1e-4 * (1 + theirs[name].abs().max()) for name in theirs)
