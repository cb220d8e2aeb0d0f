"""The fused engine without a GPU: lowered, run by XLA, or run in Pallas's interpreter."""

import collections
import contextlib
import functools
import threading
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxrnn.engines.fused import _dispatch, _support

# The patches below change what is traced and lowered, so JAX's caches must know of them.
_setting = jax.make_user_context(None)

needs_mosaic = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs a later Mosaic")


def kernels_in(fn, *args):
    """How many kernels `fn(*args)` holds when it is lowered for CUDA."""
    lowered = jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",))
    return lowered.as_text().count("@mosaic_gpu")


@contextlib.contextmanager
def on_gpu(generation=9, widths=range(1, 513)):
    """As if the default device were a GPU, and the kernel had been proven at `widths` on Hopper."""
    with (
        _setting((generation, widths)),
        mock.patch.object(_support, "gpu_generation", lambda: generation),
        mock.patch.dict(_support.PROVEN_WIDTHS, {9: widths}),
    ):
        yield


@contextlib.contextmanager
def interpreted():
    """engine="fused" runs the real kernel, with checks for races and for reads of unset memory."""
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from jaxrnn.engines.fused import _kernel

    launch, faults = _kernel.sweeps_in_kernel, []

    def on_host(sweep, operands):
        mail = _Mail()
        checks = plgpu.InterpretGPUParams(detect_races=True, uninitialized_memory="nan")
        with mail.installed(), plgpu.force_gpu_interpret_mode(checks):
            results = jax.block_until_ready(jax.jit(functools.partial(launch, sweep))(operands))
        faults.extend(mail.faults + [f"unread mail {key}" for key in mail.inboxes])
        faults.extend(["a race"] * gpu_callbacks.get_races().races_found)
        return results

    def through_host(sweep, operands):
        results = jax.eval_shape(functools.partial(_dispatch.sweeps_in_xla, sweep), operands)
        return jax.pure_callback(functools.partial(on_host, sweep), results, operands)

    with (
        _setting(object()),
        mock.patch.object(_dispatch, "obstacle_in_lowering", lambda _: None),
        mock.patch.object(_kernel, "sweeps_in_kernel", through_host),
    ):
        yield
    assert not faults


class _Mail:
    """Stands in for the three calls that the interpreter cannot follow, and checks their protocol.

    A flag holds its own number. Every call reads and rewrites it, which keeps the calls in order.
    """

    def __init__(self):
        self.changed = threading.Condition()
        self.inboxes = {}  # By (block, flag), the tiles by position.
        self.rounds = collections.Counter()
        self.faults = []

    def installed(self):
        from jaxrnn.engines.fused import _kernel, _mosaic

        def open_flags(*flags):
            for number, flag in enumerate(flags):
                flag[...] = jnp.full(flag.shape, number, jnp.int32)
            flags[0][...] = jax.pure_callback(self._open, flags[0][...], flags[0][...], me())

        def post(tile, inbox, position, flag, block):
            number = flag[...]
            flag[...] = jax.pure_callback(self._post, number, number, block, position, tile)

        def await_full(inbox, flag, round_):
            wait = functools.partial(self._await, inbox.shape[0])
            tiles = jax.ShapeDtypeStruct(inbox.shape, inbox.dtype)
            tiles = jax.pure_callback(wait, tiles, flag[...], me(), round_)
            for position, tile in enumerate(tiles):
                inbox[position] = tile

        me = functools.partial(lax.axis_index, _kernel.BLOCK_AXIS)
        return mock.patch.multiple(_mosaic, open_flags=open_flags, post=post, await_full=await_full)

    def _open(self, flag, block):
        with self.changed:
            for key in [key for key in self.rounds if key[0] == int(block)]:
                del self.rounds[key]
        return flag

    def _post(self, flag, block, position, tile):
        with self.changed:
            inbox = self.inboxes.setdefault((int(block), int(np.asarray(flag)[0])), {})
            if int(position) in inbox:
                self.faults.append(f"unread mail overwritten in block {block}")
            inbox[int(position)] = np.array(tile)
            self.changed.notify_all()
        return flag

    def _await(self, count, flag, block, round_):
        key = int(block), int(np.asarray(flag)[0])
        with self.changed:
            if not self.changed.wait_for(lambda: len(self.inboxes.get(key, ())) == count, 120):
                raise TimeoutError(f"Block {block} would hang.")
            if int(round_) != self.rounds[key]:
                self.faults.append(f"block {block} waits for the wrong round")
            self.rounds[key] += 1
            inbox = self.inboxes.pop(key)
        return np.stack([inbox[position] for position in range(count)])
