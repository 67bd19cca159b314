"""Finds, outlines and types brain tumors in MRI, and says whether its confidence holds. For research only."""

from typing import Any

from calfuse.errors import CalfuseError

__all__ = ["CalfuseError", "Classifier"]
__version__ = "0.4.0"


def __getattr__(name: str) -> Any:
    # Importing torch here would cost `calfuse --help` several seconds.
    if name == "Classifier":
        from calfuse.classifier import Classifier

        return Classifier
    raise AttributeError(f"module 'calfuse' has no attribute {name!r}")
