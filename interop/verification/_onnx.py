"""Runs each recurrent node of an ONNX model on its own in ONNX Runtime."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from interop._description import Layer
from interop._extras import require
from interop.readers.onnx._nodes import STANDARD_DOMAINS, graphs_in, recurrent_nodes
from interop.verification._recording import (
    LayerRecording,
    NotComparedError,
    Recording,
    record_layer,
)
from interop.verification._source import Source

_FED = {0: "jaxrnn_x", 4: "jaxrnn_lengths", 5: "jaxrnn_h", 6: "jaxrnn_c"}
_PURPOSE = "Verifying an ONNX model"


def record_onnx(source: Source, recording: Recording) -> None:
    onnx, runtime = require("onnx", _PURPOSE), require("onnxruntime", _PURPOSE)
    model = onnx.load_model(source.path, format="protobuf")
    if model.functions:
        model = require("onnx.inliner", _PURPOSE).inline_local_functions(model)
    scoped = list(graphs_in(model.graph))
    graphs, nodes = [graph for graph, _ in scoped], recurrent_nodes(scoped)
    for name, layer in source.outline.layers.items():
        with recording.attempt(f"The layer {name!r}"):
            alone = _alone(onnx, model, graphs, nodes[name][0])
            recording.layers[name] = _record(runtime, alone, layer)


def _alone(onnx: Any, model: Any, graphs: list[Any], original: Any) -> Any:
    """A model of the node and of whatever computes its weights."""
    helper, node, is_lstm = onnx.helper, copy.deepcopy(original), original.op_type == "LSTM"
    fed = {position: name for position, name in _FED.items() if position < 6 + is_lstm}
    given = [*node.input, *[""] * 8][: 8 if is_lstm else 6]
    node.input[:] = [fed.get(position, name) for position, name in enumerate(given)]
    node.output[:] = ["jaxrnn_y", "jaxrnn_y_h", "jaxrnn_y_c"][: 2 + is_lstm]
    for attribute in node.attribute:
        if attribute.name == "layout":  # It only says how the inputs and outputs are arranged.
            attribute.i = 0
    needed, kept = set(node.input), [node]
    for other in reversed([other for graph in graphs for other in graph.node]):
        if needed & (set(other.output) - {""}):
            if other.domain not in STANDARD_DOMAINS or other.op_type in ("Loop", "Scan"):
                raise NotComparedError(f"its weights come from a {other.op_type!r} node")
            needed |= set(other.input)
            kept.insert(0, other)
    types = dict.fromkeys((*fed.values(), *node.output), onnx.TensorProto.FLOAT)
    types[_FED[4]] = onnx.TensorProto.INT32
    inputs, outputs = (
        [helper.make_tensor_value_info(name, types[name], None) for name in names]
        for names in (fed.values(), node.output)
    )
    constants = [
        tensor for graph in graphs for tensor in graph.initializer if tensor.name in needed
    ]
    graph = helper.make_graph(kept, "alone", inputs, outputs, constants)
    standard = [opset for opset in model.opset_import if opset.domain in STANDARD_DOMAINS]
    # Before IR version 4, every constant had to be an input too.
    return helper.make_model(
        graph, opset_imports=standard, ir_version=min(max(model.ir_version, 4), 10)
    )


def _record(runtime: Any, model: Any, layer: Layer) -> LayerRecording:
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    session = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    is_lstm = len(model.graph.output) == 3

    def run(inputs: np.ndarray, lengths: np.ndarray, carry: list[np.ndarray]) -> tuple[Any, Any]:
        states = [np.stack(carry[1::2]), np.stack(carry[::2])] if is_lstm else [np.stack(carry)]
        feed = dict(zip(_FED.values(), [inputs.swapaxes(0, 1), lengths, *states], strict=False))
        outputs, *finals = session.run(None, feed)
        leaves = [leaf for direction in zip(*reversed(finals), strict=True) for leaf in direction]
        return leaves, outputs.transpose(2, 0, 1, 3).reshape(*inputs.shape[:2], -1)

    return record_layer(layer, f"ONNX Runtime {runtime.__version__} running the file's node", run)
