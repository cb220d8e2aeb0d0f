import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import jaxrnn
from tests.control.helpers import exported, stacked, summed
from tests.support import assert_close, compilations, normal

BATCH, STEPS = 4, 3
KERNEL = normal(0, 2, 2)


def branches(kernel, code):
    """Each is NaN unless `code`, which they close over, is its own number."""
    return [
        lambda x, n=n: jnp.tanh(jnp.sqrt(1.0 + n - 9 * (code - n) ** 2) * x @ kernel) + n
        for n in range(3)
    ]


def chosen(kernel, code, x):
    return jaxrnn.switch(code, branches(kernel, code), x)


def on_a_batch(kernel, codes, x):
    own = [lambda code, x, n=n: branches(kernel, code)[n](x) for n in range(3)]
    for code in codes.T:
        x = jaxrnn.switch(code, own, code, x)
    return x


def inside_scan(kernel, codes, x):
    return jaxrnn.scan(lambda x, code: (chosen(kernel, code, x), None), x, codes)[0]


def inside_while_loop(kernel, codes, x):
    def body(carry):
        t, codes, x = carry
        return t + 1, codes, chosen(kernel, codes[t], x)

    return jaxrnn.while_loop(lambda c: c[0] < STEPS, body, (0, codes, x), max_steps=5).carry[2]


def with_gradients(fn):
    def loss(kernel, codes, x):
        y = fn(kernel, codes, x)
        return jnp.sin(y).sum(), y

    return jax.grad(loss, (0, 2), has_aux=True)


take_branch = jax.jit(lambda kernel, n, x: branches(kernel, n)[n](x), static_argnums=1)


@with_gradients
def python_loop(kernel, codes, x):
    for code in codes:
        x = take_branch(kernel, int(code), x)
    return x


USES = [jax.jit(with_gradients(fn)) for fn in (on_a_batch, inside_scan, inside_while_loop)]


@given(arrays(np.int32, (BATCH, STEPS), elements=st.integers(0, 2), fill=st.nothing()))
@example(np.int32([[2, 2, 0]] * BATCH))
def test_equals_a_python_branch_in_values_and_gradients(codes):
    x = normal(1, BATCH, 2)
    rows = [python_loop(KERNEL, *row) for row in zip(codes, x, strict=True)]
    d_kernel, (d_x, y) = summed([d[0] for d, _ in rows]), stacked([(d[1], y) for d, y in rows])
    for use in USES:
        assert_close(use(KERNEL, codes, x), ((d_kernel, d_x), y))


def test_an_example_with_nan_data_does_not_spoil_the_others():
    codes, x = np.int32([[0] * STEPS, [1] * STEPS] * 2), normal(1, BATCH, 2)
    (_, expected), _ = USES[1](KERNEL, codes, x)
    x[0] = np.nan
    (_, d_x), _ = USES[1](KERNEL, codes, x)
    assert_close(np.asarray(d_x)[1:], np.asarray(expected)[1:])


def test_per_example_gradients():
    codes, x = np.int32([[0], [2], [0]]), normal(1, 3, 2)
    each = jax.vmap(with_gradients(lambda k, c, x: chosen(k, c[0], x)), (None, 0, 0))
    expected = stacked([python_loop(KERNEL, *row) for row in zip(codes, x, strict=True)])
    assert_close(jax.jit(each)(KERNEL, codes, x), expected)


def test_parameters_are_not_copied_for_each_example():
    codes, x = np.zeros((7, STEPS), np.int32), normal(1, 7, 2)
    assert "7x2x2x" not in USES[1].lower(KERNEL, codes, x).as_text()


def test_a_branch_that_none_takes_is_not_run():
    ran = []

    def branch(number):
        return lambda x: (jax.debug.callback(lambda: ran.append(number)), x + number)[1]

    def step(total, index):
        return jaxrnn.switch(index, [branch(0), branch(1), branch(2)], total), None

    total, _ = jaxrnn.scan(step, 0, np.int32([[0], [2], [2]]))
    assert total.tolist() == [0, 2, 2]
    jax.effects_barrier()
    assert sorted(ran) == [0, 2]


def test_traced_indices_are_clamped_in_an_export_for_any_batch():
    def pick(index):
        return jaxrnn.switch(index, [lambda: 1, lambda: 2.5])

    assert exported(pick, ("batch", "int32")).call(np.int32([-3, 1, 9])).tolist() == [1, 2.5, 2.5]


def test_unjitted_calls_compile_once():
    jaxrnn.switch([0, 1], [lambda x: -x, lambda x: x], np.float32([1, 2]))
    with compilations() as seen:
        result = jaxrnn.switch([1, 0], [lambda x: -x, lambda x: x], np.float32([3, 4]))
    assert (result.tolist(), seen) == ([3, -4], [])


@pytest.mark.parametrize(
    ("index", "functions", "error", "message"),
    [
        ([0, 2], [jnp.sin, jnp.cos], ValueError, "holds 2, but 2 branches"),
        ([0.0, 1.0], [jnp.sin, jnp.cos], ValueError, "one integer or bool"),
        ([0, 0, 0], [jnp.sin], ValueError, "batch axis of size 3"),
        ([0, 1], [jnp.sin, jnp.sum], ValueError, r"Branch 1 returns \(\)"),
        ([0, 0], [], TypeError, "one or more functions"),
    ],
)
def test_bad_input_is_named(index, functions, error, message):
    with pytest.raises(error, match=message):
        jaxrnn.switch(index, functions, np.ones((2, 3)))
