"""Keeping each checkpoint's graph for later runs. Nothing that goes wrong here costs more than time."""

import contextlib
import hashlib
import logging
import os
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from calfuse.errors import CalfuseError
from calfuse.files import atomic_file
from calfuse.locations import PACKAGE

logger = logging.getLogger(__name__)

_MOST_GRAPHS = 8
# The code that decides what a graph computes.
_SOURCES = ("calibration", "inference", "networks", "preprocessing", "runtime", "transforms")


def graph_key(checkpoints: Sequence[Path], precision: str) -> str:
    """It changes with the checkpoints' content, and with the code that turns them into a graph."""
    sources = [path for name in _SOURCES for path in sorted((PACKAGE / name).glob("*.py"))]
    parts = [precision, version("timm"), version("onnxruntime"), *map(_digest, [*checkpoints, *sources])]
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:32]


def cached_graph(key: str) -> Path | None:
    """A file's name ends with the checksum of its content."""
    with contextlib.suppress(OSError):
        for path in _folder().glob(f"{key}-*.onnx"):
            if path.stem == f"{key}-{_digest(path)}":
                with contextlib.suppress(OSError):
                    path.touch()
                return path
    return None


def keep_graph(key: str, graph: bytes) -> None:
    """The graphs that were used longest ago make room."""
    try:
        with atomic_file(_folder() / f"{key}-{hashlib.sha256(graph).hexdigest()[:32]}.onnx") as file:
            file.write(graph)
        for path in sorted(_folder().glob("*.onnx"), key=os.path.getmtime)[:-_MOST_GRAPHS]:
            path.unlink()
    except (CalfuseError, OSError):
        logger.info("The converted model cannot be kept in %s. XDG_CACHE_HOME can name another place.", _folder())


def _folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "calfuse", "graphs")


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]
