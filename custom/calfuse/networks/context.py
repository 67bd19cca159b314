"""A pretrained model that is never trained further, and tells a smaller network what each place shows."""

import hashlib
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from calfuse.networks import backbones
from calfuse.networks.backbones import use_pointwise_linear
from calfuse.scans.files import atomic_file, locked

TOKENS = "tokens"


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


class TokenCache:
    """A context's tokens in half precision, in one file for each slice, named by the weights and the pixels.

    Tokens that a bfloat16 training step computed are kept apart, so that validation never reads them.
    """

    def __init__(self, context: FrozenContext, folder: Path) -> None:
        weights = hashlib.sha256()
        for tensor in context.state_dict().values():
            weights.update(tensor.cpu().contiguous().numpy())
        self.context, self.folder = context, folder / weights.hexdigest()[:16]

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        names = [hashlib.sha256(image).hexdigest()[:32] for image in images.cpu().contiguous().numpy()]
        suffix = "-bfloat16.npy" if torch.is_autocast_enabled(images.device.type) else ".npy"
        files = [self.folder / f"{name}{suffix}" for name in names]
        if new := [row for row, file in enumerate(files) if not file.exists()]:
            made = self.context.tokens(images[new]).permute(0, 2, 3, 1).half().cpu().numpy()
            for row, tokens in zip(new, made, strict=True):
                self._keep(tokens, files[row])
        kept = torch.from_numpy(np.stack([np.load(file) for file in files]))
        return kept.to(images.device).float().permute(0, 3, 1, 2)

    def _keep(self, tokens: np.ndarray, path: Path) -> None:
        buffer = io.BytesIO()
        np.save(buffer, tokens)
        with locked(self.folder / ".lock"), atomic_file(path) as file:  # Several runs may share the folder.
            file.write(buffer.getbuffer())


def cache_tokens(network: nn.Module, cache_dir: Path | None) -> None:
    """Make each frozen context in `network` keep its tokens under `cache_dir`, or with None compute them afresh."""
    for part in network.modules():
        if isinstance(part, FrozenContext):
            part.recall = TokenCache(part, cache_dir / TOKENS) if cache_dir else None
