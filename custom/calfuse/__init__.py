"""Finds, outlines and types brain tumors in MRI, and says whether its confidence holds. For research only."""

import getpass
import os
from typing import Any

from calfuse.errors import CalfuseError

__all__ = ["CalfuseError", "Classifier"]
__version__ = "0.6.0"

# ONNX Runtime reports its use to its maker, unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
try:
    getpass.getuser()
except (KeyError, OSError):  # A container may run under a user id that has no name, and MONAI asks for one on import.
    os.environ["USER"] = "user"


def __getattr__(name: str) -> Any:
    # Every module imports this one, and `calfuse --help` needs none of what a Classifier does.
    if name == "Classifier":
        from calfuse.classifier import Classifier

        return Classifier
    raise AttributeError(f"module 'calfuse' has no attribute {name!r}")
