"""PyTorch's devices, and joining the other processes under torchrun."""

import ctypes
import logging
import os
import platform
from datetime import timedelta

import torch
import torch.distributed as dist

from calfuse.errors import CalfuseError, first_line
from calfuse.processes import cores, is_main

# The others wait while the first process downloads, audits or writes a report. torchrun ends them all if one dies.
_PATIENCE = timedelta(hours=24)
_MIN_FREE_BYTES = 2**29

logger = logging.getLogger(__name__)


def choose_device(name: str | torch.device) -> torch.device:
    """Turn the `device` setting into this process's device."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() and _gpu_works() else "cpu"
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


def _gpu_works() -> bool:
    """A GPU may be too old for this PyTorch, or be filled by another program."""
    if "LOCAL_RANK" in os.environ:  # Several processes must all take the same kind of device.
        return True
    try:
        torch.ones(_MIN_FREE_BYTES, dtype=torch.uint8, device="cuda")[:8].sum().item()
    except RuntimeError as error:
        logger.warning("Warning: using the CPU, as the GPU cannot be used: %s", first_line(error))
        return False
    return True


def choose_precision(name: str, device: torch.device) -> str:
    if name != "auto":
        return name
    is_fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bfloat16" if is_fast else "float32"


def start(device: torch.device) -> None:
    """Ready this process for work on `device`, and join the others if torchrun started it."""
    torch.set_num_threads(min(torch.get_num_threads(), cores()))
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
        use_full_float32(device)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
    if not is_main():
        logging.disable(logging.WARNING)


def use_full_float32(device: torch.device) -> None:
    """cuDNN would otherwise round convolutions to 10 bits, and a GPU's answers would differ from a CPU's."""
    if device.type == "cuda":
        torch.backends.cudnn.allow_tf32 = False


def keep_freed_memory() -> None:
    """Stop glibc from returning each step's activations to the system, only to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, -1)
        libc.mallopt(mmap_max, 0)
