import jax
import numpy as np
import pytest

from jaxrnn import Sampler
from tests.support import assert_close

PROBABILITIES = np.float32([0.1, 0.4, 0.0, 0.3, 0.2])
DRAWS = 4000
draw = jax.jit(lambda sampler, logits: sampler(jax.random.key(0), logits))


@pytest.mark.parametrize(
    ("sampler", "weights"),
    [
        (Sampler(), PROBABILITIES),
        (Sampler(0.5), PROBABILITIES**2),
        (Sampler(0.0), [0, 1, 0, 0, 0]),
        (Sampler(1e-30), [0, 1, 0, 0, 0]),
        (Sampler(top_p=0.65), [0, 4, 0, 3, 0]),
        (Sampler(top_p=0.75), [0, 4, 0, 3, 2]),
        (Sampler(top_p=1e-9), [0, 1, 0, 0, 0]),
        (Sampler(top_p=1.0), PROBABILITIES),
        (Sampler(0.5, top_p=0.75), [0, 16, 0, 9, 0]),
        (Sampler(top_k=3), [0, 4, 0, 3, 2]),
        (Sampler(top_k=99), PROBABILITIES),
        (Sampler(top_k=3, top_p=0.75), [0, 4, 0, 3, 0]),
    ],
    ids=str,
)
def test_frequencies(sampler, weights):
    with np.errstate(divide="ignore"):
        logits = np.tile(np.log(PROBABILITIES) + 7, (DRAWS, 1))
    frequencies = np.bincount(np.asarray(draw(sampler, logits)), minlength=5) / DRAWS
    assert ((frequencies > 0) == (np.array(weights) > 0)).all()
    assert_close(frequencies, weights / np.sum(weights), 0.025)


def test_top_k_keeps_exactly_k_of_equal_tokens():
    assert len(set(draw(Sampler(top_k=3), np.zeros((DRAWS, 5), "f")).tolist())) == 3


@pytest.mark.parametrize(
    ("name", "value"),
    [("temperature", -1), ("top_k", 0), ("top_k", 0.9), ("top_p", 0), ("top_p", 40)],
)
def test_bad_options_are_named(name, value):
    with pytest.raises(ValueError, match=name):
        Sampler(**{name: value})
