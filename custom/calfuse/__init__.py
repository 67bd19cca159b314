"""Brain MRI slice classification that says whether its confidence holds. For research, not diagnosis."""

from typing import Any

from calfuse.errors import CalfuseError

__all__ = ["CalfuseError", "Classifier"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # Importing torch here would cost `calfuse --help` several seconds.
    if name == "Classifier":
        from calfuse.classifier import Classifier

        return Classifier
    raise AttributeError(f"module 'calfuse' has no attribute {name!r}")
