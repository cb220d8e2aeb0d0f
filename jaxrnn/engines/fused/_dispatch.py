"""Chooses between the kernel and XLA when a sweep is lowered, since only then is the target known.

Both have the same results, so one may save for the backward pass what the other reads.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxrnn._types import Array
from jaxrnn.engines._choices import Request
from jaxrnn.engines.fused._support import obstacle_in_lowering
from jaxrnn.engines.fused._sweep import Operands, Results, Sweep, sweeps_in_xla

Implementation = Callable[[Sweep, Operands], Results]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Call:
    request: Request
    sweep: Sweep
    operands: Any  # Their structure. Each has a leading axis of sweeps that run at the same time.

    def run(self, implementation: Implementation, *leaves: Array) -> list[Array]:
        return jax.tree.leaves(implementation(self.sweep, self.operands.unflatten(leaves)))


def run_sweep(request: Request, sweep: Sweep, operands: Operands) -> Results:
    operands = jax.tree.map(lambda a: a[None], operands)
    leaves, structure = jax.tree.flatten(operands)
    results = jax.tree.structure(jax.eval_shape(functools.partial(sweeps_in_xla, sweep), operands))
    made = _sweep_p.bind(*leaves, call=_Call(request, sweep, structure))
    return results.unflatten(leaf[0] for leaf in made)


# Pallas itself fails this check for any kernel with scratch memory. No user's code is traced here.
@jax.check_tracer_leaks(False)
def _lower(context: Any, *leaves: Any, call: _Call) -> Any:
    module, request = context.module_context, call.request
    obstacle = obstacle_in_lowering(module)
    if module.lowering_parameters.for_export and request.engine == "auto":
        obstacle = "an export may be run on another GPU"
    if obstacle:
        request.settle("scan", obstacle)
        implementation: Implementation = sweeps_in_xla
    else:
        # Slow to import, and not there on every platform.
        from jaxrnn.engines.fused._kernel import sweeps_in_kernel

        request.settle("fused", "it is measured to win here")
        implementation = sweeps_in_kernel
    return mlir.lower_fun(functools.partial(call.run, implementation))(context, *leaves)


def _result_types(*types: Any, call: _Call) -> Sequence[Any]:
    return jax.make_jaxpr(functools.partial(call.run, sweeps_in_xla))(*types).out_avals


def _run_eagerly(*leaves: Array, call: _Call) -> list[Array]:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_sweep_p.bind, call=call))(*leaves)


def _map(leaves: Sequence[Array], axes: Sequence[int | None], *, call: _Call) -> Any:
    leaves = jax.vmap(lambda *same: same, tuple(axes))(*leaves)
    leading = leaves[0].shape[:2]
    results = _sweep_p.bind(*(lax.collapse(leaf, 0, 2) for leaf in leaves), call=call)
    return [leaf.reshape(*leading, *leaf.shape[1:]) for leaf in results], [0] * len(results)


_sweep_p = Primitive("jaxrnn_sweep")
_sweep_p.multiple_results = True
_sweep_p.def_impl(_run_eagerly)
_sweep_p.def_abstract_eval(_result_types)
mlir.register_lowering(_sweep_p, _lower)
batching.primitive_batchers[_sweep_p] = _map
