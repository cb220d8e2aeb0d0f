"""The protocol that jaxrnn's cells and wrappers share."""

from __future__ import annotations

import contextlib
import dataclasses
import numbers

import jax
import jax.numpy as jnp
from flax import nnx

from jaxrnn._context import Context, as_key
from jaxrnn._loop_types import in_container_of
from jaxrnn._masking import Run, inert_if_unused
from jaxrnn._module import Module
from jaxrnn._placement import is_staging
from jaxrnn._stateful import Snapshot
from jaxrnn._types import Array, PyTree, Randomness, is_inexact
from jaxrnn.engines._choices import Request
from jaxrnn.engines._reference import masked_scan


class Cell(Module, nnx.RNNCellBase):
    """A Flax cell that also knows the fastest way to run itself over a sequence.

    Any object with Flax's three members (`initialize_carry`, `__call__`, `num_feature_axes`)
    works as a cell; only jaxrnn's own cells and wrappers need this class.
    """

    def __call__(
        self,
        carry: PyTree,
        inputs: PyTree,
        *,
        constants: PyTree = None,
        rngs: Randomness | None = None,
        step: int | Array | None = None,
    ) -> tuple[PyTree, PyTree]:
        """Runs one step and returns `(carry, outputs)`.

        Args:
            carry: From `initialize_carry` or from the previous step.
            inputs: One step of input.
            constants: Handed to the cells that take them.
            rngs: For dropout. The same key at every step, together with `step`, reproduces the
                masks of `dynamic_rnn`.
            step: The position of this step in its sequence.
        """
        if isinstance(rngs, nnx.Rngs | nnx.RngStream) and self._repeats_masks():
            raise ValueError(
                "Variational dropout keeps its masks over time, but a stream gives a new key at "
                "each step. Draw one key for the sequence and pass rngs=key, step=t."
            )
        context = Context(constants, as_key(rngs), 0 if step is None else step)
        new, outputs = self.advance(carry, inputs, context)
        # The caller's own loop, such as nnx.RNN, needs the container and dtypes that it passed.
        return jax.tree.map(_in_dtype_of, carry, in_container_of(carry, new)), outputs

    def initialize_carry(  # type: ignore[override]
        self, input_shape: PyTree, rngs: Randomness | None = None, *, constants: PyTree = None
    ) -> PyTree:
        """The carry before the first step.

        Args:
            input_shape: The shape of one step of input, or a pytree of `jax.ShapeDtypeStruct`.
            rngs: Only for cells whose initial carry is random.
            constants: Only for cells whose carry they size.
        """
        return self.start(as_structs(input_shape), Context(constants, as_key(rngs)))

    def start(self, inputs: PyTree, context: Context) -> PyTree:
        """`initialize_carry` for a pytree of `jax.ShapeDtypeStruct`."""
        raise NotImplementedError

    def advance(self, carry: PyTree, inputs: PyTree, context: Context) -> tuple[PyTree, PyTree]:
        """One step."""
        raise NotImplementedError

    def advance_sequence(
        self, carry: PyTree, inputs: PyTree, context: Context, run: Run
    ) -> tuple[PyTree, PyTree]:
        """All steps of batch-major `inputs`, with zero outputs at skipped ones."""
        return step_through(self, carry, inputs, context, run)

    def output_structs(self, inputs: PyTree, context: Context) -> PyTree:
        """The shapes and dtypes of one step's outputs."""

        def probe(snapshot: Snapshot, values: PyTree, constants: PyTree) -> PyTree:
            trial = Context(constants, jax.random.key(0))
            return snapshot.call(lambda c: c.advance(c.start(inputs, trial), values, trial)[1])[0]

        return jax.eval_shape(probe, Snapshot.of(self), inputs, context.constants)

    @property
    def label(self) -> str:
        """How messages name this cell."""
        return type(self).__name__

    @property
    def inner_cells(self) -> tuple[Cell, ...]:
        """The cells directly inside this one."""
        return ()

    @property
    def pins_devices(self) -> bool:
        """Whether some part asks for a placement, which a compiled loop might not honour."""
        return any(cell.pins_devices for cell in self.inner_cells)

    @property
    def compilable(self) -> bool:
        """Whether a driver may put this cell under its own cached `jax.jit`."""
        return not self.pins_devices and all(cell.compilable for cell in self.inner_cells)

    def _repeats_masks(self) -> bool:
        return any(cell._repeats_masks() for cell in self.inner_cells)


def step_through(
    cell: Cell,
    carry: PyTree,
    inputs: PyTree,
    context: Context,
    run: Run,
    reason: str = "only built-in cells have faster engines",
) -> tuple[PyTree, PyTree]:
    """The reference engine: `cell.advance` once for each step."""
    Request(cell.label, run.engine).settle("reference", reason)
    context = dataclasses.replace(context, constants=inert_if_unused(run.mask, context.constants))

    def step(own: Cell, carry: PyTree, inputs: PyTree, position: Array) -> tuple[PyTree, PyTree]:
        return own.advance(carry, inputs, context.at(position))

    # Only a Python loop can move arrays between devices at each step.
    with jax.disable_jit() if cell.pins_devices and not is_staging() else contextlib.nullcontext():
        return masked_scan(step, cell, carry, inputs, run, jnp.asarray(context.step))


def as_structs(input_shape: PyTree) -> PyTree:
    """A bare shape as a float32 array of that shape; any other pytree as it is."""
    is_shape = isinstance(input_shape, tuple | list) and all(
        isinstance(size, numbers.Integral) or jax.export.is_symbolic_dim(size)
        for size in input_shape
    )
    return jax.ShapeDtypeStruct(tuple(input_shape), jnp.float32) if is_shape else input_shape


def _in_dtype_of(given: Array, new: Array) -> Array:
    if not is_inexact(given) or jax.typeof(given).dtype == jax.typeof(new).dtype:
        return new
    return jnp.asarray(new).astype(jax.typeof(given).dtype)
