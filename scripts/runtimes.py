"""The benchmark's contenders that run an ONNX graph with a runtime's own settings."""

import importlib
import logging
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from calfuse.export.formats import onnx_function, save_onnx

quantization = importlib.import_module("onnxruntime.quantization")  # After calfuse, which turns its telemetry off.
Network = Callable[[Tensor], Tensor]
NAIVE = ("onnxruntime", "onnxruntime_int8")


class _Samples(quantization.CalibrationDataReader):  # type: ignore[name-defined]
    def __init__(self, images: Tensor) -> None:
        self.images = iter(images.contiguous().split(1))

    def get_next(self) -> dict[str, object] | None:
        return next(({"image": image.numpy()} for image in self.images), None)


def export(network: nn.Module, samples: Tensor, folder: Path) -> None:
    """Write the network as ONNX, and again with its convolutions and linear layers in int8, scaled on `samples`."""
    logging.disable(logging.WARNING)
    with warnings.catch_warnings(action="ignore"):
        save_onnx(network, samples[:1].contiguous(), folder / "float.onnx")
        quantization.quantize_static(
            folder / "float.onnx",
            folder / "int8.onnx",
            _Samples(samples),
            op_types_to_quantize=["Conv", "Gemm", "MatMul"],
            per_channel=True,
            reduce_range=True,  # Without VNNI, sums of full 8-bit products overflow.
            activation_type=quantization.QuantType.QUInt8,
            extra_options={"MatMulConstBOnly": True},
        )
    logging.disable(logging.NOTSET)


def naive(name: str, folder: Path) -> Network:
    """What `export` wrote, with a runtime's own settings. The fusion's graph takes 1 GB a slice, so they go singly."""
    graph = folder / ("int8.onnx" if name.endswith("int8") else "float.onnx")
    network = onnx_function(graph)
    return lambda images: torch.cat([*map(network, images.contiguous().split(1))])
