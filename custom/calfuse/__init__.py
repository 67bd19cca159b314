"""Brain MRI slice classification that says whether its confidence holds. For research, not diagnosis."""

import sys
from typing import Any

from calfuse.errors import CalfuseError
from calfuse.released import OldNames

__all__ = ["CalfuseError", "Classifier"]
__version__ = "0.2.0"

sys.meta_path.insert(0, OldNames())


def __getattr__(name: str) -> Any:
    # Importing torch here would cost `calfuse --help` several seconds.
    if name == "Classifier":
        from calfuse.classifier import Classifier

        return Classifier
    raise AttributeError(f"module 'calfuse' has no attribute {name!r}")
