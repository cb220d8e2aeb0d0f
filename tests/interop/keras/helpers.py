"""Builds models in real Keras, and compares what jaxrnn loads with them."""

import warnings

import jax
import numpy as np
import pytest

from interop._load import read
from interop.model._blueprint import Blueprint

BATCH, STEPS, FEATURES, VOCABULARY = 4, 6, 3, 11
PACKAGES = ["tf_keras", "keras"]

# Padding on the right, padding on the left, holes, and a row with nothing.
VALID = np.array([[1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1], [1, 0, 1, 0, 0, 1], [0] * 6], bool)


def keras_of(package):
    pytest.importorskip("tensorflow")
    return pytest.importorskip(package)


def randomised(model, seed=0):
    """Fresh biases are zero, which would hide a lost bias or mask."""
    rng = np.random.default_rng(seed)
    for weight in model.weights:
        value = rng.normal(0, 0.5, tuple(weight.shape))
        weight.assign((np.abs(value) + 0.5 if "variance" in weight.name else value).astype("f4"))
    return model


def tokens(seed=0, valid=VALID):
    return np.random.default_rng(seed).integers(1, VOCABULARY, valid.shape, np.int32) * valid


def sequences(seed=0, valid=VALID):
    values = np.random.default_rng(seed).normal(size=(*valid.shape, FEATURES))
    return (values * valid[..., None]).astype("f4")


def vectors(width, seed=0):
    return np.random.default_rng(seed).normal(size=(BATCH, width)).astype("f4")


def save(model, path, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.save(path, **options)
    return path


def save_apart(model, folder, name):
    """The paths of the weights and of the JSON architecture."""
    model.save_weights(folder / name)
    (folder / "model.json").write_text(model.to_json())
    return folder / name, folder / "model.json"


def run_keras(model, inputs, **options):
    tf = pytest.importorskip("tensorflow")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return model(jax.tree.map(tf.constant, inputs), **{"training": False, **options})


def run_jitted(model, inputs):
    return jax.jit(lambda model, inputs: model(inputs))(model, inputs)


def content(description):
    """What decides a description's results, in a form that can be compared."""
    config = Blueprint.of(description).config
    operations = description.graph.operations()
    arrays = [{k: v.tolist() for k, v in one.weights.items()} for one in operations]
    with np.printoptions(floatmode="unique", threshold=10_000):
        return config["graph"]["nodes"], config["operations"], arrays, repr(description.layers)


def assert_reads_as(description, path, hints=None):
    assert content(read(path, hints)) == content(description)


def chain(keras, *layers, shape=(STEPS, FEATURES)):
    return randomised(keras.Sequential([keras.Input(shape), *layers]))
