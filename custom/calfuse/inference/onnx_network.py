"""A checkpoint's ONNX graph, run by ONNX Runtime. It needs neither PyTorch nor MONAI.

The graph lies beside the checkpoint, as model.onnx beside model.pt, and reads its weights from that file. It ends
with a checksum of both, since its offsets hold for one exact file.
"""

import functools
import hashlib
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from calfuse.errors import CalfuseError
from calfuse.inference.predictor import ModelInfo, Network, Outputs, concatenate_outputs
from calfuse.processes import cores
from calfuse.scans.preprocessing.pipeline import IMAGENET_MEAN, IMAGENET_STD, Pipeline

CHECKSUM_LENGTH = 64
# The paper's network takes most of a gigabyte for each slice in work.
_MAX_AT_ONCE = 4


class OnnxNetwork:
    """Each core takes one slice at a time, so no answer depends on its batch. `in_torch` loads the same model."""

    def __init__(self, graph: "Graph", in_torch: Callable[[], Network]) -> None:
        at_once = min(cores(), _MAX_AT_ONCE)
        self.session = graph.session(threads=cores() - at_once + 1, batch_size=1)
        self.workers = ThreadPoolExecutor(at_once)
        self.in_torch = functools.cache(in_torch)
        self.names = ["logits", *(output.name for output in self.session.get_outputs()[1:])]
        self.info = ModelInfo(**json.loads(self.session.get_modelmeta().custom_metadata_map["calfuse"]))
        pipeline = Pipeline.of_own_steps(self.info.description.transforms, self.info.description.image_size)
        assert pipeline, "No other model's graph gets a checksum."
        self.pipeline = pipeline

    def __call__(self, grey: np.ndarray) -> Outputs:
        return concatenate_outputs(self.workers.map(self._one, grey))

    def heat(self, grey: np.ndarray, answer: int) -> np.ndarray:
        return self.in_torch().heat(grey, answer)

    def _one(self, square: np.ndarray) -> Outputs:
        image = np.stack([(square - mean) / std for mean, std in zip(IMAGENET_MEAN, IMAGENET_STD, strict=True)])
        return dict(zip(self.names, self.session.run(None, {"image": image[None]}), strict=True))


def check_onnx_device(device: Any) -> None:
    if str(device) not in ("auto", "cpu"):
        raise CalfuseError(f"runtime is onnx, which runs only on a CPU, and device is {device}. Leave one unset.")


def graph_path(checkpoint: Path) -> Path:
    return checkpoint.with_suffix(".onnx")


@dataclass(frozen=True)
class Graph:
    """A graph and its checkpoint, whose file has this `name`. Both are read once, so no later write can part them."""

    content: bytes
    weights: bytes
    name: str

    @classmethod
    def beside(cls, checkpoint: Path) -> "Graph | None":
        """If it was made from this very file, and is intact."""
        if not (checkpoint.is_file() and graph_path(checkpoint).is_file()):
            return None
        graph = cls(graph_path(checkpoint).read_bytes(), checkpoint.read_bytes(), checkpoint.name)
        return graph if graph.content[-CHECKSUM_LENGTH:] == graph.checksum() else None

    def checksum(self) -> bytes:
        """What the content must end with."""
        digest = hashlib.sha256(self.content[:-CHECKSUM_LENGTH] + ascii(self.name).encode())
        digest.update(self.weights)
        return digest.hexdigest().encode()

    def signed(self, field: bytes) -> "Graph":
        """With a last field, whose end the checksum then fills."""
        blank = replace(self, content=self.content + field)
        return replace(self, content=blank.content[:-CHECKSUM_LENGTH] + blank.checksum())

    def session(self, threads: int = 1, batch_size: int | None = None) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3
        # Idle threads leave their cores to the reading of the next study.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if batch_size:
            options.add_free_dimension_override_by_name("batch", batch_size)
        options.add_external_initializers_from_files_in_memory([self.name], [self.weights], [len(self.weights)])
        return onnxruntime.InferenceSession(self.content, options, providers=["CPUExecutionProvider"])
