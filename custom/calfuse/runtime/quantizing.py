"""A graph's large linear layers in 8 bits.

A few of a transformer's channels are far larger than the rest, and would leave those no bits. So each channel's range
is shared evenly with its weights (SmoothQuant, Xiao et al. 2023), and each token gets a scale of its own.
"""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from calfuse.runtime.in_onnx import open_session

_LEAST_WIDTH = 96
# Errors in the first layers grow through all the others, so this share of them stays in float32.
_KEPT = 1 / 6


def quantize(model: onnx.ModelProto, examples: Sequence[np.ndarray]) -> None:
    """In place. The `examples` only show which channels are large."""
    graph, weights = model.graph, {one.name: one for one in model.graph.initializer}
    products = [node for node in graph.node if node.op_type == "MatMul" and node.input[1] in weights]
    linear = [node for node in products if min(weights[node.input[1]].dims) >= _LEAST_WIDTH]
    linear = linear[round(_KEPT * len(linear)) :]
    ranges, nodes = _ranges(model, {node.input[0] for node in linear}, examples), []
    names, replaced = {node.name for node in linear}, {node.input[1] for node in linear}
    for node in graph.node:
        if node.name in names:
            nodes += _in_8_bits(graph, node, numpy_helper.to_array(weights[node.input[1]]), ranges[node.input[0]])
        else:
            nodes.append(onnx.NodeProto.FromString(node.SerializeToString()))
    del graph.node[:]
    graph.node.extend(nodes)
    for name in replaced - {name for node in nodes for name in node.input}:
        graph.initializer.remove(weights[name])
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))


def _ranges(model: onnx.ModelProto, names: set[str], examples: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """For each of these values, how large each channel gets beside the largest of its token."""
    tapped = onnx.load_from_string(model.SerializeToString())
    tapped.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    session, ranges = open_session(tapped.SerializeToString()), {}
    for name, *seen in zip(names, *(session.run(list(names), {"grey": one}) for one in examples), strict=False):
        tokens = np.abs(np.stack(seen)).reshape(-1, seen[0].shape[-1]) + 1e-9
        ranges[name] = (tokens / tokens.max(1, keepdims=True)).max(0)
    return ranges


def _in_8_bits(
    graph: onnx.GraphProto, node: onnx.NodeProto, weight: np.ndarray, ranges: np.ndarray
) -> list[onnx.NodeProto]:
    smoothing = np.sqrt((ranges + 1e-4) / (np.abs(weight).max(1) + 1e-6))
    smoothed = weight * smoothing[:, None]
    scale = np.abs(smoothed).max(0) / 127 + 1e-12
    constants = {
        "smoothing": 1 / smoothing,
        "weight": np.rint(smoothed / scale).astype(np.int8),
        "scale": scale,
        "channels": np.array([-1]),
        "floor": np.array(1e-9, np.float32),
    }
    steps = [
        ("Mul", ["input", "smoothing"], "smoothed"),
        ("Abs", ["smoothed"], "sizes"),
        ("ReduceMax", ["sizes", "channels"], "largest"),
        ("Add", ["largest", "floor"], "token_scale"),
        ("Div", ["smoothed", "token_scale"], "scaled"),
        ("DynamicQuantizeMatMul", ["scaled", "weight", "scale"], "product"),
        ("Mul", ["product", "token_scale"], "output"),
    ]

    def named(name: str) -> str:
        return {"input": node.input[0], "output": node.output[0]}.get(name, f"{node.name}/{name}")

    graph.initializer.extend(numpy_helper.from_array(values, named(name)) for name, values in constants.items())
    domains = {"DynamicQuantizeMatMul": "com.microsoft"}
    return [
        helper.make_node(kind, [*map(named, inputs)], [named(output)], domain=domains.get(kind))
        for kind, inputs, output in steps
    ]
