"""Time calfuse against the same network as a competent user would write it, at 224 px and batch 16.

Each contender has its own process, so that memory settings and peaks are its own, and they take turns.
"""

import argparse
import importlib
import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import contenders
import torch
import torch.nn.functional as F
from hardware import describe_hardware
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from calfuse.processes import choose_device

JOBS = {
    "train": {"baseline": contenders.plain_training, "calfuse": contenders.calfuse_training},
    "predict": {
        "baseline": contenders.plain_prediction,
        "calfuse": contenders.calfuse_prediction,
        "onnxruntime": contenders.onnx_prediction,
    },
}


def seconds(work: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def serve(pipe: Connection, make: contenders.Contender, folder: Path, device: torch.device) -> None:
    one_pass = make(folder, device)
    while pipe.recv():
        pipe.send(seconds(one_pass, device))
    pipe.send({"peak_memory_gb": _peak_memory() / 1e9, "peak_gpu_memory_gb": torch.cuda.max_memory_allocated() / 1e9})


def _peak_memory() -> int:
    """Linux's getrusage carries the parent's peak over into a child, so ask /proc where there is one."""
    status = Path("/proc/self/status")
    if status.exists():
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    if sys.platform == "win32":
        return importlib.import_module("psutil").Process().memory_info().peak_wset
    return importlib.import_module("resource").getrusage(0).ru_maxrss


def race(job: str, folder: Path, device: torch.device, rounds: int) -> dict[str, dict[str, Any]]:
    context, pipes = multiprocessing.get_context("spawn"), {}
    for name, make in JOBS[job].items():
        pipes[name], theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, make, folder, device)).start()
        theirs.close()

    def ask(name: str, go_on: bool) -> Any:
        pipes[name].send(go_on)
        return pipes[name].recv()

    try:
        # The first round warms up, and is not counted.
        timed = [{name: ask(name, True) for name in pipes} for _ in range(rounds + 1)][1:]
        return {name: {"seconds": [turn[name] for turn in timed], **ask(name, False)} for name in pipes}
    finally:  # If one contender dies, the others would wait for ever.
        for pipe in pipes.values():
            pipe.close()


def matrix_rate(device: torch.device) -> float:
    """The best GFLOP/s of a large product in calfuse's default precision, through either of PyTorch's libraries."""
    size, dtype = (8192, torch.bfloat16) if device.type == "cuda" else (2048, torch.float32)
    a = torch.randn(size, size, device=device, dtype=dtype)
    pixels = a.view(1, size, 1, size).permute(0, 3, 1, 2)
    products = (lambda: a @ a, lambda: F.conv2d(pixels, a[..., None, None]))
    return 2 * size**3 / min(seconds(product, device) for _ in range(10) for product in products) / 1e9


def forward_gflop() -> float:
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        contenders.PlainFusion().eval()(torch.zeros(1, 3, contenders.SIZE, contenders.SIZE))
    return counter.get_total_flops() / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="Where to write the results.")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    device = choose_device(arguments.device)
    slices = contenders.BATCH * (32 if device.type == "cuda" else 1)
    results: dict[str, Any] = {"hardware": describe_hardware(device), "torch": torch.__version__}
    results |= {"matrix_gflops": matrix_rate(device), "forward_gflop": forward_gflop()}
    with tempfile.TemporaryDirectory() as work:
        folder = contenders.write_data(Path(work), slices)
        for job, passes in (("train", 3), ("predict", 1)):  # A backward pass costs two forward ones.
            results[job] = race(job, folder, device, arguments.rounds)
            for name, result in results[job].items():
                rate = slices / statistics.median(result["seconds"])
                share = rate * passes * results["forward_gflop"] / results["matrix_gflops"]
                result |= {"slices_per_second": rate, "share_of_matrix_rate": share}
                memory = result["peak_memory_gb"]
                print(f"{job:8}{name:12}{rate:8.2f} slices/s {share:5.0%} of the matrix rate {memory:5.1f} GB")
            turns = zip(results[job]["baseline"]["seconds"], results[job]["calfuse"]["seconds"], strict=True)
            results[f"{job}_speedup"] = statistics.median(theirs / ours for theirs, ours in turns)
            print(f"{job}_speedup {results[f'{job}_speedup']:.2f}", flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
