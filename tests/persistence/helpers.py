import json
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from safetensors import safe_open
from safetensors.numpy import save_file

import jaxrnn


def cheap_normal(key, shape, dtype=jnp.float32):
    """An initialiser that compiles nothing."""
    return jnp.asarray(np.random.default_rng(0).normal(0, 0.4, shape), dtype)


CHEAP = {"kernel_init": cheap_normal, "recurrent_kernel_init": cheap_normal}


def gru(in_features=3, hidden_features=5, **options):
    return jaxrnn.GRUCell(in_features, hidden_features, rngs=nnx.Rngs(0), **(CHEAP | options))


def randomized(module, seed=0):
    """Gives every parameter, biases included, values of its own."""
    generator = np.random.default_rng(seed)
    for _, node in nnx.iter_graph(module):
        if isinstance(node, nnx.Param):
            old = node.get_value()
            values = generator.normal(0, 0.4, old.shape).astype(old.dtype)
            node.set_value(jax.device_put(values, old.sharding if old.committed else None))
    return module


def sequences(features=3):
    return np.random.default_rng(1).normal(size=(2, 4, features)).astype(np.float32)


def through_file(module, **options):
    with tempfile.TemporaryDirectory() as folder:
        jaxrnn.save(module, Path(folder, "module.safetensors"))
        return jaxrnn.load(Path(folder, "module.safetensors"), **options)


def through_config(module):
    rebuilt = jaxrnn.from_config(jaxrnn.get_config(module), rngs=nnx.Rngs(5))
    nnx.update(rebuilt, nnx.state(module))
    return rebuilt


def assert_identical(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def contents(path):
    with safe_open(path, "numpy") as file:
        return file.get_tensors(), file.metadata()


def edit_config(path, edit):
    tensors, metadata = contents(path)
    config = json.loads(metadata["jaxrnn_config"])
    edit(config)
    save_file(tensors, path, metadata | {"jaxrnn_config": json.dumps(config)})
