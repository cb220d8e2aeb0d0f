"""SavedModels: of Keras's layers, else of TensorFlow 1's cells, else of JAX's own program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from interop._errors import UnsupportedError
from interop._extras import require
from interop._ports import Port
from interop.describe import Subject
from interop.model import Model
from interop.writers.keras import build_model
from interop.writers.tf1 import Tf1Graph, variable_name

_PURPOSE = "Exporting a SavedModel"
Serve = Callable[..., list[Any]]


def write(subject: Subject, path: Path) -> str:
    """Says what the model is made of."""
    if isinstance(subject.module, Model):
        subject.graph()  # JAX cannot run a loaded model that has an obstacle either.
    for route, made_of in ((_of_keras, "Keras's layers"), (_of_tf1, "TensorFlow's LSTMCell")):
        with suppress(UnsupportedError):
            route(subject, path)
            return made_of
    _of_jax(subject, path)
    return "an XLA program from jax2tf"


def run(path: Path, ports: Sequence[Port]) -> Callable[[Sequence[np.ndarray]], list[np.ndarray]]:
    tf = require("tensorflow", _PURPOSE)
    loaded = tf.saved_model.load(str(path))

    def serve(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        named = dict(zip(_input_names(ports), map(tf.constant, inputs), strict=True))
        outputs = loaded.signatures["serving_default"](**named)
        return [outputs[name].numpy() for name in _output_names(len(outputs))]

    return serve


def _of_keras(subject: Subject, path: Path) -> None:
    tf, ports, graph = require("tensorflow", _PURPOSE), subject.ports, subject.graph()
    model = build_model(2, graph, ports, callers_mask=subject.lengths_as_mask)

    def serve(*inputs: Any) -> list[Any]:
        if not subject.lengths_as_mask:
            return tf.nest.flatten(model(tf.nest.pack_sequence_as(model.input, list(inputs))))
        masks = []
        for port, sequences in zip(ports, inputs[:-1], strict=False):
            mask = tf.sequence_mask(inputs[-1], tf.shape(sequences)[int(not port.time_major)])
            masks.append(tf.transpose(mask) if port.time_major else mask)
        given = [tf.nest.pack_sequence_as(model.input, list(a)) for a in (inputs[:-1], masks)]
        return tf.nest.flatten(model(given[0], mask=given[1]))

    # Keras leaves the variables of stateful layers out of what it saves.
    stateful = (one for one in model.submodules if getattr(one, "stateful", False))
    model.carried_states = tf.nest.flatten([getattr(one, "states", []) for one in stateful])
    signature = _attach(model, serve, ports)
    model.save(str(path), save_format="tf", signatures=signature, save_traces=False)


def _of_tf1(subject: Subject, path: Path) -> None:
    tf, layer = require("tensorflow", _PURPOSE), subject.only_layer
    if layer is None:
        raise UnsupportedError("Only the outputs of one layer are made of TensorFlow 1's cells.")
    builder = Tf1Graph()

    def build(inputs: Any, lengths: Any = None) -> list[Any]:
        # Left unset, dynamic_rnn chooses a device by a function, which TensorFlow 2 refuses.
        with tf.compat.v1.variable_scope("", caching_device=""):
            return [builder.run(layer, inputs, lengths)]

    function = tf.compat.v1.wrap_function(build, _specs(subject.ports))
    root = tf.Module()
    root.weights = list(function.graph.variables)
    values = builder.values
    for variable in root.weights:
        variable.assign(values[variable.name.removesuffix(":0")])
    tf.saved_model.save(root, str(path), signatures=_attach(root, function, subject.ports))


def _of_jax(subject: Subject, path: Path) -> None:
    from jax.experimental import jax2tf

    tf = require("tensorflow", _PURPOSE)
    leaves, structure = jax.tree.flatten(nnx.state(subject.module))
    # TensorFlow has no type for random keys, so they stay constants of the program.
    stored = [i for i, leaf in enumerate(leaves) if not _is_key(leaf)]

    def pure(weights: list[Any], *inputs: Any) -> list[Any]:
        given = dict(zip(stored, weights, strict=True))
        state = jax.tree.unflatten(structure, [given.get(i, leaf) for i, leaf in enumerate(leaves)])
        with jax.default_matmul_precision("highest"):
            return subject.pure(state, *inputs)

    shapes = [", ".join(map(str, port.sized("batch", "time"))) for port in subject.ports]
    converted = jax2tf.convert(
        pure,
        polymorphic_shapes=[None, *shapes],
        with_gradient=False,
        native_serialization_platforms=("cpu", "cuda"),
    )
    root = tf.Module()
    root.weights = [tf.Variable(np.asarray(leaves[i]), trainable=False) for i in stored]
    try:
        signature = _attach(root, lambda *x: converted(list(root.weights), *x), subject.ports)
    except Exception as error:  # The user's code may raise anything.
        cause = str(error).strip().splitlines()[-1].strip()
        raise UnsupportedError(
            f"{type(subject.module).__name__} cannot be traced with a free batch size and length "
            f"({type(error).__name__}: {cause}). Write its shapes in terms of x.shape."
        ) from error
    tf.saved_model.save(root, str(path), signatures=signature)


def _attach(root: Any, serve: Serve, ports: Sequence[Port]) -> Any:
    """Gives `root` a method `serve`, and returns the signature, whose outputs have names."""
    tf = require("tensorflow", _PURPOSE)

    def plain(*inputs: Any) -> Any:
        outputs = serve(*inputs)
        return outputs[0] if len(outputs) == 1 else list(outputs)

    def named(*inputs: Any) -> dict[str, Any]:
        outputs = tf.nest.flatten(root.serve(*inputs))
        return dict(zip(_output_names(len(outputs)), outputs, strict=True))

    root.serve = tf.function(plain, input_signature=_specs(ports), autograph=False)
    return tf.function(
        named, input_signature=_specs(ports), autograph=False
    ).get_concrete_function()


def _specs(ports: Sequence[Port]) -> list[Any]:
    tf = require("tensorflow", _PURPOSE)
    names = _input_names(ports)
    return [tf.TensorSpec(p.shape, p.dtype, name) for p, name in zip(ports, names, strict=True)]


def _input_names(ports: Sequence[Port]) -> list[str]:
    names = [variable_name(port.name).translate(str.maketrans("./-", "___")) for port in ports]
    return [name if names.count(name) == 1 else f"{name}_{i}" for i, name in enumerate(names)]


def _output_names(count: int) -> list[str]:
    return ["outputs"] if count == 1 else [f"output_{position}" for position in range(count)]


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)
