"""Keeping a frozen context's tokens on disk."""

import hashlib
import io
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor, nn

from calfuse.files import atomic_file
from calfuse.networks.context import FrozenContext

TOKENS = "tokens"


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
        with FileLock(self.folder / ".lock"), atomic_file(path) as file:  # Several runs may share the folder.
            file.write(buffer.getbuffer())


def cache_tokens(network: nn.Module, cache_dir: Path | None) -> None:
    """Make each frozen context in `network` keep its tokens under `cache_dir`, or with None compute them afresh."""
    for part in network.modules():
        if isinstance(part, FrozenContext):
            part.recall = TokenCache(part, cache_dir / TOKENS) if cache_dir else None
