"""A pretrained model that is never trained further, and tells a smaller network what each place shows."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from calfuse.networks import backbones
from calfuse.networks.linear import use_pointwise_linear


class FrozenContext(nn.Module):
    """Normalised slices (B, 3, H, W) to tokens (B, width, h, w): three depths of any timm model, joined.

    A trainer may set `recall` to a function that gives the same tokens from a cache.
    """

    def __init__(self, name: str, pretrained: backbones.Pretrained, image_size: int) -> None:
        super().__init__()
        self.backbone, self.size = backbones.depths(name, pretrained, image_size)
        # Rounded now, so that a checkpoint in half precision holds the very weights that made the training tokens.
        self.backbone.half().float().requires_grad_(False).eval()
        use_pointwise_linear(self.backbone)
        self.permute = backbones.channels_last(self.backbone)
        self.width = sum(self.backbone.feature_info.channels())
        self.recall: Callable[[Tensor], Tensor] | None = None

    def train(self, mode: bool = True) -> Any:
        return super().train(False)

    def __prepare_scriptable__(self) -> "FrozenContext":
        """TorchScript cannot compile the way timm takes a plain transformer's depths, but it can trace it."""
        if isinstance(self.backbone, torch.jit.ScriptModule):
            return self
        example = torch.zeros(2, 3, self.size, self.size, device=next(self.parameters()).device)
        self.backbone = torch.jit.trace(self.backbone, example, strict=False, check_trace=False)
        return self

    def tokens(self, image: Tensor) -> Tensor:
        if image.shape[2] != self.size:
            image = F.interpolate(image, [self.size, self.size], mode="bilinear")
        levels = backbones.channels_first(self.backbone(image), self.permute)
        cells = levels[1].shape[2:]
        joined = []
        for level in levels:
            tokens = F.interpolate(level, cells, mode="bilinear").permute(0, 2, 3, 1)
            joined.append(F.layer_norm(tokens, [int(level.shape[1])]))
        return torch.cat(joined, 3).permute(0, 3, 1, 2)

    def forward(self, image: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102  TorchScript skips a branch only under this exact test.
            if self.recall is not None:
                return self.recall(image)
        return self.tokens(image).detach()
