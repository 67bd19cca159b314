"""A checkpoint made ready for PyTorch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from calfuse import devices
from calfuse.inference.in_torch import TorchNetwork
from calfuse.networks.folding import for_prediction
from calfuse.networks.tokens import cache_tokens
from calfuse.runs import load_model


def load_in_torch(
    checkpoints: Sequence[Path], trust_code: bool, device: Any, precision: str, cache_dir: Path | None
) -> TorchNetwork:
    device = devices.choose_device(device)
    devices.use_full_float32(device)
    model = for_prediction(load_model(checkpoints, trust_code=trust_code), device)
    cache_tokens(model, cache_dir)
    return TorchNetwork(model, devices.choose_precision(precision, device))
