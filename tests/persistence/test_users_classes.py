"""Users' own cells and models: they come back the same, or saving says why they cannot."""

import dataclasses
import enum
import functools
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxrnn
from tests.persistence.helpers import (
    CHEAP,
    assert_identical,
    both_ways,
    cheap_normal,
    gru,
    sequences,
    through_config,
    through_file,
)
from tests.support import randomized


def linear(in_features, out_features):
    return nnx.Linear(in_features, out_features, kernel_init=cheap_normal, rngs=nnx.Rngs(0))


@jaxrnn.register
class LeakyCell(nnx.Module):
    num_feature_axes = 1

    def __init__(self, features, leak=0.5, *, weight_init=cheap_normal, rngs):
        self.features, self.leak, self.weight_init = features, leak, weight_init
        self.kernel = nnx.Param(weight_init(rngs.params(), (features, features)))

    def initialize_carry(self, input_shape, rngs=None):
        return jnp.zeros(input_shape)

    def __call__(self, carry, inputs):
        carry = self.leak * carry + jnp.tanh(inputs @ self.kernel[...])
        return carry, carry


@jaxrnn.register
class Tagger(nnx.Module):
    """Builds its parts itself, and does not keep `gain`."""

    def __init__(self, features, *, gain=1.0, rngs):
        self.features = features
        cell = jaxrnn.GRUCell(features, features, rngs=rngs, **CHEAP)
        cell = jaxrnn.ResidualWrapper(cell, residual_fn=lambda x, y: gain * x + y)
        self.rnn = jaxrnn.RNN(jaxrnn.DropoutWrapper(cell, output_rate=0.5))
        self.blocks = nnx.Dict(second=linear(features, features), first=linear(features, features))
        self.norm = nnx.BatchNorm(features, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.head = linear(features, 2)
        self.activation = functools.partial(jax.nn.leaky_relu, negative_slope=0.3)
        self.offsets = jnp.arange(features, dtype=jnp.float32)
        self.rngs = rngs

    def __call__(self, inputs):
        outputs = self.rnn(inputs + self.offsets, rngs=self.rngs.dropout())
        for block in self.blocks.values():
            outputs = self.activation(block(outputs))
        return self.head(self.dropout(self.norm(outputs)))


@jaxrnn.register
class Holder(nnx.Module):
    def __init__(self, value):
        self.value = value


def tagger(**options):
    return randomized(Tagger(3, rngs=nnx.Rngs(params=0, dropout=1), **options))


@both_ways
def test_a_registered_cell_runs_the_same(round_trip):
    layer = randomized(jaxrnn.RNN(LeakyCell(3, 0.9, rngs=nnx.Rngs(0))))
    assert_identical(round_trip(layer)(sequences()), layer(sequences()))


def test_an_unregistered_class_works_in_memory_alone():
    class Unknown(LeakyCell):
        pass

    layer = jaxrnn.RNN(Unknown(3, rngs=nnx.Rngs(0)))
    assert type(through_config(layer).cell) is Unknown
    with pytest.raises(ValueError, match=r"'cell' needs .*jaxrnn\.register\(Unknown\)"):
        through_file(layer)


def test_an_unsaved_initialiser_refuses_to_draw():
    cell = LeakyCell(3, weight_init=lambda key, shape: jnp.ones(shape), rngs=nnx.Rngs(0))
    loaded = through_file(through_file(cell))
    assert_identical(loaded.kernel[...], jnp.ones((3, 3)))
    with pytest.raises(ValueError, match="'weight_init' was not saved"):
        jaxrnn.from_config(jaxrnn.get_config(loaded), rngs=nnx.Rngs(0))


def test_a_subclass_hands_options_to_its_base():
    @jaxrnn.register
    class SquareGRU(jaxrnn.GRUCell):
        def __init__(self, width, **options):
            super().__init__(width, width, **options)
            self.width = width

    loaded = through_file(SquareGRU(3, reset_after=False, rngs=nnx.Rngs(0), **CHEAP))
    assert (type(loaded), loaded.hidden_features, loaded.reset_after) == (SquareGRU, 3, False)


@both_ways
def test_a_model_continues_with_the_same_statistics_and_random_streams(round_trip):
    model = tagger()
    model(sequences())
    rebuilt = round_trip(model)
    assert list(rebuilt.blocks) == ["second", "first"]
    assert_identical(rebuilt(sequences()), model(sequences()))


@both_ways
def test_changes_made_after_construction_survive(round_trip):
    model = tagger()
    model.head = randomized(linear(3, 4))
    model.blocks["first"].kernel = model.blocks["second"].kernel
    model.rnn.cell.input_rate = jnp.asarray(0.25)
    model.labels = ("noun", "verb")
    model.eval()
    rebuilt = round_trip(model)
    assert rebuilt.blocks["first"].kernel is rebuilt.blocks["second"].kernel
    assert (rebuilt.rnn.cell.input_rate, rebuilt.labels) == (0.25, ("noun", "verb"))
    assert_identical(rebuilt(sequences()), model(sequences()))


def test_a_function_that_the_constructor_would_not_make_again_is_refused():
    with pytest.raises(ValueError, match=r"'rnn\.cell\.cell\.residual_fn' .*not registered"):
        through_file(tagger(gain=2.0))


def test_an_array_that_loading_could_not_reach_is_refused():
    @jaxrnn.register
    class Hidden(nnx.Module):
        def __init__(self, *, rngs):
            noise = jax.random.normal(rngs.params(), (3,))
            self.shift = lambda x: x + noise

    with pytest.raises(ValueError, match="'shift'"):
        through_file(Hidden(rngs=nnx.Rngs(0)))


def test_variables_that_the_options_do_not_describe_are_refused():
    layer = jaxrnn.RNN(gru())
    layer.cell.kernel = nnx.Param(jnp.ones((2, 3, 15)))
    with pytest.raises(ValueError, match=r"'cell\.kernel' .*\(2, 3, 15\).*\(3, 15\).*Orbax"):
        through_file(layer)
    layer = jaxrnn.RNN(gru())
    layer.gain = nnx.Param(jnp.ones(()))
    with pytest.raises(ValueError, match="'gain' is a Param"):
        through_file(layer)


def test_an_option_that_is_not_kept_is_named_and_the_remedy_works():
    @jaxrnn.register
    class Forgetful(nnx.Module):
        def __init__(self, width):
            self.head = linear(width, 2)

    with pytest.raises(ValueError, match=r"self\.width = width.*constructor_options"):
        through_file(Forgetful(3))
    Forgetful.constructor_options = lambda self: {"width": self.head.in_features}
    assert through_file(Forgetful(3)).head.kernel.shape == (3, 2)


@jaxrnn.register
class Colour(enum.Enum):
    RED = 1


@jaxrnn.register
@dataclasses.dataclass(frozen=True)
class Sizes:
    width: int
    depths: tuple[int, ...] = ()


@jaxrnn.register
class Span(NamedTuple):
    start: int
    end: int


def test_options_keep_their_types():
    value = {
        "class": [1, 1.0, True, None, "é\n", (2, [3]), float("-inf"), 2**70],
        "keys": {2: "a", 1: {(2, 3): {"tuple": []}}},
        "objects": (Colour.RED, Sizes(3, (1, 2)), Span(0, 4), np.dtype("int8")),
    }
    assert repr(through_file(Holder(value)).value) == repr(value)


@pytest.mark.parametrize("array", [np.array([2**40, 1]), np.array([[True]]), np.zeros((0, 2))])
def test_numpy_options_stay_numpy(array):
    @jaxrnn.register
    class Table(nnx.Module):
        def __init__(self, rows):
            self.rows, self.shape = rows.tolist(), rows.shape
            self.dtype = rows.dtype

        def constructor_options(self):
            return {"rows": np.array(self.rows, self.dtype).reshape(self.shape)}

    loaded = through_file(Holder(array)).value
    assert type(loaded) is np.ndarray
    assert_identical(loaded, array)
    assert_identical(through_file(Table(array)).constructor_options(), {"rows": array})


def test_names_with_dots_do_not_collide():
    parts = nnx.Dict({"a.b": linear(2, 2), "a": nnx.Dict(b=linear(2, 2))})
    model = randomized(Holder(parts))
    assert_identical(nnx.state(through_file(model)), nnx.state(model))


def test_register_refuses_what_would_be_ambiguous():
    with pytest.raises(ValueError, match="name="):
        jaxrnn.register(lambda x: x)
    with pytest.raises(ValueError, match="'Holder' is taken"):
        jaxrnn.register(Tagger, name="Holder")
    with pytest.raises(ValueError, match="does not start with"):
        jaxrnn.register(Tagger, name="jaxrnn.LSTMCell")
    with pytest.raises(TypeError, match="register its class"):
        jaxrnn.register(gru())


def test_a_function_whose_name_was_taken_over_is_not_saved_under_it():
    old, new = (functools.partial(jax.nn.elu, alpha=alpha) for alpha in (1.0, 2.0))
    jaxrnn.register(old, name="tests.elu")
    jaxrnn.register(new, name="tests.elu")
    assert through_file(gru(activation_fn=new)).activation_fn is new
    with pytest.raises(ValueError, match="not registered"):
        through_file(gru(activation_fn=old))


def test_an_installed_package_can_offer_a_class(tmp_path, monkeypatch):
    (tmp_path / "offered_cells.py").write_text(
        "from flax import nnx\nclass Offered(nnx.Module): pass\n"
    )
    information = tmp_path / "offered_cells-1.dist-info"
    information.mkdir()
    (information / "METADATA").write_text("Name: offered_cells\nVersion: 1\n")
    (information / "entry_points.txt").write_text(
        "[jaxrnn.modules]\noffered.Cell = offered_cells:Offered\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    module = jaxrnn.from_config({"class": "offered.Cell", "options": {}})
    assert type(module) is sys.modules.pop("offered_cells").Offered
