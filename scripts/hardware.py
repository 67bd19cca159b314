"""The name of the hardware that a figure was measured on."""

import platform
import re
from pathlib import Path

import torch


def describe_hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    return f"{names[0] if names else platform.machine()}, threads: {torch.get_num_threads()}"
