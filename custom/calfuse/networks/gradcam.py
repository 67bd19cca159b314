"""Grad-CAM (Selvaraju et al. 2017) at a network's last spatial layer."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from calfuse.networks.base import SliceNetwork


def grad_cam(network: SliceNetwork, images: Tensor, classes: Tensor) -> Tensor:
    """Maps (B, H, W) in 0..1 of the evidence for each image's given class, against the mean of all classes."""
    layer, channel_dim = network.last_map()
    maps = []

    def keep(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        maps.append(output.detach().requires_grad_())
        return maps[0]

    with layer.register_forward_hook(keep), torch.enable_grad():
        logits = network(images)
        (gradient,) = torch.autograd.grad((logits.gather(1, classes[:, None]) - logits.mean(1, True)).sum(), maps)
    activation, gradient = maps[0].detach().movedim(channel_dim, 1), gradient.movedim(channel_dim, 1)
    heat = (activation * gradient.mean((2, 3), keepdim=True)).sum(1, keepdim=True).relu()
    heat = F.interpolate(heat, images.shape[2:], mode="bilinear")[:, 0]
    return heat / heat.amax((1, 2), keepdim=True).clamp(min=1e-12)
