"""Each runtime's time for a slice on this CPU, for the shipped network and the paper's.

OpenVINO is timed too if it is installed, which calfuse does not ask for.
"""

import importlib.util
import sys
import time
from collections.abc import Callable

import numpy as np
import torch
from benchmark import matrix_rate
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from calfuse.inference.description import Description
from calfuse.inference.in_torch import TorchNetwork
from calfuse.inference.model import Model
from calfuse.networks import FusionNet
from calfuse.networks.folding import for_prediction
from calfuse.phantoms import CLASSES, phantom
from calfuse.processes import cores
from calfuse.runs import load_model
from calfuse.runtime.converting import graph_of
from calfuse.runtime.in_onnx import OnnxNetwork

SIZE, SLICES, ROUNDS = 224, 16, 5
Run = Callable[[np.ndarray], object]


def in_openvino(graph: bytes) -> Run:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # Or importing it would report home.
    openvino = importlib.import_module("openvino")
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": cores(), "NUM_STREAMS": str(cores())}
    core = openvino.Core()
    queue = openvino.AsyncInferQueue(core.compile_model(core.read_model(graph), "CPU", options), cores())
    return lambda grey: ([queue.start_async(one[None, None]) for one in grey], queue.wait_all())


def race(title: str, model: Model) -> None:
    grey = np.stack([phantom("glioma", seed, size=SIZE) for seed in range(SLICES)]) / np.float32(255)
    plain, graph = TorchNetwork(model), graph_of(model)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        plain(grey[:1])
    work = counter.get_total_flops() / 1e9
    field: dict[str, Run] = {
        "PyTorch": plain,
        "ONNX Runtime": OnnxNetwork(graph, lambda: plain),
        "ONNX Runtime, int8": OnnxNetwork(graph_of(model, "int8"), lambda: plain),
    }
    field |= {"OpenVINO": in_openvino(graph)} if importlib.util.find_spec("openvino") else {}
    times: dict[str, list[float]] = {name: [] for name in field}
    rate = 0.0
    for _ in range(ROUNDS + 1):  # In turns, as a shared machine's speed drifts. The first round warms up.
        rate = max(rate, matrix_rate(torch.device("cpu")))
        for name, run in field.items():
            start = time.perf_counter()
            run(grey)
            times[name].append((time.perf_counter() - start) / SLICES)
    print(f"The best matrix product ran at {rate:.0f} GFLOP/s in float32.")
    for name, own in times.items():
        each = float(np.median(own[1:]))
        print(f"{title}, {work:.1f} GFLOP: {name:20}{1000 * each:5.0f} ms, {work / each / rate:.0%} of the matrix rate")


def main() -> None:
    race("Shipped", for_prediction(load_model(), "cpu"))
    race("Fusion", for_prediction(Model(FusionNet(4, False, SIZE), Description("fusion", [*CLASSES], SIZE)), "cpu"))


if __name__ == "__main__":
    main()
