"""A model's ONNX graph, run by ONNX Runtime. It needs neither PyTorch nor MONAI."""

import functools
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime

from calfuse.inference.network import Facts, Network, Outputs, joined
from calfuse.preprocessing.pipeline import Pipeline
from calfuse.processes import cores

# The paper's network takes most of a gigabyte for each slice in work.
_MOST_AT_ONCE = 4


class OnnxNetwork:
    """Each core takes one slice at a time, so no answer depends on its batch. `in_torch` loads the same model."""

    def __init__(self, graph: Path | bytes, in_torch: Callable[[], Network]) -> None:
        at_once = min(cores(), _MOST_AT_ONCE)
        self.session, self.workers = open_session(graph, cores() - at_once + 1), ThreadPoolExecutor(at_once)
        self.names, self.in_torch = [output.name for output in self.session.get_outputs()], functools.cache(in_torch)
        self.facts = Facts(**json.loads(self.session.get_modelmeta().description))
        pipeline = Pipeline.of_own_steps(self.facts.description.transforms, self.facts.description.image_size)
        assert pipeline, "No other model gets a graph."
        self.pipeline = pipeline

    def __call__(self, grey: np.ndarray) -> Outputs:
        return joined(self.workers.map(self._one, grey))

    def heat(self, grey: np.ndarray, answer: int) -> np.ndarray:
        return self.in_torch().heat(grey, answer)

    def _one(self, square: np.ndarray) -> Outputs:
        return dict(zip(self.names, self.session.run(None, {"grey": square[None, None]}), strict=True))


def open_session(graph: Path | bytes, threads: int = 1) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    # Idle threads leave their cores to the reading of the next study.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # Without VNNI, sums of signed 8-bit products saturate. Unsigned weights give the same sums at half the speed.
    has_vnni = "AVX512_ICL" in np.show_config("dicts")["SIMD Extensions"].get("found", ())
    options.add_session_config_entry("session.x64quantprecision", "0" if has_vnni else "1")
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


class NoGraph(Exception):
    """A model cannot become a graph. The message says why."""
