"""Devices, and working as one of several processes under torchrun."""

import ctypes
import logging
import os
import platform
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn

from calfuse.errors import CalfuseError

T = TypeVar("T")
# The others wait while the first process downloads, audits or writes a report. torchrun ends them all if one dies.
_PATIENCE = timedelta(hours=24)


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_main() -> bool:
    """Whether this is the one process that writes files and prints."""
    return rank() == 0


def gather(value: T) -> list[T]:
    """Every process's value, by rank. All processes wait here for the slowest."""
    values = [value] * count()
    if count() > 1:
        dist.all_gather_object(values, value)
    return values


def first_on_each_machine(fetch: Callable[[], T]) -> T:
    """Let one process on each machine fill a cache, and the others then read it."""
    first = int(os.environ.get("LOCAL_RANK", 0)) == 0
    fetched = [fetch()] if first else []
    gather(None)
    return fetched[0] if first else fetch()


def parallel(network: nn.Module) -> nn.Module:
    """The network itself in a lone process, or else one that averages gradients with the others."""
    if count() == 1:
        return network
    # timm cuts some backbones off after the last map that is wanted, and leaves the rest's later layers unused.
    unused = any(type(part).__name__.endswith(("Features", "FeatureGetterNet")) for part in network.modules())
    return nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view=True, find_unused_parameters=unused)


def choose_device(name: str | torch.device) -> torch.device:
    """Turn the `device` setting into this process's device."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda":
        # One named GPU cannot be meant for several processes.
        if device.index is None or int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        if device.index >= torch.cuda.device_count():
            raise CalfuseError(f"device is {device}, but PyTorch sees {torch.cuda.device_count()} GPUs. Use cpu.")
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise CalfuseError("device is mps, but PyTorch sees no Apple GPU. Use cpu.")
    return device


def start(device: torch.device) -> None:
    """Ready this process for work on `device`, and join the others if torchrun started it."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
        use_full_float32(device)
    else:
        keep_freed_memory()
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
    if not is_main():
        logging.disable(logging.WARNING)


def use_full_float32(device: torch.device) -> None:
    """cuDNN would otherwise round convolutions to 10 bits, and a GPU's answers would differ from a CPU's."""
    if device.type == "cuda":
        torch.backends.cudnn.allow_tf32 = False


def finish() -> None:
    if dist.is_initialized():
        # gloo's threads must let go of the last exchange's tensors before Python exits, or the process aborts.
        dist.barrier()
        dist.destroy_process_group()


def keep_freed_memory() -> None:
    """Stop glibc from returning each step's activations to the system, only to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, -1)
        libc.mallopt(mmap_max, 0)
