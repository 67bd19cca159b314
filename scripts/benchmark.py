"""Time calfuse against the same network as a competent user would write it, at 224 px and batch 16.

Each contender has its own process, so that memory settings and peaks are its own, and they take turns. Each precision
has its own race, since all the contenders together would not fit in memory.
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
from operator import truediv
from pathlib import Path
from typing import Any

import contenders
import torch
import torch.nn.functional as F
from hardware import describe_hardware
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from calfuse.inference.devices import choose_device

SIDES = {
    "train": {"baseline": contenders.plain_training, "calfuse": contenders.calfuse_training},
    "predict": {"baseline": contenders.plain_prediction, "calfuse": contenders.calfuse_prediction},
}
# By a word in the operator's name.
KINDS = {"attention": "fused attention", "conv": "products", "mm": "products", "norm": "norms", "adam": "optimiser"}


def named(side: str, precision: str) -> str:
    return side if precision == "float32" else f"{side}_{precision}"


def default_baseline(device: torch.device) -> str:
    return "baseline_tf32" if device.type == "cuda" else "baseline"


def line_up(job: str, device: torch.device, precision: str) -> dict[str, contenders.Contender]:
    """Both sides at one precision, with the baseline at PyTorch's default."""
    sides, on_gpu = SIDES[job], device.type == "cuda"
    field: dict[str, contenders.Contender] = {
        default_baseline(device): partial(sides["baseline"], precision="tf32" if on_gpu else "float32")
    }
    field |= {named(side, precision): partial(make, precision=precision) for side, make in sides.items()}
    if not on_gpu:  # There, calfuse samples its attention unless told otherwise.
        field[named("calfuse_exact", precision)] = partial(sides["calfuse"], precision=precision, attention="exact")
    if job == "predict" and not on_gpu and precision == "float32":
        field["calfuse_onnx"] = partial(sides["calfuse"], precision=precision, runtime="onnx")
    return field


def speedups(timed: dict[str, dict[str, Any]]) -> dict[str, float]:
    """Each form of calfuse against each other contender, as the median of the rounds' ratios."""
    ours = [name for name in timed if name.startswith("calfuse")]
    return {
        f"{name} against {other}": statistics.median(map(truediv, timed[other]["seconds"], timed[name]["seconds"]))
        for name in ours
        for other in timed
        if other not in ours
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
        profiled = name in ("calfuse", "calfuse_bfloat16") and device.type == "cpu"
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


def measure(
    job: str, device: torch.device, precisions: list[str], folder: Path, rounds: int, results: dict[str, Any]
) -> None:
    """Print one job's races, and add them to `results`."""
    work = results["forward_gflop"] * (3 if job == "train" else 1)  # A backward pass costs two forward ones.
    ratios: dict[str, float] = {}
    for precision in precisions:
        timed = race(line_up(job, device, precision), folder, device, rounds)
        for name, result in timed.items():
            rate = results["slices"] / statistics.median(result["seconds"])
            share, memory = rate * work / results["matrix_gflops"], result["peak_memory_gb"]
            result |= {"slices_per_second": rate, "share_of_matrix_rate": share}
            print(f"{job:8}{name:26}{rate:8.2f} slices/s {share:5.0%} of the matrix rate {memory:5.1f} GB")
            if result["profile"]:
                print(" " * 8 + ", ".join(f"{kind} {part:.0%}" for kind, part in result["profile"].items()))
        print(*(f"{job:8}{pair}: {ratio:.2f}" for pair, ratio in speedups(timed).items()), sep="\n", flush=True)
        results[job] = timed | results.get(job, {})
        ratios |= speedups(timed)
    default = precisions[-1] if job == "train" and device.type == "cuda" else "float32"
    for key, other in (("speedup", named("baseline", default)), ("speedup_at_defaults", default_baseline(device))):
        results[f"{job}_{key}"] = ratios[f"{named('calfuse', default)} against {other}"]
        print(f"{job}_{key} {results[f'{job}_{key}']:.2f}")
    results[f"{job}_speedups"] = ratios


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
    results: dict[str, Any] = {"hardware": describe_hardware(device), "torch": torch.__version__}
    results["slices"] = contenders.BATCH * (32 if device.type == "cuda" else 1)
    results |= {"matrix_gflops": matrix_rate(device), "forward_gflop": forward_gflop()}
    kind = "bfloat16" if device.type == "cuda" else "float32"
    print(f"{results['hardware']}. The matrix rate is {results['matrix_gflops']:.0f} GFLOP/s in {kind}.")
    with tempfile.TemporaryDirectory() as work:
        folder = contenders.write_data(Path(work), results["slices"])
        for job in SIDES:
            measure(job, device, precisions, folder, arguments.rounds, results)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
