"""Every call below Pallas's documented interface, so that a JAX upgrade touches this file alone.

They let the blocks of a cluster send each other tiles. `plgpu.async_store_smem` would make every
thread arrive on the remote barrier. Here the receiver announces how many bytes it expects, and
senders only store. A flag is a hardware barrier in an ordinary buffer of shared memory.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, nvvm

from jaxrnn._types import Array, Shape
from jaxrnn.engines.fused._plan import ROWS, TILE_BYTES

Ref = Any

LAYOUT = plgpu.Layout.WGMMA
COMPILER_PARAMS = plgpu.CompilerParams(
    approx_math=True,
    unsafe_no_auto_barriers=True,
    lowering_semantics=plgpu.LoweringSemantics.Lane,
)
_SCALAR = plgpu.Layout.WG_SPLAT(())


def shared(shape: Shape, dtype: Any = jnp.float32) -> Any:
    """A buffer in shared memory that copies and tensor cores can both use."""
    return plgpu.SMEM(shape, dtype, transforms=_tiled(dtype))


def flags(count: int) -> Any:
    return plgpu.SMEM((count, 4), jnp.int32)


def open_flags(*refs: Ref) -> None:
    """Returns once the flags of all blocks of the cluster are ready."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),) * len(refs))
    def initialize(_: Any, *refs: Any) -> None:
        one = mgpu.c(1, ir.IntegerType.get_signless(32))
        for ref in refs:
            pointer = _barrier(ref).get_ptr()
            nvvm.mbarrier_init(pointer, one, predicate=mgpu.single_thread_predicate())
        nvvm.fence_mbarrier_init()
        nvvm.cluster_arrive(aligned=True)
        nvvm.cluster_wait(aligned=True)

    initialize(*refs)


def post(tile: Array, inbox: Ref, position: Any, flag: Ref, block: Array) -> None:
    """Starts to store `tile` at `inbox[position]` of another block, or of this one."""
    types = LAYOUT, plgpu.RefType(_tiled(tile.dtype)), plgpu.RefType(), _SCALAR

    @plgpu.inline_mgpu(arg_types=types)
    def store(_: Any, tile: Any, destination: Any, flag: Any, block: Any) -> None:
        tile.store_tiled_async(
            destination,
            _barrier(flag),
            cluster_dim=gpu.Dimension.x,
            cluster_idx=arith.index_cast(ir.IndexType.get(), block.registers.item()),
            swizzle=4 * ROWS,
            tiling_rank=2,
        )

    store(tile, inbox.at[position], flag, block)


def await_full(inbox: Ref, flag: Ref, round_: Array) -> None:
    """Returns once every position of `inbox` has been posted to, for the time numbered `round_`."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), _SCALAR))
    def wait(_: Any, flag: Any, round_: Any) -> None:
        barrier, expected = _barrier(flag), inbox.shape[0] * TILE_BYTES
        barrier.arrive_expect_tx(expected, predicate=mgpu.single_thread_predicate())
        barrier.wait_parity(arith.trunci(ir.IntegerType.get_signless(1), round_.registers.item()))

    wait(flag, round_)


def _tiled(dtype: Any) -> tuple[Any, Any]:
    return plgpu.TilingTransform((8, ROWS)), plgpu.SwizzleTransform(ROWS * np.dtype(dtype).itemsize)


def _barrier(ref: Any) -> Any:
    zero = mgpu.c(0, ir.IntegerType.get_signless(32))
    return mgpu.BarrierRef(mgpu_utils.memref_ptr(ref), zero, None, 1)
