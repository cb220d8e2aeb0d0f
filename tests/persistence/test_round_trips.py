"""jaxrnn's and Flax's modules come back the same, from a config and from a file."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import jaxrnn
from jaxrnn.persistence._registry import name_of
from tests.persistence.helpers import (
    CHEAP,
    assert_identical,
    both_ways,
    gru,
    sequences,
    through_config,
    through_file,
)
from tests.support import randomized

WIDTH = 4


@jaxrnn.register(name="tests.mean_of_two")
def mean_of_two(first, second):
    return (first + second) / 2


@jaxrnn.register(name="tests.last_leaf")
def last_leaf(carry):
    leaves, structure = jax.tree.flatten(carry)
    return structure.unflatten([False] * (len(leaves) - 1) + [True])


def one_of(*values):
    return st.sampled_from(values)


def cells_of(kind, **options):
    def build(**drawn):
        return kind(WIDTH, WIDTH, rngs=nnx.Rngs(0), **CHEAP, **drawn)

    return st.builds(build, **options)


def wrapped(cells):
    rates = one_of(0.0, 0.25, jnp.asarray(0.5))
    return st.one_of(
        st.builds(
            jaxrnn.DropoutWrapper,
            cells,
            input_rate=rates,
            output_rate=rates,
            state_rate=rates,
            variational=st.booleans(),
            state_filter=one_of(None, last_leaf),
            deterministic=st.booleans(),
        ),
        st.builds(jaxrnn.ResidualWrapper, cells, residual_fn=one_of(None, mean_of_two)),
        st.builds(jaxrnn.DeviceWrapper, cells, one_of("/cpu:0", jax.devices()[0])),
        st.builds(jaxrnn.MultiRNNCell, st.lists(cells, min_size=1, max_size=2)),
        cells.map(lambda cell: jaxrnn.MultiRNNCell([cell, cell])),
    )


def combined(layers):
    merges = one_of("sum", "mul", "average", mean_of_two)
    return st.one_of(
        st.builds(jaxrnn.Bidirectional, rnns, rnns, merge_fn=merges),
        rnns.map(lambda layer: jaxrnn.Bidirectional(layer, layer, merge_fn="sum")),
        st.builds(jaxrnn.StackedRNN, st.lists(layers, min_size=1, max_size=2)),
    )


plain_cells = st.one_of(
    cells_of(jaxrnn.LSTMCell, use_peepholes=st.booleans(), cell_clip=one_of(None, 0.3)),
    cells_of(jaxrnn.GRUCell, reset_after=st.booleans(), gate_fn=one_of("hard_sigmoid_keras2")),
    cells_of(jaxrnn.CudnnCompatibleGRUCell, use_bias=st.booleans()),
    cells_of(jaxrnn.SimpleRNNCell, activation_fn=one_of("relu", jax.nn.gelu)),
    cells_of(nnx.OptimizedLSTMCell),
)
nested_cells = wrapped(st.recursive(plain_cells, wrapped, max_leaves=2))
rnns = st.builds(jaxrnn.RNN, nested_cells, reverse=st.booleans(), keep_order=st.booleans())
nested_layers = st.recursive(rnns, combined, max_leaves=2)


def program_and_weights(layer):
    """Two layers for which both are equal give identical outputs, and this compiles nothing."""
    graph, state = nnx.split(layer)

    def run(state):
        options = {"seq_lengths": [4, 2], "rngs": jax.random.key(3), "engine": "reference"}
        return nnx.merge(graph, state, copy=True)(sequences(WIDTH), return_carry=True, **options)

    return jax.jit(run).lower(state).as_text(), jax.tree.leaves(state)


@settings(max_examples=8, phases=[Phase.generate])
@given(nested_layers)
def test_any_nesting_survives_both_round_trips(layer):
    for _, module in nnx.iter_modules(randomized(layer)):
        if isinstance(module, jaxrnn.DeviceWrapper):
            module.place_parameters()
    program, weights = program_and_weights(layer)
    for round_trip in (through_config, through_file):
        new_program, new_weights = program_and_weights(round_trip(layer))
        assert new_program == program
        assert_identical(new_weights, weights)


@settings(max_examples=2, phases=[Phase.generate])
@given(combined(rnns))
def test_outputs_are_identical_with_dropout_on(layer):
    def run(module):
        return module(sequences(WIDTH), seq_lengths=[4, 2], rngs=jax.random.key(3))

    expected = run(randomized(layer))
    assert_identical(run(through_config(layer)), expected)
    assert_identical(run(through_file(layer)), expected)


@both_ways
def test_every_option_survives(round_trip):
    options = {
        "activation_fn": "softsign",
        "gate_fn": "hard_sigmoid_keras3",
        "use_peepholes": True,
        "projection_features": 2,
        "cell_clip": float("inf"),
        "projection_clip": 0.5,
        "initial_forget_bias": 2.0,
        "dtype": jnp.float16,
        "param_dtype": jnp.bfloat16,
        "precision": jax.lax.Precision.HIGHEST,
    }
    settings = {"time_major": True, "return_carry": True, "unroll": 3, "engine": "reference"}
    cell = randomized(jaxrnn.LSTMCell(3, 5, rngs=nnx.Rngs(0), **CHEAP, **options))
    layer = round_trip(jaxrnn.RNN(cell, remat=True, **settings))
    assert {name: getattr(layer.cell, name) for name in options} == options
    assert {name: getattr(layer, name) for name in settings} == settings
    assert layer.remat
    assert_identical(nnx.state(layer.cell), nnx.state(cell))


@pytest.mark.parametrize(
    "precision",
    ["high", (jax.lax.Precision.HIGH, "highest"), jax.lax.DotAlgorithmPreset.F32_F32_F32],
)
def test_each_spelling_of_precision_survives(precision):
    assert through_file(gru(precision=precision)).precision == precision


def test_a_config_is_json_and_draws_weights_from_the_given_seed():
    cell = jaxrnn.SimpleRNNCell(3, 3, rngs=nnx.Rngs(7))
    config = jaxrnn.MultiRNNCell([cell, cell]).get_config()
    rebuilt = jaxrnn.from_config(json.loads(json.dumps(config, sort_keys=True)), rngs=nnx.Rngs(7))
    assert rebuilt.get_config() == config
    assert rebuilt.cells[0] is rebuilt.cells[1]
    assert_identical(nnx.state(rebuilt.cells[0]), nnx.state(cell))
    with pytest.raises(ValueError, match=r"rngs=nnx\.Rngs"):
        jaxrnn.from_config(config)
    with pytest.raises(TypeError, match=r"nnx\.Rngs\(seed\)"):
        jaxrnn.from_config(config, rngs=7)


@pytest.mark.parametrize("config", [{}, [], {"class": "jaxrnn.GRUCell"}, {"units": 3}])
def test_something_else_than_a_config_is_refused(config):
    with pytest.raises(ValueError, match="options"):
        jaxrnn.from_config(config, rngs=nnx.Rngs(0))


def test_lambdas_round_trip_in_memory_but_not_to_a_file(tmp_path):
    residual_fn, state_filter = (lambda x, y: x[..., :2] + y), (lambda carry: True)
    inner = jaxrnn.ResidualWrapper(gru(3, 2), residual_fn=residual_fn)
    cell = jaxrnn.DropoutWrapper(inner, state_rate=0.5, state_filter=state_filter)
    rebuilt = through_config(cell)
    assert (rebuilt.state_filter, rebuilt.cell.residual_fn) == (state_filter, residual_fn)
    assert rebuilt.cell.cell.kernel_init is CHEAP["kernel_init"]
    with pytest.raises(ValueError, match=r"'cell\.residual_fn' .*<lambda>.*jaxrnn\.register"):
        jaxrnn.save(cell, tmp_path / "cell.safetensors")
    assert not list(tmp_path.iterdir())


@both_ways
def test_shared_cells_layers_and_parameters_stay_shared(round_trip):
    first, second = randomized(gru(3, 3), 1), randomized(gru(3, 3), 2)
    second.recurrent_kernel = first.kernel
    layer = jaxrnn.RNN(jaxrnn.ResidualWrapper(first))
    both = jaxrnn.Bidirectional(layer, layer, merge_fn="sum")
    stack = jaxrnn.StackedRNN([both, jaxrnn.RNN(first), jaxrnn.RNN(second)])
    both, plain, other = (rebuilt := round_trip(stack)).layers
    assert both.forward_rnn is both.backward_rnn
    assert both.forward_rnn.cell.cell is plain.cell
    assert other.cell is not plain.cell
    assert other.cell.recurrent_kernel is plain.cell.kernel
    assert_identical(nnx.state(rebuilt), nnx.state(stack))


@both_ways
def test_train_and_eval_state_and_array_rates_survive(round_trip):
    cell = jaxrnn.DropoutWrapper(gru(), input_rate=jnp.asarray(0.25), output_rate=0.5)
    cell.state_rate = jnp.asarray(0.125, jnp.bfloat16)
    assert not round_trip(cell).deterministic
    cell.eval()
    rebuilt = round_trip(cell)
    assert rebuilt.deterministic
    assert rebuilt.output_rate == 0.5
    assert jax.tree.map(jax.typeof, nnx.state(rebuilt)) == jax.tree.map(jax.typeof, nnx.state(cell))
    assert_identical(nnx.state(rebuilt), nnx.state(cell))
    rebuilt.train()
    assert not rebuilt.deterministic


def test_weights_that_were_cast_keep_their_dtype():
    cell = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), gru())
    assert_identical(nnx.state(through_file(cell)), nnx.state(cell))


def test_float64_is_kept_or_refused_but_never_cut(tmp_path):
    path = tmp_path / "cell.safetensors"
    with jax.enable_x64():
        cell = randomized(gru(param_dtype=jnp.float64))
        jaxrnn.save(cell, path)
        assert_identical(nnx.state(jaxrnn.load(path)), nnx.state(cell))
    with pytest.raises(ValueError, match="JAX_ENABLE_X64"):
        jaxrnn.load(path)


def test_weights_that_are_not_contiguous_are_written_in_order():
    cell = gru()
    values = np.arange(45, dtype=np.float32).reshape(15, 3).T
    cell.kernel = nnx.Param(values)
    np.testing.assert_array_equal(through_file(cell).kernel[...], values)


@pytest.mark.parametrize("kind", [nnx.LSTMCell, nnx.OptimizedLSTMCell, nnx.GRUCell, nnx.SimpleCell])
def test_flax_cells_and_layers_save(kind):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Embed(7, 3, embedding_init=CHEAP["kernel_init"], rngs=rngs),
        jaxrnn.RNN(kind(3, 5, activation_fn=jax.nn.soft_sign, rngs=rngs, **CHEAP)),
        jax.nn.relu,
        nnx.Linear(5, 2, use_bias=False, kernel_init=CHEAP["kernel_init"], rngs=rngs),
    )
    tokens = jnp.array([[1, 6, 0], [2, 2, 5]])
    assert_identical(through_file(randomized(model))(tokens), model(tokens))


def test_flax_layers_around_our_cells_save():
    layer = randomized(nnx.Bidirectional(nnx.RNN(gru()), nnx.RNN(gru(), unroll=2)))
    loaded = through_file(layer)
    assert loaded.backward_rnn.unroll == 2
    assert_identical(nnx.state(loaded, nnx.Param), nnx.state(layer, nnx.Param))


@pytest.mark.filterwarnings("ignore:carry_init")
def test_an_initialiser_of_the_carry_is_part_of_the_function():
    cell = nnx.GRUCell(3, 5, carry_init=nnx.initializers.ones, rngs=nnx.Rngs(0), **CHEAP)
    with pytest.raises(ValueError, match=r"carry_init.*not registered"):
        through_file(jaxrnn.RNN(cell))


@both_ways
@pytest.mark.parametrize("name", ["LuongAttention", "BahdanauAttention"])
def test_attention_survives(round_trip, name):
    rngs = nnx.Rngs(0)
    sizes = (5, 3) if name == "LuongAttention" else (5, 3, 6)
    attention = getattr(jaxrnn, name)(*sizes, rngs=rngs)
    options = {"attention_features": 2, "return_alignments": True, "memory_name": "text"}
    cell = randomized(jaxrnn.AttentionWrapper(gru(5), attention, rngs=rngs, **options))

    def run(cell):
        return jaxrnn.RNN(cell)(sequences(), constants=cell.prepare(sequences(), [4, 2]))

    rebuilt = round_trip(cell)
    assert {name: getattr(rebuilt, name) for name in options} == options
    assert_identical(run(rebuilt), run(cell))


def test_every_public_class_is_registered():
    for name in jaxrnn.__all__:
        if isinstance(kind := getattr(jaxrnn, name), type):
            assert name_of(kind) == f"jaxrnn.{name}"
