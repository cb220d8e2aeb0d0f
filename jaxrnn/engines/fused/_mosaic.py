"""Every call into Pallas and Mosaic GPU, so that a JAX upgrade touches this file alone.

A step of a recurrence is too short for the tiles that Pallas offers, so the kernel is written for
one GPU thread: each scalar in it is a register, and may differ from thread to thread.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, nvvm, vector

from jaxrnn._types import Array, PyTree

Ref = Any
Index = tuple[Array | int, ...]  # An element of a Ref. An axis of size one broadcasts.

_SCALAR = plgpu.Layout.WG_SPLAT(())
_WRITTEN = plgpu.RefType()
_READ = plgpu.RefType(write=False) if hasattr(_WRITTEN, "write") else _WRITTEN  # After jax 0.11.
_MOST_TRIES = 2**28  # A minute or more.


def launch(
    body: Callable[..., None],
    inputs: PyTree,
    outputs: PyTree,
    zeroed: PyTree,
    shared: PyTree,
    *,
    grid: tuple[int, int, int],
    clustered: bool,
    threads: int,
) -> PyTree:
    """Runs `body(position in the grid, thread, inputs, outputs, zeroed, shared)` on Refs.

    The last three are given as types. `zeroed` is scratch in global memory. If `clustered`, the
    last axis of the grid is a cluster.
    """
    # Unlikely to be the names of a user's mesh axes.
    names, plain = ("jaxrnn_z", "jaxrnn_y", "jaxrnn_x"), 2 if clustered else 3
    zeroed = jax.tree.map(lambda a: jax.new_ref(jnp.zeros(a.shape, a.dtype)), zeroed)

    def kernel(inputs: PyTree, outputs: PyTree, shared: PyTree) -> None:
        (thread,) = _emit(lambda: [utils.thread_idx()], [], jnp.int32)
        body(tuple(map(lax.axis_index, names)), thread, inputs, outputs, zeroed, shared)

    return plgpu.kernel(
        kernel,
        out_type=[outputs],
        scratch_types=[jax.tree.map(lambda a: plgpu.SMEM(a.shape, a.dtype), shared)],
        grid=grid[:plain],
        grid_names=names[:plain],
        cluster=grid[plain:],
        cluster_names=names[plain:],
        num_threads=threads // 128,
        thread_name="jaxrnn_warpgroup",
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            unsafe_no_auto_barriers=True,
            lowering_semantics=plgpu.LoweringSemantics.Lane,
        ),
        kernel_name="jaxrnn_sweep",
    )(inputs)[0]


def when(condition: Array | bool, fn: Callable[[], PyTree], otherwise: PyTree = None) -> PyTree:
    """`fn()` in the threads where `condition` holds."""
    return fn() if condition is True else lax.cond(condition, fn, lambda: otherwise)


def poll(attempt: Callable[[], tuple[Array, list[Array]]], count: int) -> list[Array]:
    """Repeats `attempt() -> (failed, count floats)` until it succeeds in the whole warp."""

    def again(loop: PyTree) -> PyTree:
        # An error is better than a hang, should the blocks not all be running.
        when(loop[0] == _MOST_TRIES, lambda: _do(llvm.intr_trap))
        failed, values = attempt()
        (failed,) = _emit(lambda f: [nvvm.vote_sync(_i32(-1), f, "any")], [failed], jnp.bool)
        return loop[0] + 1, failed, values

    first = jnp.int32(0), jnp.bool(True), [jnp.float32(0)] * count
    return lax.while_loop(lambda loop: loop[1], again, first)[2]


def load(
    ref: Ref, index: Index, count: int = 1, *, dtype: Any = None, volatile: bool = False
) -> list[Array]:
    """`count` neighbours in one aligned access. A `dtype` reinterprets their bits."""
    dtype = np.dtype(dtype or ref.dtype)

    def emit(pointer: Any) -> Sequence[Any]:
        kind = ir.VectorType.get((count,), utils.dtype_to_ir_type(dtype))
        values = llvm.load(kind, pointer, alignment=count * dtype.itemsize, volatile_=volatile)
        return [vector.extract(values, [], [k]) for k in range(count)]

    return _emit(emit, [(ref, index)], *[dtype] * count)


def store(
    ref: Ref,
    index: Index,
    values: Sequence[Array],
    *,
    volatile: bool = False,
    block: Array | int | None = None,
) -> None:
    """Neighbours in one aligned access; with `block`, to the shared memory of that block."""

    def emit(pointer: Any, rank: Any, *registers: Any) -> None:
        pointer = pointer if block is None else utils.get_cluster_ptr(pointer, rank, generic=False)
        size = len(values) * ref.dtype.itemsize
        llvm.store(_vector(registers), pointer, alignment=size, volatile_=volatile)

    rank = jnp.int32(0 if block is None else block)
    _do(emit, (ref, index), rank, *(value.astype(ref.dtype) for value in values), writes=ref)


def fetch(copies: Sequence[tuple[Ref, Index, Ref, Index]]) -> None:
    """Starts a batch of copies, each of 32 bits from global to shared memory."""

    def copy(source: Any, target: Any) -> None:
        source = llvm.addrspacecast(llvm.PointerType.get(1), source)
        nvvm.cp_async_shared_global(target, source, 4, "ca")

    for source, origin, buffer, target in copies:
        _do(copy, (source, origin), (buffer, target), writes=buffer)
    _do(nvvm.cp_async_commit_group)


def await_fetches(pending: int) -> None:
    """Returns once all but this thread's last `pending` batches have arrived."""
    _do(lambda: nvvm.cp_async_wait_group(pending))


def pin(values: Sequence[Array]) -> None:
    """Has the compiler compute float32 `values` here, rather than where they are used."""
    for value in values:
        _do(lambda x: llvm.inline_asm(None, [x], "", "f", has_side_effects=True), value)


def sync_block() -> None:
    _do(nvvm.barrier)


def sync_cluster() -> None:
    _do(lambda: nvvm.cluster_arrive(aligned=True))
    _do(lambda: nvvm.cluster_wait(aligned=True))


def warp_max(integer: Array) -> Array:
    return _emit(lambda x: [nvvm.redux_sync(x, "max", _i32(-1))], [integer], jnp.int32)[0]


def mma(dtype: Any, a: Sequence[Array], b: Sequence[Array], c: Sequence[Array]) -> list[Array]:
    """A warp's `a @ b + c`, of 16 x 16 by 16 x 8. A word of `a` or `b` is two numbers of `dtype`.

    With `g, q = divmod(lane, 4)`, a thread holds `a[g + 8 * (i % 2), 2 * q + 8 * (i // 2)]`,
    `b[2 * q + 8 * i, g]` and `c[g + 8 * (i // 2), 2 * q + i % 2]` in its word `i`.
    """

    def emit(*registers: Any) -> Sequence[Any]:
        f32, words, types = ir.F32Type.get(), registers[:6], "bf16"
        if dtype == jnp.float16:
            pair = ir.VectorType.get((2,), ir.F16Type.get())
            words, types = tuple(llvm.bitcast(pair, word) for word in words), "f32.f32"
        name, operands = f"llvm.nvvm.mma.m16n8k16.row.col.{types}", [*words, *registers[6:]]
        result = llvm.StructType.get_literal([f32] * 4)
        sums: Any = llvm.call_intrinsic(result, name, operands, [], [])
        return [llvm.extractvalue(f32, sums, [k]) for k in range(4)]

    return _emit(emit, [*a, *b, *c], *[jnp.float32] * 4)


def _do(emit: Callable[..., Any], *arguments: Any, writes: Ref = None) -> None:
    def without_results(*registers: Any) -> Sequence[Any]:
        emit(*registers)
        return []

    _emit(without_results, arguments, writes=writes)


def _emit(
    emit: Callable[..., Sequence[Any]], arguments: Sequence[Any], *dtypes: Any, writes: Ref = None
) -> Any:
    """The registers of `dtypes` that `emit` makes when the kernel is lowered.

    It is given a register for each scalar in `arguments`, and a pointer for each `(ref, index)`.
    """
    leaves, structure = jax.tree.flatten(list(arguments))
    constants = [leaf if isinstance(leaf, int) else None for leaf in leaves]
    traced = [leaf for leaf in leaves if not isinstance(leaf, int)]

    def kind(leaf: Any) -> Any:
        is_ref = isinstance(jax.typeof(leaf), jax.ref.AbstractRef)
        return _WRITTEN if leaf is writes else _READ if is_ref else _SCALAR

    @plgpu.inline_mgpu(
        arg_types=list(map(kind, traced)),
        return_type=[plgpu.ShapeDtypeStruct((), dtype, _SCALAR) for dtype in dtypes],
    )
    def inline(_: Any, *values: Any) -> Any:
        lowered = (v if isinstance(v, ir.Value) else v.registers.item() for v in values)
        given = structure.unflatten(next(lowered) if c is None else c for c in constants)
        made = emit(*(_pointer(*item) if isinstance(item, tuple) else item for item in given))
        return [
            mgpu.FragmentedArray.splat(register, (), is_signed=utils.is_signed(dtype))
            for register, dtype in zip(made, dtypes, strict=True)
        ]

    return inline(*traced)


def _pointer(ref: Any, index: Sequence[Any]) -> Any:
    """Constants are added last, so that they become part of the instruction."""
    kind, pointer, constant = ir.MemRefType(ref.type), utils.memref_ptr(ref), 0
    integer = ir.IntegerType.get_signless(32 if utils.is_smem_ref(ref) else 64)
    offset = mgpu.c(0, integer)
    for axis, position in enumerate(index):
        stride = math.prod(kind.shape[axis + 1 :])
        if isinstance(position, int):
            constant += position * stride
        elif kind.shape[axis] > 1:
            position = position if position.type == integer else arith.extsi(integer, position)
            offset = arith.addi(offset, arith.muli(position, mgpu.c(stride, integer)))
    for part in (offset, mgpu.c(constant, integer)):
        pointer = utils.getelementptr(pointer, [part], kind.element_type)
    return pointer


def _vector(registers: Sequence[Any]) -> Any:
    return vector.from_elements(ir.VectorType.get((len(registers),), registers[0].type), registers)


def _i32(value: int) -> Any:
    return mgpu.c(value, ir.IntegerType.get_signless(32))
