"""Keras models that the first release converted. They must load for ever: never write them again.

Each is one of `keras/architectures.py` with random weights. The `.npz` holds what Keras computed.
"""

from pathlib import Path

import jax
import numpy as np
import pytest

import interop
from tests.support import assert_close

FOLDER = Path(__file__).parents[1] / "data" / "converted_version_1"


@pytest.mark.parametrize("name", ["attention", "directions", "functions"])
def test_it_still_computes_what_keras_did(name):
    with np.load(FOLDER / f"{name}.npz") as arrays:
        inputs, outputs = ([arrays[k] for k in arrays if side in k] for side in ("input", "output"))
    model = interop.load(FOLDER / f"{name}.safetensors")
    assert_close(jax.jit(lambda model: model(*inputs))(model), outputs)
