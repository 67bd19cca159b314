"""Keeping a frozen context's tokens on disk while a network trains."""

import hashlib
import io
import shutil
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from ignite.engine import Engine, Events
from torch import Tensor, nn

from calfuse import processes
from calfuse.files import atomic_file
from calfuse.networks.context import FrozenContext

_TOKENS = "tokens"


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
            part.recall = TokenCache(part, cache_dir / _TOKENS) if cache_dir else None


class CacheContext:
    """While the trainer runs, each frozen context in `network` computes a slice's tokens once.

    They stay in `cache_dir` for later runs. Without one they lie in the run folder until training ends.
    """

    def __init__(self, network: nn.Module, run_folder: Path, cache_dir: Path | None = None) -> None:
        self.network, self.run_folder, self.cache_dir = network, run_folder, cache_dir

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.STARTED, lambda: cache_tokens(self.network, self.cache_dir or self.run_folder))
        engine.add_event_handler(Events.COMPLETED, self._finish)

    def _finish(self) -> None:
        cache_tokens(self.network, None)
        processes.gather(None)
        if self.cache_dir is None and processes.is_main():
            shutil.rmtree(self.run_folder / _TOKENS, ignore_errors=True)
