"""The kernel itself, on a model of the GPU: values, scaling, bounds, races and mail."""

import jax
import numpy as np
import pytest
from numpy.linalg import norm

import jaxrnn
from tests.fused.cases import (
    ALL,
    Case,
    assert_accurate,
    check,
    check_extreme,
    differentiated,
    functions,
)
from tests.fused.simulation import modelled, needs_mosaic, tf32_products
from tests.sequences.batch import INPUTS
from tests.support import make

pytestmark = needs_mosaic


@pytest.mark.parametrize(
    "case",
    [
        Case("lstm", 130, 17, 5, ragged=True, resets=True, dropout="each step", direction="both"),
        Case("gru", 600, 50, 3, direction="reverse"),
        Case("simple", 100, 300, 2, dtype="bfloat16"),
    ],
    ids=str,
)
def test_against_the_reference(case):
    with modelled():
        check(case, "fused")


@pytest.mark.parametrize(
    "case",
    [
        Case("lstm", 150, 9, 12, options=(("cell_clip", 0.8),)),
        Case("gru", 64, 3, 24, **ALL, options=functions("hard_tanh", "hard_sigmoid_keras2")),
    ],
    ids=str,
)
def test_functions_with_corners_are_as_accurate_as_with_tf32(case):
    """Any rounding moves some values across a corner, where the derivative jumps."""
    arguments, options = case.arguments()
    exact = differentiated("reference", options)(arguments)

    def errors(engine):
        found = differentiated(engine, options)(arguments)
        assert_accurate(found[0], exact[0])
        return np.array(jax.tree.leaves(jax.tree.map(lambda a, b: norm(a - b), found, exact)))

    with tf32_products(), modelled():
        assert (errors("fused") <= 1.1 * errors("scan")).all()


@pytest.mark.parametrize("name", ["vanishing", "exploding"])
def test_magnitudes_beyond_float16(name):
    with modelled():
        check_extreme(name, "fused", hidden=20)


def test_padding_makes_no_nan_of_an_infinite_input():
    inputs, layer = INPUTS[:, :4].copy(), jaxrnn.RNN(make("lstm"))
    inputs[1, 2, 0] = np.inf
    with modelled():
        assert_accurate(layer(inputs, engine="fused"), layer(inputs, engine="reference"))
