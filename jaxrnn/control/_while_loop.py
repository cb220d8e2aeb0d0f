"""A loop that each example leaves on its own condition."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._cached_calls import call_cached
from jaxrnn._checks import checked_max_steps
from jaxrnn._loop_types import trace_body, widen
from jaxrnn._masking import select, stand_ins, zero_skipped
from jaxrnn._types import Array, PyTree, shapes_of
from jaxrnn.control._bounded import bounded_loop
from jaxrnn.control._examples import as_batch, placed_alike, returning_pair
from jaxrnn.control._lockstep import borrow_unless


class LoopResult(NamedTuple):
    """What `while_loop` returns.

    Attributes:
        carry: Each example's last carry.
        outputs: `[batch, max_steps, ...]`, zero past an example's last step; None without
            `has_outputs`.
        steps: How often the body ran for each example.
        finished: False where `max_steps` stopped an example whose condition still held.
    """

    carry: PyTree
    outputs: PyTree
    steps: Array
    finished: Array


jax.export.register_namedtuple_serialization(LoopResult, serialized_name="jaxrnn.LoopResult")


def while_loop(
    cond: Callable[[PyTree], Array],
    body: Callable[[PyTree], PyTree],
    init: PyTree,
    *,
    max_steps: int,
    has_outputs: bool = False,
) -> LoopResult:
    """Runs `while cond(carry): carry = body(carry)` for each example of a batch.

    Values and gradients are those of that Python loop, even if `body` would give NaN on an example
    that has finished. The work stops once all examples have.

    Args:
        cond: Maps one example's carry to one bool.
        body: Maps one example's carry to the next. Both functions may close over modules and
            arrays, and gradients reach those.
        init: A pytree of arrays `[batch, ...]`. A scalar stands for all examples.
        max_steps: The most steps that an example takes.
        has_outputs: `body` returns `(carry, outputs)`, and the outputs are stacked over time.

    Example:
        >>> result = jaxrnn.while_loop(
        ...     lambda x: x > 1, lambda x: x / 2, jnp.array([1.0, 6.0, 99.0]), max_steps=4
        ... )
        >>> result.carry.tolist(), result.steps.tolist(), result.finished.tolist()
        ([1.0, 0.75, 6.1875], [0, 3, 4], [True, True, False])
    """
    max_steps = checked_max_steps(max_steps)
    step = returning_pair("body", body if has_outputs else lambda carry: (body(carry), None))

    def holds(carry: PyTree) -> Array:
        flag = cond(lax.stop_gradient(carry))
        if jnp.shape(flag) != () or jnp.result_type(flag) != jnp.bool_:
            raise TypeError(
                f"cond must return one bool for one example, but returned "
                f"{jax.tree.map(jax.typeof, flag)}. Compare, and reduce with .any() or .all()."
            )
        return flag

    return call_cached(lambda init: _run(jax.vmap(holds), jax.vmap(step), init, max_steps), init)


def _run(
    cond: Callable[[PyTree], Array], body: Callable[[PyTree], PyTree], init: PyTree, max_steps: int
) -> LoopResult:
    sizes = [jnp.shape(leaf)[0] for leaf in jax.tree.leaves(init) if jnp.ndim(leaf)]
    if not sizes:
        raise ValueError(
            f"init has shape {shapes_of(init)}, but while_loop needs a leading batch axis. For one "
            "example, add an axis of size 1."
        )
    init, (traced, closure) = trace_body(body, placed_alike(as_batch("init", init, sizes[0])))
    started = cond(init)
    # A finished example computes on its first carry; one that never starts, on another's.
    spare, closure = borrow_unless(started.any(), (stand_ins(started, init), closure))

    def step(_: Array, live: Array, state: PyTree) -> tuple[Array, PyTree, PyTree]:
        carry, steps = state
        new, outputs = traced(closure, select(live, carry, spare))
        carry = select(live, widen(new, carry), carry)
        return (
            live & cond(carry),
            (carry, steps + live.astype(steps.dtype)),
            zero_skipped(live, outputs),
        )

    state = init, jnp.zeros_like(started, jnp.int32)
    live, (carry, steps), outputs = bounded_loop(step, started, state, max_steps=max_steps)
    return LoopResult(carry, outputs, steps, ~live)
