"""The fused engine without a GPU: lowered, run by XLA, or run on a model of a GPU."""

import contextlib
import functools
from unittest import mock

import jax
import pytest

from jaxrnn.engines._recurrence import Recurrence
from jaxrnn.engines.fused import _dispatch, _support
from tests.fused.machine import Machine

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
def tf32_products():
    """The products that XLA makes for built-in cells round their operands, as a GPU's do."""
    exact = Recurrence.dot

    def rounded(recurrence, left, right, contract=None):
        operands = (jax.lax.reduce_precision(a, 8, 10) for a in (left, right))
        return exact(recurrence, *operands, contract)

    with _setting(object()), mock.patch.object(Recurrence, "dot", rounded):
        yield


@contextlib.contextmanager
def modelled():
    """engine="fused" runs the real kernel, on the model of a GPU in `machine.py`."""
    from jaxrnn.engines.fused import _kernel

    launch = _kernel.sweeps_in_kernel

    def on_host(sweep, operands):
        with Machine().installed():
            return jax.device_get(launch(sweep, operands))

    def through_host(sweep, operands):
        results = jax.eval_shape(functools.partial(_dispatch.sweeps_in_xla, sweep), operands)
        return jax.pure_callback(functools.partial(on_host, sweep), results, operands)

    with (
        _setting(object()),
        mock.patch.object(_dispatch, "obstacle_in_lowering", lambda _: None),
        mock.patch.object(_kernel, "sweeps_in_kernel", through_host),
    ):
        yield
