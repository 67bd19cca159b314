"""A checkpoint as an ONNX graph, from one grey square to a `Network`'s outputs. It must answer as PyTorch does."""

import io
import json
import logging
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from calfuse.errors import first_line
from calfuse.inference import parts
from calfuse.inference.ensemble import Ensemble
from calfuse.inference.model import Model
from calfuse.networks.folding import for_prediction
from calfuse.phantoms import phantom
from calfuse.preprocessing.pipeline import Pipeline
from calfuse.runs import load_model
from calfuse.runtime.in_onnx import NoGraph, open_session
from calfuse.runtime.quantizing import quantize
from calfuse.transforms.steps import normalise

logger = logging.getLogger(__name__)

# As a share of an output's largest value, plus 1.
_TOLERANCE = {"float32": 2e-4, "int8": 0.2}


class _Graph(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def outputs(self, grey: Tensor) -> dict[str, Tensor]:
        outputs = self.model.outputs(normalise(grey))
        return outputs | self.model.familiarity(outputs["features"])

    def forward(self, grey: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.outputs(grey).values())


def convert(checkpoints: Sequence[Path], trust_code: bool, precision: str) -> bytes:
    model = load_model(checkpoints, trust_code=trust_code)
    for member in model.members() if isinstance(model, Ensemble) else [model]:
        description = member.describe()
        if parts.foreign(description.network) or not Pipeline.of_own_steps(description.transforms, 0):
            raise NoGraph("it has parts that are not calfuse's own")
    logger.info("Converting the model for this processor. Later runs skip this.")
    return graph_of(for_prediction(model, "cpu"), precision)


@torch.no_grad()
def graph_of(model: Model, precision: str = "float32") -> bytes:
    size, module, file = model.describe().image_size, _Graph(model).eval(), io.BytesIO()
    traced, probe = (phantom(label, 0, size=size)[None, None] / np.float32(255) for label in ("no_tumor", "glioma"))
    expected = {name: values.numpy() for name, values in module.outputs(torch.from_numpy(probe)).items()}
    try:
        with warnings.catch_warnings(action="ignore"):
            names = {"input_names": ["grey"], "output_names": list(expected)}
            torch.onnx.export(module, (torch.from_numpy(traced),), file, opset_version=20, dynamo=False, **names)  # type: ignore[arg-type]
        graph = onnx.load_from_string(file.getvalue())
        graph.doc_string = json.dumps(asdict(model.facts()))
        if precision == "int8":
            quantize(graph, [traced, probe])
        content = graph.SerializeToString()
        found = dict(zip(expected, open_session(content).run(None, {"grey": probe}), strict=True))
    except Exception as error:  # The exporter and ONNX Runtime share no error type.
        raise NoGraph(f"its conversion failed: {first_line(error).rstrip('.')}") from error
    for name in expected.keys() - {"kind"}:
        gap = np.abs(found[name] - expected[name]).max()
        if not gap <= _TOLERANCE[precision] * (1 + np.abs(expected[name]).max()):
            raise NoGraph(f"its conversion moved the output {name} by {gap:.2g}")
    return content
