"""The network of "A calibration-aware hierarchical CNN-SWIN fusion framework for robust Cross-Dataset brain MRI
analysis": at three scales, ResNet50 features query Swin-T features."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from calfuse.networks.backbones import resnet50_stages, swin_t_stages
from calfuse.networks.base import SliceNetwork

CNN_WIDTHS = (256, 512, 1024)
WIDTHS = (96, 192, 384)


class CrossAttention(nn.Module):
    """A = conv(softmax(Q K^T / sqrt(d)) V), with Q from one map and K, V from another, over all pixels."""

    def __init__(self, width: int, heads: int = 8) -> None:
        super().__init__()
        self.heads = heads
        self.head_width = width // heads
        self.query = nn.Conv2d(width, width, 1)
        self.key = nn.Conv2d(width, width, 1, bias=False)  # A bias on K cancels in the softmax.
        self.value = nn.Conv2d(width, width, 1)
        self.out = nn.Conv2d(width, width, 1)

    def forward(self, local: Tensor, context: Tensor) -> Tensor:
        q, k, v = self._split(self.query(local)), self._split(self.key(context)), self._split(self.value(context))
        attended = F.scaled_dot_product_attention(q, k, v, scale=self.head_width**-0.5)[..., : self.head_width]
        merged = attended.transpose(1, 2).reshape(-1, local.shape[2], local.shape[3], self.heads * self.head_width)
        return self.out(merged.permute(0, 3, 1, 2))

    def _split(self, x: Tensor) -> Tensor:
        """(B, C, H, W) to (B, heads, H W, d). Zeros pad d to the multiple of 8 that flash attention needs."""
        x = x.permute(0, 2, 3, 1).reshape(-1, x.shape[2] * x.shape[3], self.heads, self.head_width)
        return F.pad(x, (0, -self.head_width % 8)).transpose(1, 2).contiguous()


class FusionBlock(nn.Module):
    """M = alpha C + beta A at one scale."""

    def __init__(self, cnn_width: int, width: int) -> None:
        super().__init__()
        self.project = nn.Conv2d(cnn_width, width, 1)
        self.attention = CrossAttention(width)
        self.alpha = nn.Parameter(torch.tensor(1.0))
        self.beta = nn.Parameter(torch.tensor(0.1))

    def forward(self, cnn: Tensor, swin: Tensor) -> Tensor:
        local = self.project(cnn)
        if swin.shape[2:] != local.shape[2:]:
            swin = F.interpolate(swin, size=local.shape[2:], mode="bilinear")
        return self.alpha * local + self.beta * self.attention(local, swin)


def fusion_head(num_classes: int) -> nn.Module:
    return nn.Sequential(nn.Linear(sum(WIDTHS), 256), nn.ReLU(), nn.Dropout(0.5), nn.Linear(256, num_classes))


class FusionNet(SliceNetwork):
    """Normalised slices (B, 3, image_size, image_size) to logits (B, num_classes).

    `pretrained` is True for ImageNet weights from the Hugging Face hub, a folder that holds them, or False.
    """

    def __init__(self, num_classes: int = 4, pretrained: bool | str | Path = True, image_size: int = 224) -> None:
        super().__init__(sum(WIDTHS), fusion_head(num_classes))
        self.cnn = resnet50_stages(pretrained)
        self.swin = swin_t_stages(pretrained, image_size)
        self.blocks = nn.ModuleList(map(FusionBlock, CNN_WIDTHS, WIDTHS))

    def embed(self, image: Tensor) -> Tensor:
        cnn, swin = self.cnn(image), self.swin(image)
        pooled = []
        for scale, block in enumerate(self.blocks):
            fused = block(cnn[scale], swin[scale].permute(0, 3, 1, 2))  # timm's Swin maps are (B, H, W, C).
            pooled.append(fused.mean((2, 3)))
        return torch.cat(pooled, 1)

    def last_map(self) -> tuple[nn.Module, int]:
        return self.blocks[-1], 1
