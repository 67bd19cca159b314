"""TorchScript and ONNX, each checked against the eager model."""

import copy
import io
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn

from calfuse.errors import CalfuseError, first_line
from calfuse.inference.model import Model
from calfuse.phantoms import CLASSES, phantom
from calfuse.transforms.steps import normalise

TOLERANCE = 1e-4


class _Map(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: Tensor) -> Tensor:
        return self.model.outputs(image)["map"].sigmoid()


def export_formats(model: Model, image_size: int, folder: Path) -> dict[str, float]:
    """Write `model.ts` and `model.onnx`, and the same for a map. Returns each one's largest difference from `model`."""
    grey = torch.from_numpy(np.stack([phantom(label, k, size=image_size) for k, label in enumerate(CLASSES)]))
    images = normalise(grey[:, None] / 255).contiguous()
    differences = _export(model, images, folder / "model", "pred")
    return differences | (_export(_Map(model).eval(), images, folder / "map", "map") if model.locates() else {})


def _export(module: nn.Module, images: Tensor, stem: Path, output: str) -> dict[str, float]:
    script, graph = stem.with_suffix(".ts"), stem.with_suffix(".onnx")
    try:
        with warnings.catch_warnings(action="ignore"):
            # `Model.outputs` is plain Python, which only a trace can follow.
            traced = isinstance(module, _Map) and torch.jit.trace(module, images[:2], check_trace=False)
            save_torchscript(traced or module, script)
            scripted = torch.jit.load(script)
            save_onnx(module, images[:2], graph, output)
    except (RuntimeError, torch.jit.frontend.FrontendError) as error:
        raise CalfuseError(f"This network cannot be exported: {first_line(error)} Nothing was packaged.") from error
    loaded = {script.name: scripted, graph.name: onnx_function(graph)}
    return {name: check_export(name, exported, module, images) for name, exported in loaded.items()}


def save_torchscript(model: nn.Module, path: Path) -> None:
    """Without the debug records, which hold the paths of this machine's source files."""
    buffer = io.BytesIO()
    torch.jit.save(torch.jit.script(copy.deepcopy(model)), buffer)  # Scripting may swap a part for its trace.
    with zipfile.ZipFile(buffer) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):
                target.writestr(name, source.read(name))


def save_onnx(model: nn.Module, example: Tensor, path: Path, output: str = "pred") -> None:
    names = {"input_names": ["image"], "output_names": [output]}
    free_batch = {"image": {0: "batch"}, output: {0: "batch"}}
    torch.onnx.export(model, (example,), path, dynamic_axes=free_batch, opset_version=17, dynamo=False, **names)  # type: ignore[arg-type]


def onnx_function(path: Path) -> Callable[[Tensor], Tensor]:
    runtime = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda images: torch.from_numpy(runtime.run(None, {"image": images.numpy()})[0])


@torch.no_grad()
def check_export(name: str, exported: Callable[[Tensor], Tensor], model: nn.Module, images: Tensor) -> float:
    """Compare at two batch sizes, neither of them the one used for export."""
    difference = float(torch.cat([exported(part) - model(part) for part in (images[:1], images[1:])]).abs().max())
    if not difference <= TOLERANCE:
        raise CalfuseError(
            f"{name} differs from the model by {difference:.2g}, over {TOLERANCE:g}. Nothing was packaged."
        )
    return difference
