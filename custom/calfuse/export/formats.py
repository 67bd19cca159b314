"""TorchScript and ONNX, each checked against the eager model."""

import io
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn

from calfuse.datasets.phantoms import CLASSES, phantom
from calfuse.errors import CalfuseError, first_line
from calfuse.transforms.steps import normalise

TOLERANCE = 1e-4


def export_formats(model: nn.Module, image_size: int, folder: Path) -> dict[str, float]:
    """Write `model.ts` and `model.onnx`. Returns each one's largest difference in logits from `model`."""
    grey = torch.from_numpy(np.stack([phantom(label, k, size=image_size) for k, label in enumerate(CLASSES)]))
    images = normalise(grey[:, None] / 255).contiguous()
    try:
        with warnings.catch_warnings(action="ignore"):
            save_torchscript(model, folder / "model.ts")
            scripted = torch.jit.load(folder / "model.ts")
            save_onnx(model, images[:2], folder / "model.onnx")
    except (RuntimeError, torch.jit.frontend.FrontendError) as error:
        raise CalfuseError(f"This network cannot be exported: {first_line(error)} Nothing was packaged.") from error
    loaded = {"model.ts": scripted, "model.onnx": onnx_function(folder / "model.onnx")}
    return {name: check_export(name, exported, model, images) for name, exported in loaded.items()}


def save_torchscript(model: nn.Module, path: Path) -> None:
    """Without the debug records, which hold the paths of this machine's source files."""
    buffer = io.BytesIO()
    torch.jit.save(torch.jit.script(model), buffer)
    with zipfile.ZipFile(buffer) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):
                target.writestr(name, source.read(name))


def save_onnx(model: nn.Module, example: Tensor, path: Path) -> None:
    names = {"input_names": ["image"], "output_names": ["pred"]}
    free_batch = {"image": {0: "batch"}, "pred": {0: "batch"}}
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
