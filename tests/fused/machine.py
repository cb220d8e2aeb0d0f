"""A model of the GPU that stands in for `_mosaic.py`. A scalar is an array over all threads.

Threads run in lockstep, so mail must have arrived when it is first looked for. The model refuses
accesses that are out of bounds or misaligned, reads of memory that nothing has written or that
is still being fetched, and accesses to shared memory that no barrier orders.
"""

import contextlib
import functools
import math
from unittest import mock

import jax
import numpy as np
from jax import lax

NOBODY, SEVERAL = -1, -2


class Memory:
    """One buffer in global memory, or one in each of `copies` blocks."""

    def __init__(self, like, values=None, copies=None):
        self.shape, self.dtype, self.shared = like.shape, np.dtype(like.dtype), copies is not None
        self.size = math.prod(like.shape)
        total = self.size * (copies or 1)
        self.values = np.zeros(total, self.dtype) if values is None else np.array(values).ravel()
        self.ready = np.full(total, values is not None)
        self.writer, self.reader = np.full((2, total if self.shared else 0), NOBODY)

    def result(self):
        assert self.ready.all(), "an output was not written"
        return self.values.reshape(self.shape)


class Machine:
    @contextlib.contextmanager
    def installed(self):
        from jaxrnn.engines.fused import _mosaic

        def fori_loop(start, stop, body, carry):
            return functools.reduce(lambda c, i: body(np.int32(i), c), range(start, stop), carry)

        calls = {name: getattr(self, name) for name in dir(_mosaic) if name in vars(Machine)}
        calls = {name: call for name, call in calls.items() if not name.startswith("_")}
        with mock.patch.multiple(_mosaic, **calls), mock.patch.object(lax, "fori_loop", fori_loop):
            yield

    def launch(self, body, inputs, outputs, zeroed, shared, *, grid, clustered, threads):
        assert threads % 128 == 0 and (not clustered or grid[2] <= 16)
        *position, self.thread = np.indices((*grid, threads), np.int32).reshape(4, -1)
        self.block = np.arange(len(self.thread)) // threads
        self.first_of_cluster = self.block - position[2] if clustered else None
        self.active, self.batches = np.ones(len(self.thread), bool), []
        inputs = jax.tree.map(lambda a: Memory(a, a), inputs)
        outputs = jax.tree.map(Memory, outputs)
        zeroed = jax.tree.map(lambda a: Memory(a, np.zeros(a.shape, a.dtype)), zeroed)
        self.shared = jax.tree.map(lambda a: Memory(a, copies=math.prod(grid)), shared)
        body(tuple(position), self.thread, inputs, outputs, zeroed, self.shared)
        return jax.tree.map(Memory.result, outputs)

    def when(self, condition, fn, otherwise=None):
        outer, self.active = self.active, self.active & np.asarray(condition)
        result, self.active = fn(), outer
        return jax.tree.map(lambda a, b: np.where(condition, a, b), result, otherwise)

    def poll(self, attempt, count):
        self._whole(32)
        failed, values = attempt()
        assert len(values) == count and not np.asarray(failed)[self.active].any(), "it would hang"
        return values

    def load(self, ref, index, count=1, *, dtype=None, volatile=False):
        dtype = np.dtype(dtype or ref.dtype)
        at = self._addresses(ref, index, count * dtype.itemsize // ref.dtype.itemsize)
        assert ref.ready[at].all(), "a read of memory that is not ready"
        if ref.shared:
            self._touch(at, ref.reader, ref.writer)
        values = np.zeros((len(self.active), count), dtype)
        values[self.active] = ref.values[at].view(dtype)
        return list(values.T)

    def store(self, ref, index, values, *, volatile=False, block=None):
        at = self._addresses(ref, index, len(values), block)
        values = np.stack([self._own(value) for value in values], 1).astype(ref.dtype)
        if ref.shared and not volatile:
            self._touch(at, ref.writer, ref.reader)
        ref.values[at], ref.ready[at] = values, True
        assert ref.values[at].tobytes() == values.tobytes(), "threads disagree on a value"

    def fetch(self, copies):
        self.batches.append([])
        for source, origin, buffer, target in copies:
            assert source.dtype.itemsize == 4
            self.store(buffer, target, self.load(source, origin))
            at = self._addresses(buffer, target, 1)
            buffer.ready[at] = False
            self.batches[-1].append((buffer, at))

    def await_fetches(self, pending):
        while len(self.batches) > pending:
            for buffer, at in self.batches.pop(0):
                buffer.ready[at] = True

    def pin(self, values):
        pass

    def sync_block(self):
        assert self.active.all()
        for ref in jax.tree.leaves(self.shared):
            ref.reader[:] = ref.writer[:] = NOBODY

    def sync_cluster(self):
        assert self.first_of_cluster is not None
        self.sync_block()

    def warp_max(self, integer):
        return self._by_warp([integer]).max(1).repeat(32)

    def mma(self, dtype, a, b, c):
        """Places each word as the PTX manual's figures for mma.m16n8k16 show."""
        a, b = (self._by_warp(words).view(dtype).astype(np.float64) for words in (a, b))
        a = a.reshape(-1, 8, 4, 2, 2, 2).transpose(0, 4, 1, 3, 2, 5).reshape(-1, 16, 16)
        b = b.reshape(-1, 8, 4, 2, 2).transpose(0, 3, 2, 4, 1).reshape(-1, 16, 8)
        product = (a @ b).reshape(-1, 2, 8, 4, 2).transpose(0, 2, 3, 1, 4).reshape(-1, 32, 4)
        return list((product + self._by_warp(c)).astype(np.float32).reshape(-1, 4).T)

    def _whole(self, size):
        groups = self.active.reshape(-1, size)
        assert (groups == groups[:, :1]).all(), "a warp is divided"

    def _by_warp(self, values):
        self._whole(32)
        stacked = np.stack([np.broadcast_to(v, self.active.shape) for v in values], 1)
        return stacked.reshape(-1, 32, len(values))

    def _own(self, value):
        return np.broadcast_to(value, self.active.shape)[self.active]

    def _addresses(self, ref, index, count, block=None):
        flat = 0
        for position, size in zip(index, ref.shape, strict=True):
            flat = flat * size + self._own(position if size > 1 else 0)
        assert count * ref.dtype.itemsize in (2, 4, 8, 16) and not (flat % count).any()
        assert (flat >= 0).all() and (flat + count <= ref.size).all(), "out of bounds"
        if ref.shared:
            owner = self.block if block is None else self.first_of_cluster + block
            flat = flat + self._own(owner) * ref.size
        return flat[:, None] + np.arange(count)

    def _touch(self, at, own, other):
        """Notes the threads in `own`. No other thread may be in `other` since the last barrier."""
        thread = np.broadcast_to(self._own(self.thread)[:, None], at.shape)
        assert ((other[at] == NOBODY) | (other[at] == thread)).all(), "a race"
        before, own[at] = own[at], thread
        own[at[(own[at] != thread) | ((before != NOBODY) & (before != thread))]] = SEVERAL
