"""The network of "A calibration-aware hierarchical CNN-SWIN fusion framework for robust Cross-Dataset brain MRI
analysis": at three scales, ResNet50 features query Swin-T features."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from calfuse.errors import CalfuseError
from calfuse.networks.backbones import channels_first, channels_last, stages
from calfuse.networks.base import SliceNetwork

WIDTHS = (96, 192, 384)
_OPTIONS: dict[str, tuple[str | int, ...]] = {
    "attention": ("exact", "sampled"),
    "fusion": ("attention", "addition", "concatenation"),
    "scales": (1, 2, 3),
}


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
    """M = alpha C + beta A at one scale, as in the paper.

    Attention lets a cell draw on all of the context S, but does not give it the token at its own place. `add` does:
    M = alpha C + beta A + gamma S. Without `attend` there is no A.

    With a `step` over 1, A is replaced by its mean over every `step`-th row and column. Each query attends on its own,
    so a grid that starts at a random place estimates the mean of M without bias, and that is all that the head reads.
    """

    def __init__(
        self,
        cnn_width: int,
        width: int,
        context_width: int | None = None,
        attend: bool = True,
        add: bool = False,
        step: int = 1,
    ) -> None:
        super().__init__()
        self.project = nn.Conv2d(cnn_width, width, 1)
        self.adapt = nn.Conv2d(context_width, width, 1) if context_width and context_width != width else nn.Identity()
        self.attention = CrossAttention(width) if attend else None
        self.alpha = nn.Parameter(torch.tensor(1.0))
        self.beta = nn.Parameter(torch.tensor(0.1)) if attend else None
        self.gamma = nn.Parameter(torch.tensor(1.0)) if add else None
        self.step = step

    def forward(self, cnn: Tensor, swin: Tensor) -> Tensor:
        local = self.project(cnn)
        swin = _resized(self.adapt(swin), local)
        fused = self.alpha * local
        if self.attention is not None and self.beta is not None:
            attended = self.attention(self._queries(local), swin)
            fused = fused + self.beta * (attended if self.step == 1 else attended.mean((2, 3), keepdim=True))
        if self.gamma is not None:
            fused = fused + self.gamma * swin
        return fused

    def _queries(self, local: Tensor) -> Tensor:
        if self.step == 1:
            return local
        row = column = self.step // 2
        if self.training:
            start = torch.randint(self.step, (2,))
            row, column = int(start[0]), int(start[1])
        return local[:, :, row :: self.step, column :: self.step]


class ConcatenationBlock(nn.Module):
    """M = conv(concat(C, S)), an ablation of the attention."""

    def __init__(self, cnn_width: int, width: int, context_width: int) -> None:
        super().__init__()
        self.project = nn.Conv2d(cnn_width, width, 1)
        self.mix = nn.Conv2d(width + context_width, width, 1)

    def forward(self, cnn: Tensor, swin: Tensor) -> Tensor:
        local = self.project(cnn)
        return self.mix(torch.cat([local, _resized(swin, local)], 1))


def _resized(context: Tensor, like: Tensor) -> Tensor:
    if context.shape[2:] == like.shape[2:]:
        return context
    return F.interpolate(context, size=like.shape[2:], mode="bilinear")


def fusion_head(num_classes: int, width: int = sum(WIDTHS)) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 256), nn.ReLU(), nn.Dropout(0.5), nn.Linear(256, num_classes))


class FusionNet(SliceNetwork):
    """Normalised slices (B, 3, image_size, image_size) to logits (B, num_classes).

    `pretrained` is True for ImageNet weights from the Hugging Face hub, a folder that holds them, or False. Any timm
    model can take the place of either branch. `attention` is `exact`, or `sampled` for as many queries at each scale
    as the coarsest has. For ablations, `fusion` is `addition` or `concatenation`, and `scales` keeps only the coarsest.
    """

    def __init__(
        self,
        num_classes: int = 4,
        pretrained: bool | str | Path = True,
        image_size: int = 224,
        local: str = "resnet50",
        context: str = "swin_t",
        attention: str = "exact",
        fusion: str = "attention",
        scales: int = 3,
    ) -> None:
        for name, value in {"attention": attention, "fusion": fusion, "scales": scales}.items():
            if value not in _OPTIONS[name]:
                raise CalfuseError(f"{name} must be one of {', '.join(map(str, _OPTIONS[name]))}, not {value!r}.")
        super().__init__(sum(WIDTHS[-scales:]), fusion_head(num_classes, sum(WIDTHS[-scales:])))
        self.cnn, self.swin = (stages(name, pretrained, image_size) for name in (local, context))
        self.permute = channels_last(self.cnn), channels_last(self.swin)
        self.first_scale = len(WIDTHS) - scales
        self.blocks = nn.ModuleList()
        strides = self.cnn.feature_info.reduction()
        for scale in range(self.first_scale, len(WIDTHS)):
            widths = self.cnn.feature_info.channels()[scale], WIDTHS[scale], self.swin.feature_info.channels()[scale]
            if fusion == "concatenation":
                self.blocks.append(ConcatenationBlock(*widths))
            else:
                step = strides[-1] // strides[scale] if attention == "sampled" else 1
                self.blocks.append(FusionBlock(*widths, fusion == "attention", fusion == "addition", step))

    def maps(self, image: Tensor) -> list[Tensor]:
        cnn, swin = channels_first(self.cnn(image), self.permute[0]), channels_first(self.swin(image), self.permute[1])
        fused = []
        for index, block in enumerate(self.blocks):
            fused.append(block(cnn[self.first_scale + index], swin[self.first_scale + index]))
        return fused

    def embed(self, image: Tensor) -> Tensor:
        return torch.cat([fused.mean((2, 3)) for fused in self.maps(image)], 1)

    def last_map(self) -> tuple[nn.Module, int]:
        return self.blocks[-1], 1
