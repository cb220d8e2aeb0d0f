"""A whole sweep as one GPU kernel."""

from __future__ import annotations

import functools
import math
import operator

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._types import Array, PyTree
from jaxrnn.engines.fused import _mosaic
from jaxrnn.engines.fused._elements import FETCHED_AHEAD, Elements, staging_types
from jaxrnn.engines.fused._elementwise import call_rewritten
from jaxrnn.engines.fused._mail import Mailbox, mailbox_type
from jaxrnn.engines.fused._mosaic import Ref
from jaxrnn.engines.fused._plan import Plan, choose
from jaxrnn.engines.fused._product import Buffers, Product, arrange
from jaxrnn.engines.fused._support import gpu_processors
from jaxrnn.engines.fused._sweep import Handover, Operands, Results, Sweep, sweeps_in_xla
from jaxrnn.engines.fused._team import Place, split

_LONGEST_GRID_AXIS = 65535


def sweeps_in_kernel(sweep: Sweep, operands: Operands) -> Results:
    """Several sweeps at once, along a leading axis of all arrays."""
    results = jax.eval_shape(functools.partial(sweeps_in_xla, sweep), operands)
    count, operand_gates, units, product_gates, _ = operands.matrix.shape
    rows = operands.first.carry[0].shape[1]
    plan = choose(product_gates, operand_gates, units, rows, count, gpu_processors())
    matrix, down = jax.vmap(lambda m: arrange(plan, m, sweep.recurrence.dtype))(operands.matrix)

    teams = count * math.ceil(rows / plan.rows)
    layers = math.ceil(teams / _LONGEST_GRID_AXIS)
    grid = layers, math.ceil(teams / layers), plan.blocks
    mail = mailbox_type(plan, math.prod(grid[:2])) if plan.blocks > 1 else None

    def body(
        at: PyTree, thread: Array, inputs: PyTree, results: Results, far: Ref, shared: PyTree
    ) -> None:
        (operands, down), (staged, buffers, near) = inputs, shared
        team = at[0] * grid[1] + at[1]
        place = Place(team, *split(team, count), at[2], thread)
        mailbox = Mailbox(plan, place, near if plan.clustered else far)
        product = Product(plan, place, operands.matrix, buffers, mailbox)
        elements = Elements(
            plan, place, operands.streams, results.streams, staged, sweep.descending
        )
        _run_thread(sweep, plan, elements, product, operands, down, results.last)
        mailbox.close()

    far, near = (None, mail) if plan.clustered else (mail, None)
    return _mosaic.launch(
        body,
        (operands._replace(matrix=matrix), down),
        results,
        far,
        (staging_types(plan, operands.streams), Buffers.types(plan, matrix.dtype), near),
        grid=grid,
        clustered=plan.clustered,
        threads=plan.threads,
    )


def _run_thread(
    sweep: Sweep,
    plan: Plan,
    elements: Elements,
    product: Product,
    operands: Operands,
    down: Ref,
    last: Handover,
) -> None:
    """Lists run over the thread's elements."""
    factors, vectors = elements.load_vectors(down), elements.load_vectors(operands.vectors)
    first = elements.load_state(operands.first)

    def offer(turn: Array, handovers: list[Handover]) -> None:
        for (row, unit), handover in zip(elements.in_block, handovers, strict=True):
            product.offer(turn, row, unit, handover.operands)

    def begin() -> None:
        for turn in range(FETCHED_AHEAD):
            elements.fetch(jnp.int32(turn))
        offer(jnp.int32(0), first)

    def step(turn: Array, handovers: list[Handover]) -> list[Handover]:
        given = list(map(operator.or_, vectors, elements.read(turn)))

        def equations(sums: PyTree) -> PyTree:
            products = jax.tree.map(jnp.multiply, sums, factors)
            return list(map(sweep.step, handovers, products, given))

        # Other work fills the wait for mail: here if the sums travel, else after the offer.
        def obtain(early: list[Array]) -> PyTree:
            if plan.scatters:
                elements.fetch(turn + FETCHED_AHEAD)
                _mosaic.pin([value for value in early if value.dtype == jnp.float32])
            return [product.result(turn, *where) for where in elements.in_block]

        made = call_rewritten(equations, factors, obtain)
        following, written = map(list, zip(*made, strict=True))
        offer(turn + 1, following)
        if not plan.scatters:
            elements.fetch(turn + FETCHED_AHEAD)
        elements.write(turn, written)
        return following

    def advance(turn: Array, handovers: list[Handover]) -> list[Handover]:
        product.multiply(turn)
        return _mosaic.when(elements.any, lambda: step(turn, handovers), handovers)

    _mosaic.when(elements.any, begin)
    handovers = lax.fori_loop(jnp.int32(0), jnp.int32(elements.steps), advance, first)
    _mosaic.when(elements.any, lambda: elements.finish(last, handovers))
