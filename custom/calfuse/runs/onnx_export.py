"""Writing model.onnx beside model.pt. The graph holds no weights: each points at its bytes in the checkpoint."""

import io
import json
import logging
import struct
import warnings
import zipfile
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper
from onnxruntime import InferenceSession
from torch import Tensor, nn

from calfuse.errors import CalfuseError, first_line
from calfuse.inference import parts
from calfuse.inference.model import Model
from calfuse.inference.onnx_network import CHECKSUM_LENGTH, Graph, graph_path
from calfuse.runs.checkpoint import load_model, read_tensors
from calfuse.scans.files import write_bytes
from calfuse.scans.phantoms import CLASSES, phantom
from calfuse.scans.preprocessing.pipeline import Pipeline
from calfuse.transforms.pipeline import normalise

logger = logging.getLogger(__name__)

# How far an export's logits may lie from the model's.
TOLERANCE = 1e-4
# What ONNX is allowed: an amount, plus a share of the output's largest value, since it rounds in another order.
_LOGIT_TOLERANCE, _OTHER_TOLERANCE = (TOLERANCE, 1e-5), (2e-4, 2e-4)
_TYPES = {torch.float32: TensorProto.FLOAT, torch.float16: TensorProto.FLOAT16}


class Exported(nn.Module):
    """A function of a model and an image, as the module that an exporter needs."""

    def __init__(self, model: Model, function: Callable[[Model, Tensor], Any]) -> None:
        super().__init__()
        self.model, self.function = model, function

    def forward(self, image: Tensor) -> Any:
        return self.function(self.model, image)


def _all_outputs(model: Model, image: Tensor) -> dict[str, Tensor]:
    outputs = model.outputs(image)
    return {"pred": outputs.pop("logits"), **outputs, **model.familiarity(outputs["features"])}


def add_graph(checkpoint: Path) -> None:
    """After `train` or `calibrate`, whose model is still of use without a graph."""
    model = load_model(checkpoint, trust_code=True)
    try:
        if _runs_without_torch(model):
            write_graph(model, checkpoint)
    except CalfuseError as error:
        logger.warning("Warning: %s PyTorch will run this model.", error)


@torch.no_grad()
def write_graph(model: Model, checkpoint: Path) -> float:
    """`model` was loaded from `checkpoint`. Returns the largest difference between the two's logits."""
    module, images, path = Exported(model, _all_outputs).eval(), example_images(model), graph_path(checkpoint)
    try:
        graph = _export(module, images[:2])
        _point_into(checkpoint, graph.graph)
        helper.set_model_props(graph, {"calfuse": json.dumps(asdict(model.facts()))})
        made = Graph(graph.SerializeToString(), checkpoint.read_bytes(), checkpoint.name)
        if _runs_without_torch(model):
            # Protocol buffers may be joined, so the checksum becomes the graph's last field.
            made = made.signed(onnx.ModelProto(doc_string=" " * CHECKSUM_LENGTH).SerializeToString())
        session = made.session()
        # Neither batch size is the one that was traced.
        difference = max(_check(session, module, batch) for batch in (images[:1], images[1:]))
        write_bytes(path, made.content)
        return difference
    except CalfuseError:
        raise
    except Exception as error:  # The exporter and ONNX Runtime share no error type.
        raise CalfuseError(f"This network cannot be exported to ONNX: {first_line(error).rstrip('.')}.") from error


def example_images(model: Model) -> Tensor:
    size = model.describe().image_size
    grey = torch.from_numpy(np.stack([phantom(label, patient, size=size) for patient, label in enumerate(CLASSES)]))
    return normalise(grey[:, None] / 255).contiguous()


def _runs_without_torch(model: Model) -> bool:
    """Whether it needs neither MONAI's transforms nor its user's trust."""
    description = model.describe()
    return bool(Pipeline.of_own_steps(description.transforms, 0)) and not parts.untrusted_targets(description.network)


def _export(module: Exported, images: Tensor) -> onnx.ModelProto:
    names, file = list(module(images)), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module,
            (images,),
            file,  # type: ignore[arg-type]
            input_names=["image"],
            output_names=names,
            dynamic_axes={name: {0: "batch"} for name in ("image", *names)},
            opset_version=20,
            do_constant_folding=False,  # Folded weights would no longer be the checkpoint's.
            dynamo=False,
        )
    return onnx.load_from_string(file.getvalue())


def _point_into(checkpoint: Path, graph: onnx.GraphProto) -> None:
    """Replace each weight by its place in the checkpoint, with a cast if that stores it in half precision."""
    stored, offsets = read_tensors(checkpoint), _offsets(checkpoint)
    for weight in graph.initializer:
        tensor = stored.get(weight.name.removeprefix("model."))
        if tensor is None or tensor.dtype not in _TYPES or (content := tensor.numpy().tobytes()) not in offsets:
            continue
        weight.ClearField("raw_data")
        weight.data_location, weight.data_type = TensorProto.EXTERNAL, _TYPES[tensor.dtype]
        for key, value in {"location": checkpoint.name, "offset": offsets[content], "length": len(content)}.items():
            weight.external_data.add(key=key, value=str(value))
        if tensor.dtype == torch.float16:
            graph.node.insert(0, helper.make_node("Cast", [f"{weight.name}.half"], [weight.name], to=TensorProto.FLOAT))
            weight.name += ".half"


def _offsets(checkpoint: Path) -> dict[bytes, int]:
    """Where each tensor's bytes start. A checkpoint is an uncompressed zip with a member for each."""
    content, offsets = checkpoint.read_bytes(), {}
    with zipfile.ZipFile(checkpoint) as archive:
        for member in archive.infolist():
            # A member's header has 30 bytes, and ends with the lengths of the name and the extra field that follow.
            start = member.header_offset + 30 + sum(struct.unpack_from("<HH", content, member.header_offset + 26))
            offsets[content[start : start + member.file_size]] = start
    return offsets


def _check(session: InferenceSession, module: Exported, images: Tensor) -> float:
    expected = {name: values.numpy() for name, values in module(images).items()}
    found = dict(zip(expected, session.run(None, {"image": images.numpy()}), strict=True))
    gaps = {name: float(np.abs(found[name] - expected[name]).max()) for name in expected if name != "sequence"}
    for name, gap in gaps.items():
        amount, share = _LOGIT_TOLERANCE if name == "pred" else _OTHER_TOLERANCE
        if not gap <= amount + share * np.abs(expected[name]).max():
            raise CalfuseError(f"model.onnx differs from the model by {gap:.2g} in its output {name}.")
    return gaps["pred"]
