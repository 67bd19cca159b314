"""Which runtime serves a checkpoint. PyTorch is imported only if it has work to do."""

import ctypes
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from calfuse.checkpoints import Checkpoints, find_checkpoints
from calfuse.errors import CalfuseError
from calfuse.inference.network import Network
from calfuse.locations import ROOT
from calfuse.runtime.cache import cached_graph, graph_key, keep_graph
from calfuse.runtime.in_onnx import NoGraph, OnnxNetwork

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Running:
    """The settings of `predict` that have these names."""

    checkpoint: Checkpoints = None
    device: Any = "cpu"
    precision: str = "float32"
    runtime: str = "auto"
    trust_code: bool = False
    cache_dir: Path | None = None
    bundle_root: Path = ROOT

    def network(self) -> Network:
        return self.in_onnx() or self.in_torch()

    def in_onnx(self, obstacle: str = "") -> Network | None:
        """None if PyTorch is to run it. `obstacle` is a reason for that which the caller knows."""
        obstacle = obstacle or self._obstacle()
        if not obstacle:
            try:
                return OnnxNetwork(self._graph(), self.in_torch)
            except NoGraph as error:
                obstacle = str(error)
                logger.info("PyTorch runs this model, as %s.", obstacle)
        if self.runtime == "onnx" or self.precision == "int8":
            asked = "runtime is onnx" if self.runtime == "onnx" else "precision is int8"
            raise CalfuseError(f"{asked}, which cannot be had here, as {obstacle}. Leave it unset.")
        return None

    def in_torch(self) -> Network:
        from calfuse.runtime.loading import load_in_torch

        return load_in_torch(self._paths(), self.trust_code, self.device, self.precision, self.cache_dir)

    def _obstacle(self) -> str:
        if self.runtime == "torch":
            return "runtime is torch"
        if self.cache_dir or self.precision == "bfloat16":
            return "only PyTorch has bfloat16 and a cache of tokens"
        asked = self.runtime == "onnx" or self.precision == "int8"
        on_cpu = str(self.device) == "cpu" or (self.device == "auto" and (asked or not _sees_gpu()))
        return "" if on_cpu else "the device is no CPU"

    def _paths(self) -> list[Path]:
        return find_checkpoints(self.checkpoint, self.bundle_root)

    def _graph(self) -> Path | bytes:
        precision = self.precision.replace("auto", "float32")
        if missing := [path for path in self._paths() if not os.path.isfile(path)]:
            raise CalfuseError(f"The checkpoint {missing[0]} does not exist.")
        key = graph_key(self._paths(), precision)
        if kept := cached_graph(key):
            return kept
        from calfuse.runtime.converting import convert

        graph = convert(self._paths(), self.trust_code, precision)
        keep_graph(key, graph)
        return graph


def _sees_gpu() -> bool:
    """Without a driver there is none, and PyTorch need not be asked."""
    if not (os.path.exists("/dev/kfd") or any(map(_loads, ("libcuda.so.1", "nvcuda.dll")))):
        return False
    from calfuse.devices import choose_device

    return choose_device("auto").type != "cpu"


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True
