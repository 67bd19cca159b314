"""The run folder and the checkpoint formats."""

from calfuse.runs.checkpoint import load_model

__all__ = ["load_model"]
