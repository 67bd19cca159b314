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
from collections import Counter
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import contenders
import runtimes
import torch
import torch.nn.functional as F
from hardware import describe_hardware
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from calfuse.processes import choose_device

SIDES = {
    "train": {"baseline": contenders.plain_training, "calfuse": contenders.calfuse_training},
    "predict": {"baseline": contenders.plain_prediction, "calfuse": contenders.calfuse_prediction},
}
# By a word in the operator's name.
KINDS = {"attention": "fused attention", "conv": "products", "mm": "products", "norm": "norms", "adam": "optimiser"}


def named(side: str, precision: str) -> str:
    return side if precision == "float32" else f"{side}_{precision}"


def line_up(job: str, device: torch.device, precisions: list[str]) -> dict[str, contenders.Contender]:
    sides = SIDES[job]
    field: dict[str, contenders.Contender] = {
        named(side, precision): partial(make, precision=precision)
        for precision in precisions
        for side, make in sides.items()
    }
    if device.type == "cuda":
        field["baseline_tf32"] = partial(sides["baseline"], precision="tf32")
    elif job == "predict":
        for precision in precisions:
            ours = partial(contenders.calfuse_prediction, precision=precision, runtime="openvino")
            field[named("calfuse_openvino", precision)] = ours
        for name in (*runtimes.NAIVE, *["openvino_bfloat16"] * ("bfloat16" in precisions)):
            field[name] = partial(contenders.naive_prediction, runtime=name)
    return field


def speedups(job: str, device: torch.device, timed: dict[str, dict[str, Any]]) -> dict[str, float]:
    """Medians of the rounds' ratios: at each equal precision, at each side's default, and with OpenVINO."""
    on_gpu = device.type == "cuda"
    ours = "calfuse_bfloat16" if on_gpu and job == "train" and "calfuse_bfloat16" in timed else "calfuse"
    pairs = {p: (named("baseline", p), named("calfuse", p)) for p in ("float32", "bfloat16")}
    pairs["defaults"] = "baseline_tf32" if on_gpu else "baseline", ours
    if "calfuse_openvino" in timed:
        pairs |= {f"openvino against {name}": (name, "calfuse_openvino") for name in ("baseline", *runtimes.NAIVE)}
    return {
        title: statistics.median(a / b for a, b in zip(*(timed[name]["seconds"] for name in pair), strict=True))
        for title, pair in pairs.items()
        if set(pair) <= set(timed)
    }


def seconds(work: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def profile(work: Callable[[], object]) -> dict[str, float]:
    """The share of the time in PyTorch's CPU operators that each kind takes, backward passes included."""
    with torch.profiler.profile() as profiler:
        work()
    spent: Counter[str] = Counter()
    for event in profiler.key_averages():
        kind = next((kind for word, kind in KINDS.items() if word in event.key), "other")
        spent[kind] += event.self_cpu_time_total
    return {kind: part / spent.total() for kind, part in spent.most_common()}


def serve(pipe: Connection, make: contenders.Contender, folder: Path, device: torch.device, profiled: bool) -> None:
    one_pass = make(folder, device)
    pipe.send(None)
    while pipe.recv():
        pipe.send(seconds(one_pass, device))
    peaks = {"peak_memory_gb": _peak_memory() / 1e9, "peak_gpu_memory_gb": torch.cuda.max_memory_allocated() / 1e9}
    pipe.send(peaks | {"profile": profile(one_pass) if profiled else {}})


def _peak_memory() -> int:
    """Linux's getrusage carries the parent's peak over into a child, so ask /proc where there is one."""
    status = Path("/proc/self/status")
    if status.exists():
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    if sys.platform == "win32":
        return importlib.import_module("psutil").Process().memory_info().peak_wset
    return importlib.import_module("resource").getrusage(0).ru_maxrss


def race(field: dict[str, contenders.Contender], folder: Path, device: torch.device, rounds: int) -> dict[str, Any]:
    context, pipes = multiprocessing.get_context("spawn"), {}
    for name, make in field.items():
        pipes[name], theirs = context.Pipe()
        profiled = name == "calfuse" and device.type == "cpu"
        context.Process(target=serve, args=(theirs, make, folder, device, profiled)).start()
        theirs.close()

    def ask(name: str, go_on: bool) -> Any:
        pipes[name].send(go_on)
        return pipes[name].recv()

    try:
        for pipe in pipes.values():
            pipe.recv()
        # The first round warms up, and is not counted.
        timed = [{name: ask(name, True) for name in pipes} for _ in range(rounds + 1)][1:]
        return {name: {"seconds": [turn[name] for turn in timed], **ask(name, False)} for name in pipes}
    finally:  # If one contender dies, the others would wait for ever.
        for pipe in pipes.values():
            pipe.close()


def matrix_rate(device: torch.device) -> float:
    """The best GFLOP/s of a large product in calfuse's training precision, through either of PyTorch's libraries."""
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
    parser.add_argument("--bfloat16", action="store_true", help="Time it on a CPU too, where it needs AVX-512 BF16.")
    arguments = parser.parse_args()
    device = choose_device(arguments.device)
    halved = arguments.bfloat16 or (device.type == "cuda" and torch.cuda.is_bf16_supported(False))
    precisions = ["float32", "bfloat16"] if halved else ["float32"]
    slices = contenders.BATCH * (32 if device.type == "cuda" else 1)
    results: dict[str, Any] = {"hardware": describe_hardware(device), "torch": torch.__version__}
    results |= {"matrix_gflops": matrix_rate(device), "forward_gflop": forward_gflop()}
    with tempfile.TemporaryDirectory() as work:
        folder = contenders.write_data(Path(work), slices)
        if device.type != "cuda":
            contenders.export_plain(folder)
        for job, passes in (("train", 3), ("predict", 1)):  # A backward pass costs two forward ones.
            results[job] = race(line_up(job, device, precisions), folder, device, arguments.rounds)
            for name, result in results[job].items():
                rate = slices / statistics.median(result["seconds"])
                share = rate * passes * results["forward_gflop"] / results["matrix_gflops"]
                result |= {"slices_per_second": rate, "share_of_matrix_rate": share}
                memory = result["peak_memory_gb"]
                print(f"{job:8}{name:26}{rate:8.2f} slices/s {share:5.0%} of the matrix rate {memory:5.1f} GB")
            ratios = results[f"{job}_speedups"] = speedups(job, device, results[job])
            results[f"{job}_speedup"] = ratios[
                "bfloat16" if job == "train" and device.type == "cuda" and halved else "float32"
            ]
            print(*(f"{job} speedup, {title}: {ratio:.2f}" for title, ratio in ratios.items()), sep="\n")
            print(
                *(f"{kind} {part:.0%}" for kind, part in results[job]["calfuse"]["profile"].items()),
                sep=", ",
                flush=True,
            )
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
