"""The shipped model under each runtime and precision: its speed, and how far its answers move from PyTorch's."""

import argparse
import logging
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import pandas as pd
import torch
from hardware import describe_hardware
from onnxruntime import quantization
from torch import Tensor, nn

from calfuse.datasets.loading import load_slices
from calfuse.datasets.sources import find_unlabelled
from calfuse.export.formats import onnx_function, save_onnx
from calfuse.inference.runtime import Converted, import_openvino
from calfuse.metrics import expected_calibration_error
from calfuse.networks.folding import for_prediction
from calfuse.processes import keep_freed_memory
from calfuse.runs import load_model
from calfuse.transforms.steps import normalise

Network = Callable[[Tensor], Tensor]
NAIVE = ("onnxruntime", "onnxruntime_int8", "openvino", "openvino_int8")
VALIDATION = Path(__file__).parents[1] / "results/locating/shipped/validation/brisc.csv"


class _Samples(quantization.CalibrationDataReader):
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
    if name.startswith("onnxruntime"):
        network = onnx_function(graph)
        return lambda images: torch.cat([*map(network, images.contiguous().split(1))])
    hint = {"INFERENCE_PRECISION_HINT": "bf16" if name.endswith("bfloat16") else "f32"}
    compiled = import_openvino().Core().compile_model(graph, "CPU", hint)
    return lambda images: torch.cat([torch.tensor(compiled(one.numpy())[0]) for one in images.contiguous().split(1)])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--brisc", type=Path, required=True, help="BRISC2025's classification_task folder.")
    brisc = parser.parse_args().brisc
    keep_freed_memory()
    model, rows = for_prediction(load_model(), "cpu"), pd.read_csv(VALIDATION)
    entries = [entry for path in rows["path"] for entry in find_unlabelled(brisc / path)]
    slices = load_slices(entries, model.pipeline(), thumbnails=False)
    images = normalise(slices.grey(slices.table.index.to_numpy()))
    labels = torch.tensor(rows["label"].map(model.describe().classes.index).to_numpy())
    with tempfile.TemporaryDirectory() as work:
        export(load_model().eval(), images[::10], Path(work))
        networks: dict[str, Network] = {"torch": model, "calfuse_openvino": Converted(model)}
        networks["calfuse_openvino_bfloat16"] = Converted(model, "bfloat16")
        networks |= {name: naive(name, Path(work)) for name in NAIVE}
    seconds: dict[str, float] = dict.fromkeys(networks, 0)
    logits: dict[str, list[Tensor]] = {name: [] for name in networks}
    for batch in images.split(16):
        for name, network in networks.items():
            start = time.perf_counter()
            logits[name].append(network(batch))
            seconds[name] += time.perf_counter() - start
    print(f"{len(images)} slices on {describe_hardware(torch.device('cpu'))}")
    answers = torch.cat(logits["torch"]).argmax(1)
    for name, parts in logits.items():
        p = torch.cat(parts).softmax(1)
        changed, ece = (p.argmax(1) != answers).double().mean(), expected_calibration_error(p, labels)
        print(f"{name:26}{len(p) / seconds[name]:6.1f} slices/s {changed:7.2%} of answers changed, ECE {ece:.4f}")


if __name__ == "__main__":
    main()
