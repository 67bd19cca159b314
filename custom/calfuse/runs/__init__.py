"""Run folders, checkpoints, their ONNX graphs, and the packaged bundle."""

from typing import Any


def __getattr__(name: str) -> Any:
    # The configs name `calfuse.runs.load_model`. It needs PyTorch, which the other modules here may not import.
    if name == "load_model":
        from calfuse.runs.checkpoint import load_model

        return load_model
    raise AttributeError(f"module 'calfuse.runs' has no attribute {name!r}")
