"""A whole sweep as one Pallas Mosaic GPU kernel.

Copies run in the background: the streams are fetched some steps ahead, and a step's results are
stored while its operands travel to the other blocks.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxrnn._types import Array, PyTree, Shape
from jaxrnn.engines.fused._elementwise import call_rewritten
from jaxrnn.engines.fused._mosaic import COMPILER_PARAMS, LAYOUT, Ref, shared
from jaxrnn.engines.fused._plan import ROWS, TILE, UNITS, Plan
from jaxrnn.engines.fused._product import Product, Scratch, arrange, spread
from jaxrnn.engines.fused._sweep import Handover, Operands, Results, Sweep, Tiles, sweeps_in_xla

# Unlikely to be the names of a user's mesh axes.
SWEEP_AXIS, ROWS_AXIS, BLOCK_AXIS = "jaxrnn_sweep", "jaxrnn_rows", "jaxrnn_block"


class _Buffers(NamedTuple):
    read: dict[str, Ref]  # [stage, gate, *TILE]
    fetched: Ref  # A barrier for each stage.
    written: dict[str, Ref]  # [gate, *TILE]
    product: Scratch


def sweeps_in_kernel(sweep: Sweep, operands: Operands) -> Results:
    """Several sweeps at once, along a leading axis of all arrays."""
    results = jax.eval_shape(functools.partial(sweeps_in_xla, sweep), operands)
    count, _, units, steps, rows = next(iter(results.streams.values())).shape
    read, written = (jax.tree.map(lambda a: a.shape[1], x.streams) for x in (operands, results))
    gates = results.products.shape[1], operands.first.operands.shape[1]
    plan = Plan(units // UNITS, *gates, sum(read.values()), sum(written.values()))
    pieces, down = jax.vmap(lambda m: arrange(plan, m, sweep.recurrence.dtype))(operands.matrix)
    stages = min(plan.stages, steps)
    buffers = _Buffers(
        {name: shared((stages, gates, *TILE)) for name, gates in read.items()},
        plgpu.Barrier(num_arrivals=len(read), num_barriers=stages),
        {name: shared((gates, *TILE)) for name, gates in written.items()},
        Scratch.of(plan, pieces.dtype),
    )

    def widened(stream: Array) -> Array:
        shape = stream.shape
        return jnp.broadcast_to(stream, (*shape[:2], max(shape[2], UNITS), *shape[3:]))

    def own(ref: Ref) -> Ref:
        size = ref.shape[0] // count
        return ref.at[pl.ds(lax.axis_index(SWEEP_AXIS) * size, size)]

    def body(inputs: PyTree, outputs: Results, buffers: _Buffers) -> None:
        (operands, down), outputs = jax.tree.map(own, (inputs, outputs))
        _run_block(sweep, plan, steps, operands, down, outputs, buffers)

    clustered = plan.blocks > 1
    out_types = jax.tree.map(lambda a: jax.ShapeDtypeStruct(_merged(a.shape), a.dtype), results)
    inputs = operands._replace(matrix=pieces, streams=jax.tree.map(widened, operands.streams)), down
    (made,) = plgpu.kernel(
        body,
        out_type=[out_types],
        scratch_types=[buffers],
        grid=(count, rows // ROWS),
        grid_names=(SWEEP_AXIS, ROWS_AXIS),
        cluster=(plan.blocks,) if clustered else (),
        cluster_names=(BLOCK_AXIS,) if clustered else (),
        compiler_params=COMPILER_PARAMS,
        kernel_name="jaxrnn_sweep",
    )(jax.tree.map(lambda a: a.reshape(_merged(a.shape)), inputs))
    return jax.tree.map(lambda a, like: a.reshape(like.shape), made, results)


def _merged(shape: Shape) -> Shape:
    """Sweeps join the gates and steps join the rows, since a copy has at most five tiled axes."""
    return shape[0] * shape[1], *shape[2:3], *([math.prod(shape[3:])] if shape[3:] else [])


def _run_block(
    sweep: Sweep,
    plan: Plan,
    steps: int,
    operands: Operands,
    down: Ref,
    results: Results,
    buffers: _Buffers,
) -> None:
    block = lax.axis_index(BLOCK_AXIS) if plan.blocks > 1 else jnp.int32(0)
    replicas, (stages,) = jnp.int32(plan.replicas), buffers.fetched.shape
    units = pl.ds(pl.multiple_of(lax.div(block, replicas) * UNITS, UNITS), UNITS)
    first_row, rows = lax.axis_index(ROWS_AXIS) * ROWS, results.carry.shape[-1]

    def window(ref: Ref, time: Array | int = 0) -> Ref:
        own_rows = pl.ds(pl.multiple_of(time * rows + first_row, ROWS), ROWS)
        return ref.at[:, units if ref.shape[1] > UNITS else slice(None), own_rows]

    def at_turn(ref: Ref, turn: Array | int) -> Ref:
        return window(ref, steps - 1 - turn if sweep.descending else turn)

    def fetch(turn: Array | int, stage: Array | int) -> None:
        for name, buffer in buffers.read.items():
            source = at_turn(operands.streams[name], turn)
            plgpu.copy_gmem_to_smem(source, buffer.at[stage], buffers.fetched.at[stage])

    def store(*copies: tuple[Tiles, Ref, Ref]) -> None:
        """Sends tiles through a buffer to a destination."""
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for tiles, buffer, _ in copies:
            for gate, tile in enumerate(tiles):
                buffer[gate] = tile
        plgpu.commit_smem()

        @pl.when(lax.rem(block, replicas) == 0)
        def send() -> None:
            for _, buffer, destination in copies:
                plgpu.copy_smem_to_gmem(buffer, destination)

    for stage in range(stages):
        fetch(stage, stage)
    product = Product(plan, block, operands.matrix, down, buffers.product)
    vectors = {name: _load_vectors(ref.at[:, units]) for name, ref in operands.vectors.items()}

    def advance(turn: Array, handover: Handover) -> Handover:
        stage = lax.rem(turn, jnp.int32(stages))
        plgpu.barrier_wait(buffers.fetched.at[stage])
        products = product.finish(turn, handover.operands)
        given = vectors | {name: _load(buffer.at[stage]) for name, buffer in buffers.read.items()}
        made = call_rewritten(sweep.step, handover, products, given)
        handover, written = jax.tree.map(lambda tile: plgpu.layout_cast(tile, LAYOUT), made)
        product.start(turn + 1, handover.operands)
        windows = {name: at_turn(ref, turn) for name, ref in results.streams.items()}
        # The barrier in this also frees the stage, and the product's operand.
        store(*((written[name], buffers.written[name], windows[name]) for name in written))
        pl.when(turn + stages < steps)(lambda: fetch(turn + stages, stage))
        return handover

    first = Handover(*(_load(window(ref), optimized=False) for ref in operands.first))
    product.start(jnp.int32(0), first.operands)
    plgpu.commit_smem()
    last = lax.fori_loop(jnp.int32(0), jnp.int32(steps), advance, first)
    # This also keeps the block alive for as long as others write to it.
    products = product.finish(jnp.int32(steps), last.operands)
    spare = next(iter(buffers.written.values())).at[pl.ds(0, 1)]
    for tiles, ref in ((last.carry, results.carry), (products, results.products)):
        for gate, tile in enumerate(tiles):
            store(([tile], spare, window(ref).at[pl.ds(gate, 1)]))
    plgpu.wait_smem_to_gmem(0)


def _load(ref: Ref, *, optimized: bool = True) -> Tiles:
    gates = range(ref.shape[0])
    return tuple(plgpu.load(ref.at[g], layout=LAYOUT, optimized=optimized) for g in gates)


def _load_vectors(ref: Ref) -> Tiles:
    load = functools.partial(plgpu.load, layout=LAYOUT.reduce(1), optimized=False)
    return tuple(spread(load(ref.at[g]), axis=0) for g in range(ref.shape[0]))
