"""Places a cell on a device or a mesh."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxrnn._cached_calls import call_compiled
from jaxrnn._context import Context
from jaxrnn._masking import Run
from jaxrnn._placement import as_sharding, current_sharding, is_staging, move, replicated
from jaxrnn._stateful import Snapshot
from jaxrnn._types import Array, PyTree
from jaxrnn.cells._foreign import adapt
from jaxrnn.wrappers._base import Wrapper


class DeviceWrapper(Wrapper):
    """Puts a cell's parameters, carry and outputs on a device or a mesh.

    JAX cannot place part of a compiled program on one named device, so among several devices that
    is an error inside `jax.jit`. Call the model un-jitted, where each wrapped cell is compiled by
    itself and `jax.grad` works, or use a `NamedSharding`, which works anywhere.

    Args:
        cell: Any cell, wrapper or stack. Its parameters are moved at once.
        placement: A `jax.Device`, a name such as "/cpu:0" or "gpu:1", or a sharding. A
            `NamedSharding` describes the carry and one step of output, `[*batch, features]`;
            parameters that are not yet on its mesh are replicated there.

    Example:
        >>> cell = jaxrnn.DeviceWrapper(jaxrnn.GRUCell(3, 5, rngs=nnx.Rngs(0)), "/cpu:0")
        >>> jaxrnn.RNN(cell)(jnp.ones((2, 9, 3))).device.platform
        'cpu'
    """

    def __init__(self, cell: Any, placement: Any) -> None:
        super().__init__(cell)
        as_sharding(placement)
        self.placement = placement
        if not is_staging():
            self.place_parameters()

    def place_parameters(self) -> None:
        """Moves the parameters to their place, as is needed after they have been replaced."""
        snapshot = Snapshot.of(self.cell)
        snapshot.write(self.cell, dict(enumerate(self._beside(snapshot.leaves))))
        for _, module in nnx.iter_modules(self):
            if isinstance(module, DeviceWrapper) and module is not self:
                module.place_parameters()  # The innermost placement wins.

    @property
    def pins_devices(self) -> bool:
        return True

    def output_structs(self, inputs: PyTree, context: Context) -> PyTree:
        return self.inner.output_structs(inputs, context)

    def start(self, inputs: PyTree, context: Context) -> PyTree:
        return self._place(self.inner.start(inputs, context), outermost=True)

    def advance(self, carry: PyTree, inputs: PyTree, context: Context) -> tuple[PyTree, PyTree]:
        carry, outputs = self._call(_advance, carry, inputs, context)
        return self._place(carry, outermost=True), self._place(outputs)

    def advance_sequence(
        self, carry: PyTree, inputs: PyTree, context: Context, run: Run
    ) -> tuple[PyTree, PyTree]:
        carry, outputs = self._call(_advance_sequence, carry, inputs, context, run)
        return self._place(carry, outermost=True), self._place(outputs, time_axis=run.batch_ndim)

    def _call(
        self, fn: Callable[..., PyTree], carry: PyTree, inputs: PyTree, context: Context, *rest: Run
    ) -> PyTree:
        arguments = (
            self._place(carry),
            self._place(inputs, time_axis=context.time_axis, batch_only=True),
            # Inner wrappers need these left free to follow their own devices.
            *((context, *rest) if self.inner.pins_devices else self._beside((context, *rest))),
        )

        def run(cell: Any) -> PyTree:
            compilable = adapt(cell).compilable
            return call_compiled(fn, cell, *arguments) if compilable else fn(cell, *arguments)

        snapshot = Snapshot.of(self.cell)
        placed = dataclasses.replace(snapshot, leaves=self._beside(snapshot.leaves))
        result, changes = placed.call(run)
        snapshot.write(self.cell, changes)
        return result

    def _place(
        self,
        tree: PyTree,
        *,
        time_axis: int | None = None,
        batch_only: bool = False,
        outermost: bool = False,
    ) -> PyTree:
        """Lays out steps as the placement says; with `outermost`, unless an inner wrapper has."""
        sharding = as_sharding(self.placement)

        def place(leaf: Array) -> Array:
            if outermost and self.inner.pins_devices and current_sharding(leaf) is not None:
                return leaf
            if not isinstance(sharding, NamedSharding):
                return _put(leaf, sharding)
            spec = list(sharding.spec)
            if time_axis is not None and time_axis < len(spec):
                spec.insert(time_axis, None)
            spec = spec[: jnp.ndim(leaf) - batch_only]
            return _put(leaf, sharding.update(spec=PartitionSpec(*spec)))

        return jax.tree.map(place, tree)

    def _beside(self, tree: PyTree) -> PyTree:
        """Brings arrays to the placement's devices, keeping the layout of those already there."""
        sharding = replicated(as_sharding(self.placement))

        def bring(leaf: Any) -> Any:
            here = current_sharding(leaf)
            settled = here is not None and here.device_set == sharding.device_set
            return leaf if settled or not isinstance(leaf, jax.Array) else move(leaf, sharding)

        return tree if is_staging() else jax.tree.map(bring, tree)


def _advance(cell: Any, *arguments: Any) -> PyTree:
    return adapt(cell).advance(*arguments)


def _advance_sequence(cell: Any, *arguments: Any) -> PyTree:
    return adapt(cell).advance_sequence(*arguments)


def _put(leaf: Array, sharding: Sharding) -> Array:
    if not is_staging():
        return move(leaf, sharding)
    if sharding.num_devices == 1:
        if set(jax.devices()) == sharding.device_set:
            return leaf
        raise ValueError(
            f"DeviceWrapper cannot place a cell on {next(iter(sharding.device_set))} inside "
            "jax.jit or a compiled loop: JAX would ignore that, or move the whole program. Call "
            "the model un-jitted (each wrapped cell is compiled by itself, and jax.grad works), "
            "or give DeviceWrapper a NamedSharding over a mesh."
        )
    if isinstance(sharding, NamedSharding) and sharding.mesh.explicit_axes:
        return jax.sharding.reshard(leaf, sharding)
    return lax.with_sharding_constraint(leaf, sharding)
