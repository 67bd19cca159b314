"""A linear layer and a 1 x 1 convolution are one product. On a CPU each takes the kernel that suits its input."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _suits_convolution(input: Tensor, channels: int) -> bool:
    """oneDNN's convolution beats MKL's product on AMD and ties on Intel, given enough pixels to repay repacking."""
    return input.numel() > 1024 * channels


def _is_plain(input: Tensor) -> bool:
    return torch.jit.is_scripting() or torch.jit.is_tracing() or input.device.type != "cpu"


class PointwiseLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if _is_plain(input) or not _suits_convolution(input, self.in_features):
            return F.linear(input, self.weight, self.bias)
        # The batch dimension stays: on one thread, PyTorch gives oneDNN only batches of 16 or more.
        pixels = input.reshape(input.shape[0], 1, -1, self.in_features).permute(0, 3, 1, 2)
        kernel = self.weight.view(self.out_features, 1, 1, self.in_features).permute(0, 3, 1, 2)
        output = F.conv2d(pixels, kernel, self.bias).permute(0, 2, 3, 1)
        return output.reshape(list(input.shape[:-1]) + [self.out_features])


class PointwiseConv(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        if _is_plain(input) or _suits_convolution(input, self.in_channels):
            return F.conv2d(input, self.weight, self.bias)
        return F.linear(input.permute(0, 2, 3, 1), self.weight.flatten(1), self.bias).permute(0, 3, 1, 2)


def use_pointwise_linear(model: nn.Module) -> None:
    """Convert a model's layers in place. Its weights and their names stay as they are."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = PointwiseLinear
        elif type(module) is nn.Conv2d and _is_pointwise(module):
            module.__class__ = PointwiseConv


def _is_pointwise(conv: nn.Conv2d) -> bool:
    return (conv.kernel_size, conv.stride, conv.padding, conv.groups) == ((1, 1), (1, 1), (0, 0), 1)
