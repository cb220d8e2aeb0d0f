import json
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors import safe_open
from safetensors.numpy import save_file

import jaxrnn
from tests.support import normal


def cheap_normal(key, shape, dtype=jnp.float32):
    """An initialiser that compiles nothing."""
    return jnp.asarray(0.4 * normal(0, *shape), dtype)


CHEAP = {"kernel_init": cheap_normal, "recurrent_kernel_init": cheap_normal}


def gru(in_features=3, hidden_features=5, **options):
    return jaxrnn.GRUCell(in_features, hidden_features, rngs=nnx.Rngs(0), **(CHEAP | options))


def sequences(features=3):
    return normal(1, 2, 4, features)


def through_file(module, **options):
    with tempfile.TemporaryDirectory() as folder:
        jaxrnn.save(module, Path(folder, "module.safetensors"))
        return jaxrnn.load(Path(folder, "module.safetensors"), **options)


def through_config(module):
    rebuilt = jaxrnn.from_config(jaxrnn.get_config(module), rngs=nnx.Rngs(5))
    nnx.update(rebuilt, nnx.state(module))
    return rebuilt


both_ways = pytest.mark.parametrize("round_trip", [through_config, through_file])


def assert_identical(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def contents(path):
    with safe_open(path, "numpy") as file:
        return file.get_tensors(), file.metadata()


def set_metadata(path, **entries):
    tensors, metadata = contents(path)
    save_file(tensors, path, metadata | entries)


def edit_config(path, edit):
    config = json.loads(contents(path)[1]["jaxrnn_config"])
    edit(config)
    set_metadata(path, jaxrnn_config=json.dumps(config))
