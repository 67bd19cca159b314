"""From a checkpoint to a network that runs: in ONNX Runtime on a CPU, and otherwise in PyTorch.

PyTorch is imported only if it has work to do.
"""

import ctypes
import logging
import os
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from calfuse.errors import CalfuseError
from calfuse.inference.onnx_network import Graph, OnnxNetwork, check_onnx_device, graph_path
from calfuse.inference.predictor import Network
from calfuse.locations import ROOT, Checkpoints, check_present, find_checkpoints

logger = logging.getLogger(__name__)


def open_network(
    checkpoint: Checkpoints = None,
    device: Any = "cpu",
    precision: str = "float32",
    runtime: str = "auto",
    trust_code: bool = False,
    cache_dir: Path | None = None,
    bundle_root: Path = ROOT,
) -> Network:
    """The arguments are the settings of `predict` that have these names."""
    paths = find_checkpoints(checkpoint, bundle_root)
    for path in paths:
        check_present(path)
    in_torch = partial(_load_in_torch, paths, device, precision, trust_code, cache_dir)
    if runtime == "torch" or (runtime == "auto" and not _runs_on_cpu(device)):
        return in_torch()
    check_onnx_device(device)
    if len(paths) > 1 or cache_dir or precision == "bfloat16":
        obstacle = "only PyTorch has ensembles, bfloat16 and a cache of tokens"
    elif not (graph := Graph.beside(paths[0])):
        obstacle = f"{paths[0].name} has no matching {graph_path(paths[0]).name} beside it"
    else:
        return OnnxNetwork(graph, in_torch)
    if runtime == "onnx":
        raise CalfuseError(f"runtime is onnx, which cannot be had here, as {obstacle}. Leave it unset.")
    logger.info("PyTorch runs this model, as %s.", obstacle)
    return in_torch()


def _load_in_torch(paths: list[Path], device: Any, precision: str, trust_code: bool, cache_dir: Path | None) -> Network:
    from calfuse.inference import devices
    from calfuse.inference.torch_network import TorchNetwork
    from calfuse.runs.checkpoint import load_model

    device = devices.choose_device(device)
    devices.use_full_float32(device)
    model = load_model(paths, trust_code=trust_code)
    return TorchNetwork.on(device, model, cache_dir, devices.choose_precision(precision, device))


def _runs_on_cpu(device: Any) -> bool:
    if device != "auto":
        return str(device) == "cpu"
    has_driver = os.path.exists("/dev/kfd") or any(map(_loads, ("libcuda.so.1", "nvcuda.dll")))
    if not (has_driver and find_spec("torch")):
        return True
    from calfuse.inference.devices import choose_device

    return choose_device("auto").type == "cpu"


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True
