"""On a CPU, the gradients of the kernels in a user's cell are formed after the loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis.extra.numpy import arrays
from jax.experimental import checkify

import jaxrnn
from tests import oracle
from tests.sequences.batch import HOLES, RESETS, poisoned
from tests.sequences.cells import Opaque
from tests.support import (
    BATCH,
    STEPS,
    assert_close,
    compiled_gradients,
    loss_weights,
    make,
    normal,
    random_carry,
    run_with_gradients,
    weighted_sum,
)

WIDTH = 8
INPUTS, KERNEL = normal(0, BATCH, STEPS, WIDTH), 0.3 * normal(1, WIDTH, WIDTH)


class Cell(nnx.Module):
    num_feature_axes = 1

    def __init__(self, step, kernel):
        self.step, self.kernel = step, nnx.Param(kernel)

    def initialize_carry(self, input_shape, rngs=None):
        return jnp.zeros(input_shape)

    def __call__(self, carry, inputs):
        return self.step(self.kernel[...], carry, inputs)


def recurrent(mix):
    return lambda w, h, x: (jnp.tanh(mix(w, h + x)),) * 2


PLAIN = recurrent(lambda w, a: a @ w)
jitted_product = jax.jit(lambda w, a: a @ w)


@jax.custom_vjp
def clipped_gradient(values):
    return values


clipped_gradient.defvjp(lambda values: (values, None), lambda _, pulled: (pulled.clip(-0.1, 0.1),))


def run(step, kernel, inputs=INPUTS, **options):
    return jaxrnn.dynamic_rnn(Cell(step, kernel), inputs, **options)


def products_in_loops(jaxpr, inside=False):
    """Counts only those that the results need."""
    jaxpr, _ = jax.interpreters.partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return sum(
        (inside and equation.primitive.name == "dot_general")
        + sum(
            products_in_loops(inner, inside or equation.primitive.name == "scan")
            for inner in jax.extend.core.jaxprs_in_params(equation.params)
        )
        for equation in jaxpr.eqns
    )


def products_saved(step, inputs=INPUTS, kernel=KERNEL):
    def count(engine):
        gradient = jax.grad(lambda *a: run(step, *a, engine=engine)[1].sum())
        return products_in_loops(jax.make_jaxpr(gradient)(kernel, inputs).jaxpr)

    return count("reference") - count("auto")


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", ["full_lstm", "gru_before"])
@given(flags=arrays(bool, (2, BATCH, STEPS)))
def test_gradients_against_the_float64_loop(name, reverse, flags):
    cell, steps = make(name, WIDTH, WIDTH), (flags[0] ^ HOLES, flags[1] ^ RESETS)
    carry = random_carry(cell, INPUTS)
    results, gradients = run_with_gradients(
        Opaque(cell), poisoned(INPUTS, steps[0]), carry, *steps, reverse=reverse
    )
    alone = functools.partial(oracle.run, mask=steps[0], resets=steps[1], reverse=reverse)
    oracle.assert_matches(alone, (cell, INPUTS, carry), results, gradients)


@pytest.mark.parametrize(
    ("mix", "count"),
    [
        pytest.param(lambda w, a: jnp.einsum("oi,bi->ob", w, a).T, 1, id="on the left"),
        pytest.param(lambda w, a: a @ (w / jnp.linalg.norm(w, axis=0)), 1, id="computed"),
        pytest.param(lambda w, a: a @ w + jnp.sin(a) @ w.T + w[0], 2, id="tied"),
        pytest.param(lambda w, a: jitted_product(w, jitted_product(w * w, a)), 2, id="jitted"),
        pytest.param(lambda w, a: a @ KERNEL + a @ w, 1, id="beside a constant"),
        pytest.param(lambda w, a: a @ jax.lax.stop_gradient(w) + w[0], 0, id="stopped"),
        pytest.param(lambda w, a: a @ clipped_gradient(w).T, 0, id="clipped at each step"),
        pytest.param(lambda w, a: clipped_gradient(a @ w), 1, id="its product clipped"),
        pytest.param(lambda w, a: a @ (w * a.mean()), 0, id="changing"),
        pytest.param(lambda w, a: a * (a @ w[0])[:, None], 1, id="vector"),
        pytest.param(
            lambda w, a: jnp.einsum("bs,bsm->bm", a, w * w[:BATCH, None]), 1, id="one for each row"
        ),
    ],
)
def test_kinds_of_kernel(mix, count):
    step = recurrent(mix)
    found, expected = (
        compiled_gradients(functools.partial(run, step, engine=engine), KERNEL, INPUTS)
        for engine in ("auto", "reference")
    )
    assert_close(found, expected)
    assert products_saved(step) == count


@pytest.mark.parametrize(("batch", "steps"), [(64, STEPS), (BATCH, 10**6)], ids=["rows", "memory"])
def test_large_jobs_keep_jaxs_own_gradient(batch, steps):
    assert products_saved(PLAIN, jax.ShapeDtypeStruct((batch, steps, WIDTH), jnp.float32)) == 0


def test_a_gradient_that_only_the_parameters_type_can_hold():
    def step(w, h, x):
        return h, (x.astype(jnp.float16) @ w.astype(jnp.float16)).astype(jnp.float32)

    found = jax.grad(lambda w: 2**13 * run(step, w, np.ones_like(INPUTS))[1].sum())(KERNEL)
    assert_close(found, np.full_like(KERNEL, 2**13 * BATCH * STEPS))


def test_a_cell_that_changes_its_own_state():
    class Dropping(Cell):
        def __init__(self, kernel):
            super().__init__(PLAIN, kernel)
            self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

        def __call__(self, carry, inputs):
            return super().__call__(carry, self.dropout(inputs))

    def loss(kernel, engine):
        cell = Dropping(kernel)
        results = jaxrnn.dynamic_rnn(cell, INPUTS, mask=HOLES, engine=engine)
        return weighted_sum(results), cell.dropout.rngs.count[...]

    assert_close(*(jax.grad(loss, has_aux=True)(KERNEL, e) for e in ("auto", "reference")))


@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(jax.jacfwd, id="jacfwd"),
        pytest.param(jax.hessian, id="hessian"),
        pytest.param(lambda f: jax.grad(lambda w: jnp.sin(jax.grad(f)(w)).sum()), id="grad twice"),
        pytest.param(lambda f: jax.grad(lambda w: jax.jvp(f, [w], [w])[1]), id="grad of jvp"),
        pytest.param(lambda f: lambda w: jax.vmap(jax.grad(f))(jnp.stack([w, -w])), id="vmap"),
        pytest.param(lambda f: jax.grad(jax.checkpoint(f)), id="checkpoint"),
    ],
)
def test_other_derivatives(transform):
    def through(engine):
        return jax.jit(transform(lambda w: weighted_sum(run(PLAIN, w, engine=engine))))(KERNEL)

    assert_close(through("auto"), through("reference"), 1e-4)


def test_unused_outputs_do_not_poison_the_gradient():
    def step(w, h, x):
        h, _ = PLAIN(w, h, x)
        return h, (h, jnp.sqrt(0 * h), (x * jnp.nan) @ w)

    found = jax.grad(lambda w: run(step, w)[1][0].sum())(KERNEL)
    assert_close(found, jax.grad(lambda w: run(PLAIN, w, engine="reference")[1].sum())(KERNEL))


def test_results_that_no_kernel_touches_stay_unmapped_and_constant():
    def step(w, h, x):
        return PLAIN(w, h, x)[0], 2 * x

    mapped = jax.vmap(functools.partial(run, step), out_axes=(0, None))
    assert_close(mapped(np.stack([KERNEL, -KERNEL]))[1], 2 * INPUTS)

    def loss(kernel):
        carry, doubled = run(step, kernel)
        return carry.sum() + jax.pure_callback(np.sum, doubled.sum(), doubled)

    expected = jax.grad(lambda w: run(PLAIN, w, engine="reference")[0].sum())(KERNEL)
    assert_close(jax.grad(loss)(KERNEL), expected)


def test_a_linear_cell_can_be_transposed():
    def linear(inputs, **options):
        return run(lambda w, h, x: ((h + x) @ w,) * 2, KERNEL, inputs, **options)[1]

    cotangent = loss_weights(INPUTS)
    expected = jax.vjp(functools.partial(linear, engine="reference"), INPUTS)[1](cotangent)
    assert_close(jax.linear_transpose(linear, INPUTS)(cotangent), expected)


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["forward", "gradient"])
def test_automatic_checks_see_into_the_step(transform):
    step = recurrent(lambda w, a: jnp.nan_to_num(jnp.log(a)) @ w)
    checked = checkify.checkify(transform(lambda w: run(step, w)[1].sum()), checkify.nan_checks)
    assert "log" in checked(KERNEL)[0].get()


@pytest.mark.parametrize("forward_mode", [False, True])
def test_the_final_carry_needs_nothing_kept_for_each_step(forward_mode):
    def final(inputs):
        def carry(kernel):
            return run(PLAIN, kernel, inputs, time_major=True)[0]

        return jax.jvp(carry, [KERNEL], [KERNEL]) if forward_mode else carry(KERNEL)

    def temporary_bytes(steps):
        compiled = jax.jit(final).lower(normal(0, steps, BATCH, WIDTH)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(1000) - temporary_bytes(100) < 900 * BATCH * WIDTH


def test_export_with_a_symbolic_width():
    (width,) = jax.export.symbolic_shape("width")
    types = [jax.ShapeDtypeStruct(s, jnp.float32) for s in ((width, width), (BATCH, STEPS, width))]
    exported = jax.export.export(jax.jit(functools.partial(run, PLAIN)))(*types)
    assert_close(exported.call(KERNEL, INPUTS), run(PLAIN, KERNEL, engine="reference"))
