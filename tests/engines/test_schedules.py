"""Each way in which the tuned scan cuts up time and rows gives the float64 loop's results."""

import functools
import re

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrnn
from jaxrnn.engines import _scan, _schedule
from tests import oracle
from tests.support import (
    FEATURES,
    assert_close,
    compiled_gradients,
    make,
    normal,
    random_carry,
    run_with_gradients,
)

BATCH, STEPS = 9, 19
INPUTS = normal(0, BATCH, STEPS, FEATURES)
differentiate = jax.jit(run_with_gradients, static_argnames=("reverse", "unroll"))


@pytest.fixture(autouse=True, scope="module")
def small_chunks():
    """Makes a small job take the paths of a large one: chunks of 4 steps, the last overlapping."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_schedule, "_size_near", lambda _, steps: min(4, steps))
        patch.setattr(_schedule.Schedule, "puts_kernel_first", lambda _, rows, size: rows >= 8)
        patch.setattr(_schedule.Schedule, "_rearranges_products", True)
        patch.setattr(_schedule, "_CPU_STEPWISE_ROWS", 5)
        patch.setattr(_scan, "_FEWEST_SORTED_MULTIPLICATIONS", 0)
        yield


@pytest.mark.parametrize(
    ("name", "reverse", "steps", "unroll"),
    [
        ("simple", False, 16, None),
        ("lstm", True, STEPS, None),
        ("full_lstm", False, STEPS, None),
        ("gru", False, STEPS, None),
        ("gru_before", True, 16, None),
        ("lstm", False, 1, None),
        ("gru", True, STEPS, 4),
    ],
)
def test_dense(name, reverse, steps, unroll):
    cell = make(name)
    arguments = cell, INPUTS[:, :steps], random_carry(cell, INPUTS)
    found = differentiate(*arguments, reverse=reverse, unroll=unroll)
    oracle.assert_matches(functools.partial(oracle.run, reverse=reverse), arguments, *found)


@pytest.mark.parametrize(("name", "reverse"), [("full_lstm", False), ("gru", True)])
@given(seed=st.integers(0, 99), longest=st.integers(0, STEPS), kind=st.sampled_from("rlh"))
def test_sorted_rows_in_tiers(name, reverse, seed, longest, kind):
    rng, cell = np.random.default_rng(seed), make(name)
    mask = np.arange(STEPS) < rng.integers(0, STEPS - longest + 1, (BATCH, 1))
    holes = (rng.random(mask.shape) < 0.3) & (np.arange(STEPS) // 4 != 1)
    mask = {"r": mask, "l": mask[:, ::-1], "h": holes}[kind]
    resets, carry = rng.random(mask.shape) < 0.15, random_carry(cell, INPUTS)
    padded = np.where(mask[..., None], INPUTS, np.nan)
    found = differentiate(cell, padded, carry, mask, resets, reverse=reverse)
    alone = functools.partial(oracle.run, mask=mask, resets=resets, reverse=reverse)
    oracle.assert_matches(alone, (cell, INPUTS, carry), *found)


@pytest.mark.parametrize(
    ("name", "reverse", "rows", "ragged"),
    [("lstm", False, BATCH, False), ("gru", True, 3, True), ("gru", False, BATCH, True)],
    ids=["dense", "unsorted", "sorted"],
)
def test_time_major(name, reverse, rows, ragged):
    cell, inputs = make(name), INPUTS[:rows]
    mask = (normal(1, rows, STEPS) < 0.5) & (np.arange(STEPS) < 14) if ragged else None
    arguments = cell, inputs, random_carry(cell, inputs)

    def run(cell, inputs, carry):
        options = {"reverse": reverse, "keep_order": True, "initial_carry": carry}
        options["mask"] = None if mask is None else mask.T
        carry, outputs = jaxrnn.dynamic_rnn(cell, inputs.swapaxes(0, 1), time_major=True, **options)
        return carry, outputs.swapaxes(0, 1)

    alone = functools.partial(oracle.run, mask=mask, reverse=reverse)
    oracle.assert_matches(alone, arguments, *compiled_gradients(run, *arguments))
    assert_close(run(*arguments), alone(*arguments))


@pytest.mark.parametrize("name", ["full_lstm", "gru"])
def test_inference_in_tiers_that_do_and_do_not_join_the_products(name):
    cell, mask = make(name), np.arange(STEPS) < np.array([3, 19, 0, 5, 2, 9, 1, 4, 14])[:, None]
    carry, padded = random_carry(cell, INPUTS), np.where(mask[..., None], INPUTS, np.nan)
    run = functools.partial(jaxrnn.dynamic_rnn, cell, mask=mask, initial_carry=carry)
    assert_close(run(padded), run(padded, engine="reference"))


@pytest.mark.parametrize(("name", "joined"), [("full_lstm", False), ("lstm", True), ("gru", False)])
def test_inference_in_chunks_of_one_step(name, joined, monkeypatch):
    monkeypatch.setattr(_schedule, "_CPU_STEPWISE_KERNEL", 0)
    monkeypatch.setattr(_schedule.Schedule, "_rearranges_products", joined)
    cell, resets = make(name), normal(1, BATCH, STEPS) > 1
    mask = (normal(2, BATCH, STEPS) > -0.5) & (np.arange(STEPS) < 2 * np.arange(BATCH)[:, None])
    padded = np.where(mask[..., None], INPUTS, np.nan)
    options = {"mask": mask, "resets": resets, "reverse": not joined}
    carry = random_carry(cell, INPUTS)
    run = functools.partial(jaxrnn.dynamic_rnn, cell, padded, initial_carry=carry, **options)
    assert_close(run(), run(engine="reference"))


@pytest.mark.parametrize("reverse", [False, True])
def test_dense_inference_in_chunks_of_one_step(reverse, monkeypatch):
    monkeypatch.setattr(_schedule.Schedule, "_favours_steps", True)
    monkeypatch.setattr(_schedule.Schedule, "_rearranges_products", False)
    cell, inputs = make("lstm", 160, 160), normal(0, 24, 5, 160)
    cell, carry = jax.tree.map(lambda a: a / 8, cell), random_carry(cell, inputs)
    options = {"initial_carry": carry, "reverse": reverse, "keep_order": True}
    run = jax.jit(functools.partial(jaxrnn.dynamic_rnn, **options))
    assert re.search("dot_general.* tensor<1x24x640xf32>", run.lower(cell, inputs).as_text())
    assert_close(run(cell, inputs), oracle.run(cell, inputs, carry, reverse=reverse))


def test_backward_pass_without_tiers_reads_what_a_forward_pass_with_them_saved():
    cell, lengths = make("gru"), np.array([3, 19, 0, 5, 2, 9, 1, 4, 4])

    def jacobian(engine):
        run = functools.partial(jaxrnn.dynamic_rnn, seq_lengths=lengths, engine=engine)
        return jax.jit(jax.jacrev(lambda *a: run(*a)[1].sum((0, 1)), (0, 1)))(cell, INPUTS)

    assert_close(jacobian("scan"), jacobian("reference"))


def test_accelerator_schedule(monkeypatch):
    choose = _schedule.Schedule.choose
    monkeypatch.setattr(
        _schedule.Schedule,
        "choose",
        lambda target, *a, **k: choose(target._replace(on_cpu=False), *a, **k),
    )
    cell, mask = make("lstm"), normal(1, BATCH, 18) > 0
    arguments = cell, INPUTS[:, :18], random_carry(cell, INPUTS)
    found = differentiate(*arguments, mask, reverse=False)
    oracle.assert_matches(functools.partial(oracle.run, mask=mask), arguments, *found)


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        ({"baseline": ["X86_V2"], "found": ["X86_V3"], "not found": ["X86_V4"]}, 256),
        ({"baseline": ["SSE3"], "found": ["AVX", "AVX2"], "not found": ["AVX512F"]}, 256),
        ({"baseline": ["X86_V2", "X86_V3"]}, 256),
        ({"baseline": ["X86_V2"], "found": ["X86_V3", "X86_V4"]}, 512),
        ({"baseline": ["SSE3"], "found": ["AVX2", "AVX512F"]}, 512),
        ({"baseline": ["NEON", "ASIMD"]}, None),
    ],
)
def test_the_width_of_a_cpus_vectors(listed, expected, monkeypatch):
    monkeypatch.setattr(np, "show_config", lambda mode: {"SIMD Extensions": listed})
    assert _schedule._widest_x86_vectors.__wrapped__() == expected


def test_schedule_follows_the_platform_of_the_lowering():
    cell = make("gru")
    traced = jax.jit(lambda x: jaxrnn.dynamic_rnn(cell, x)).trace(INPUTS)
    loops = {
        p: traced.lower(lowering_platforms=(p,)).as_text().count("stablehlo.while")
        for p in ("cpu", "cuda", "tpu")
    }
    assert loops == {"cpu": 2, "cuda": 1, "tpu": 1}
