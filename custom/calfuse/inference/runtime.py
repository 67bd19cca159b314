"""Running a model on a CPU through OpenVINO, which the `fast` extra installs."""

import importlib
import importlib.util
import io
import logging
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from calfuse.errors import CalfuseError, first_line
from calfuse.inference.model import Model
from calfuse.inference.predictor import Outputs
from calfuse.phantoms import phantom
from calfuse.transforms.steps import normalise

logger = logging.getLogger(__name__)

# Converting a network takes several seconds, which fewer slices do not win back.
LEAST_SLICES = 1000
# For probabilities.
_TOLERANCE = {"float32": 1e-4, "bfloat16": 0.1}


def with_runtime(model: Any, runtime: str, precision: str, slices: int) -> Any:
    """What an evaluator should run. With `auto`, a model that cannot be converted stays as it is."""
    installed = importlib.util.find_spec("openvino") is not None
    suits = isinstance(model, Model) and model.description.device.type == "cpu"
    if runtime == "torch" or (runtime == "auto" and not (installed and suits and slices >= LEAST_SLICES)):
        return model
    if not installed:
        raise CalfuseError('runtime is openvino, which is not installed. In a checkout, run pip install ".[fast]".')
    if not suits:
        raise CalfuseError("runtime is openvino, which runs a checkpoint's model on a CPU. Pass --device cpu.")
    try:
        converted = Converted(model, precision)
    except Exception as error:  # The network may be the user's, and the exporter and OpenVINO share no error type.
        problem = f"OpenVINO cannot run this network: {first_line(error).rstrip('.')}."
        if runtime != "auto":
            raise CalfuseError(f"{problem} Pass --runtime torch.") from error
        logger.warning("Warning: %s PyTorch runs it.", problem)
        return model
    logger.info("Running the network through OpenVINO.")
    return converted


def import_openvino() -> Any:
    """Importing it reports to Google Analytics, unless its telemetry package cannot be imported."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    return importlib.import_module("openvino")


class Converted(nn.Module):
    """A model's `outputs`, calibration and all. Each thread takes one slice at a time, which then fits its cache."""

    def __init__(self, model: Model, precision: str = "float32") -> None:
        super().__init__()
        self.model, self.describe = model, model.describe
        grey = torch.from_numpy(phantom("glioma", 0, size=model.describe().image_size))[None, None] / 255
        probe = normalise(grey).contiguous()
        with torch.no_grad():
            expected = model.outputs(probe)
        self.names, self.shape = list(expected), probe.shape[1:]
        self.queue = _compile(_to_onnx(model, probe), precision)
        gap = (self.outputs(probe)["logits"].softmax(1) - expected["logits"].softmax(1)).abs().max()
        if not gap <= _TOLERANCE[precision]:
            raise ValueError(f"its probabilities differ from PyTorch's by {gap:.2g}")

    def outputs(self, image: Tensor) -> Outputs:
        if image.shape[1:] != self.shape:  # A config's own transform has resized it.
            return self.model.outputs(image)
        found: dict[int, list[Tensor]] = {}
        self.queue.set_callback(lambda request, row: found.update({row: _copied(request.output_tensors)}))
        for row, one in enumerate(image.float().contiguous().numpy()):
            self.queue.start_async(one[None], row)
        self.queue.wait_all()
        return {name: torch.cat([found[row][k] for row in range(len(image))]) for k, name in enumerate(self.names)}

    def forward(self, image: Tensor) -> Tensor:
        return self.outputs(image)["logits"]


class _AsTuple(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.model.outputs(image).values())


def _to_onnx(model: Model, example: Tensor) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(_AsTuple(model).eval(), (example,), buffer, opset_version=17, dynamo=False)  # type: ignore[arg-type]
    return buffer.getvalue()


def _compile(graph: bytes, precision: str) -> Any:
    openvino, threads = import_openvino(), torch.get_num_threads()
    options = {
        "INFERENCE_PRECISION_HINT": "bf16" if precision == "bfloat16" else "f32",
        "INFERENCE_NUM_THREADS": threads,
        "NUM_STREAMS": str(threads),
        "ENABLE_CPU_PINNING": False,  # Under torchrun, every process would pin itself to the same cores.
    }
    core = openvino.Core()
    return openvino.AsyncInferQueue(core.compile_model(core.read_model(graph), "CPU", options), threads)


def _copied(tensors: Sequence[Any]) -> list[Tensor]:
    """A request writes its next slice's outputs over these."""
    return [torch.tensor(tensor.data) for tensor in tensors]
