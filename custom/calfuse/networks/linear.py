"""A faster linear layer for CPUs."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class PointwiseLinear(nn.Linear):
    """`nn.Linear`, run on a CPU as a 1 x 1 convolution: oneDNN's kernel beats the matrix product that it replaces."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting() or torch.jit.is_tracing() or input.device.type != "cpu":
            return F.linear(input, self.weight, self.bias)
        # The batch dimension stays: on one thread, PyTorch gives oneDNN only batches of 16 or more.
        pixels = input.reshape(input.shape[0], 1, -1, self.in_features).permute(0, 3, 1, 2)
        kernel = self.weight.view(self.out_features, 1, 1, self.in_features).permute(0, 3, 1, 2)
        output = F.conv2d(pixels, kernel, self.bias).permute(0, 2, 3, 1)
        return output.reshape(list(input.shape[:-1]) + [self.out_features])


def use_pointwise_linear(model: nn.Module) -> None:
    """Convert a model's linear layers in place. Its weights and their names stay as they are."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = PointwiseLinear
