"""Grad-CAM (Selvaraju et al. 2017) at a network's last spatial layer."""

from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def grad_cam(network: Any, images: Tensor, classes: Tensor) -> Tensor:
    """Maps (B, H, W) in 0..1 of the evidence for each image's given class, against the mean of all classes."""
    named = network.last_map() if hasattr(network, "last_map") else None
    layer, channel_dim = named or (_last_spatial(network, images[:1]), 1)
    if layer is None:
        return images.new_zeros(len(images), *images.shape[2:])
    maps = []

    def keep(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        maps.append(output.detach().requires_grad_())
        return maps[-1].clone()  # The next layer may work in place.

    with layer.register_forward_hook(keep), torch.enable_grad():
        logits = network(images)
        (gradient,) = torch.autograd.grad((logits.gather(1, classes[:, None]) - logits.mean(1, True)).sum(), maps[-1])
    activation, gradient = maps[-1].detach().movedim(channel_dim, 1), gradient.movedim(channel_dim, 1)
    heat = (activation * gradient.mean((2, 3), keepdim=True)).sum(1, keepdim=True).relu()
    heat = F.interpolate(heat, images.shape[2:], mode="bilinear")[:, 0]
    return heat / heat.amax((1, 2), keepdim=True).clamp(min=1e-12)


@torch.no_grad()
def _last_spatial(network: nn.Module, image: Tensor) -> nn.Module | None:
    """The last convolution to run whose output is more than one pixel."""
    ran: list[nn.Module] = []
    with ExitStack() as hooks:
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d):
                hooks.enter_context(
                    layer.register_forward_hook(lambda one, _, out: ran.append(one) if out.shape[-1] > 1 else None)
                )
        network(image)
    return ran[-1] if ran else None
