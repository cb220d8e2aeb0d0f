"""Modules that run cells over sequences: one direction, both, and stacks of layers."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypedDict, Unpack

import jax
import jax.numpy as jnp
from flax import nnx

from jaxrnn._carry import carries_in
from jaxrnn._context import as_key, folded
from jaxrnn._dynamic_rnn import check_options, dynamic_rnn
from jaxrnn._layout import Layout
from jaxrnn._masking import fill_skipped, restarts_of, to_reverse_order, zero_skipped
from jaxrnn._module import Module
from jaxrnn._placement import colocate
from jaxrnn._types import Array, Engine, PyTree, Randomness
from jaxrnn.cells._both_ways import BothWays, alike
from jaxrnn.cells._foreign import adapt
from jaxrnn.engines.fused import may_take_kernel

Merge = Literal["concat", "sum", "mul", "average", "pair"] | Callable[[Array, Array], Array]
Options = dict[str, Any]  # Those of `CallOptions` that were given, and `time_major`.

_MERGES: dict[str, Callable[[Array, Array], Array]] = {
    "concat": lambda forward, backward: jnp.concatenate([forward, backward], -1),
    "sum": operator.add,
    "mul": operator.mul,
    "average": lambda forward, backward: (forward + backward) / 2,
}


class CallOptions(TypedDict, total=False):
    """What a call hands on to `dynamic_rnn`. None stands for the layer's own setting."""

    seq_lengths: Any
    mask: Any
    resets: Any
    constants: PyTree
    reverse: bool | None
    keep_order: bool | None
    unroll: int | bool | None
    remat: bool | None
    engine: Engine | None


class Layer(Module):
    """A module that maps whole sequences to sequences."""

    def __init__(self, *, time_major: bool, return_carry: bool) -> None:
        self.time_major = time_major
        self.return_carry = return_carry

    def __call__(
        self,
        inputs: PyTree,
        *,
        initial_carry: PyTree = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        rngs: Randomness | None = None,
        **options: Unpack[CallOptions],
    ) -> PyTree:
        """The outputs, or `(carry, outputs)` with `return_carry`.

        Takes the arguments of `dynamic_rnn`; those given override the constructor's.
        """
        given = {name: value for name, value in options.items() if value is not None}
        given["time_major"] = self.time_major if time_major is None else time_major
        carry, outputs = self._run(inputs, initial_carry, as_key(rngs), given)
        return (
            (carry, outputs)
            if (self.return_carry if return_carry is None else return_carry)
            else outputs
        )

    def _run(
        self, inputs: PyTree, carry: PyTree, key: Array | None, options: Options
    ) -> tuple[PyTree, PyTree]:
        raise NotImplementedError

    def _layout(self, inputs: PyTree, options: Options) -> Layout:
        raise NotImplementedError

    def _for_outputs(self, layout: Layout, options: Options) -> Options:
        """The options with which a layer that follows this one must read its outputs."""
        return options


class RNN(Layer):
    """A cell run over sequences: `dynamic_rnn` as a module, called as `nnx.RNN` is.

    Args:
        cell: One of jaxrnn's cells, one of Flax's, or any object with Flax's cell protocol.
        time_major, reverse, keep_order, unroll, remat, engine: Defaults for `dynamic_rnn`.
        return_carry: Return `(carry, outputs)` rather than the outputs alone.
        rngs: Accepted as by `nnx.RNN` and Flax's Linen bridge, and not kept: randomness arrives
            with each call.

    Example:
        >>> layer = jaxrnn.RNN(jaxrnn.LSTMCell(3, 5, rngs=nnx.Rngs(0)))
        >>> layer(jnp.ones((2, 9, 3)), seq_lengths=[9, 4]).shape
        (2, 9, 5)
    """

    def __init__(
        self,
        cell: Any,
        *,
        time_major: bool = False,
        return_carry: bool = False,
        reverse: bool = False,
        keep_order: bool = False,
        unroll: int | bool | None = None,
        remat: bool = False,
        engine: Engine = "auto",
        rngs: Any = None,
    ) -> None:
        super().__init__(time_major=time_major, return_carry=return_carry)
        adapt(cell)
        check_options(engine, unroll)
        self.cell = cell
        self.reverse = reverse
        self.keep_order = keep_order
        self.unroll = unroll
        self.remat = remat
        self.engine = engine

    def _settings(self, options: Options) -> Options:
        names = ("reverse", "keep_order", "unroll", "remat", "engine")
        return {name: getattr(self, name) for name in names} | options

    def _run(
        self, inputs: PyTree, carry: PyTree, key: Array | None, options: Options
    ) -> tuple[PyTree, PyTree]:
        settings = self._settings(options)
        return dynamic_rnn(self.cell, inputs, initial_carry=carry, rngs=key, **settings)

    def _layout(self, inputs: PyTree, options: Options) -> Layout:
        return Layout.of(inputs, self.cell.num_feature_axes, time_major=options["time_major"])

    def _for_outputs(self, layout: Layout, options: Options) -> Options:
        settings = self._settings(options)
        if not settings["reverse"] or settings["keep_order"]:
            return options
        # The outputs are in reading order, so a call's `reverse` must not turn them round again.
        options = options | ({"reverse": False} if "reverse" in options else {})
        if "mask" not in options and "resets" not in options:
            return options
        mask = _valid_steps(layout, options)
        resets = layout.as_flags(layout.checked_flags("resets", options.get("resets")))
        restarts = None if resets is None else restarts_of(resets, mask, reverse=True)
        moved = to_reverse_order(mask, {"mask": mask, "resets": restarts}, len(layout.batch_shape))
        return options | layout.from_batch_major(moved)


class Bidirectional(Layer):
    """Reads sequences in both directions and merges the outputs, position by position.

    The carry is `(forward carry, backward carry)`. Each row is read backwards from its own last
    valid step, whatever `backward_rnn.reverse` says.

    Args:
        forward_rnn: An `RNN`, or a `StackedRNN` of them.
        backward_rnn: The same. It may be `forward_rnn` itself, to share weights.
        merge_fn: "concat" (on the last axis), "sum", "mul", "average", "pair" (a tuple of both
            outputs), or a function of one forward and one backward leaf.
        time_major, return_carry, rngs: As for `RNN`.

    Example:
        >>> rngs = nnx.Rngs(0)
        >>> forward, backward = (jaxrnn.RNN(jaxrnn.GRUCell(3, 5, rngs=rngs)) for _ in range(2))
        >>> jaxrnn.Bidirectional(forward, backward)(jnp.ones((2, 9, 3))).shape
        (2, 9, 10)
    """

    def __init__(
        self,
        forward_rnn: Layer,
        backward_rnn: Layer,
        *,
        merge_fn: Merge = "concat",
        time_major: bool | None = None,
        return_carry: bool = False,
        rngs: Any = None,
    ) -> None:
        time_major = _common_time_major([forward_rnn, backward_rnn], time_major)
        super().__init__(time_major=time_major, return_carry=return_carry)
        if not callable(merge_fn) and merge_fn not in (*_MERGES, "pair"):
            raise ValueError(
                f"Unknown merge_fn {merge_fn!r}. Pass a function or one of {(*_MERGES, 'pair')}."
            )
        self.forward_rnn = forward_rnn
        self.backward_rnn = backward_rnn
        self.merge_fn = merge_fn

    def _run(
        self, inputs: PyTree, carry: PyTree, key: Array | None, options: Options
    ) -> tuple[PyTree, PyTree]:
        if options.get("reverse"):
            raise ValueError("A Bidirectional layer reads both ways already. Drop reverse=True.")
        layers, starts = (self.forward_rnn, self.backward_rnn), _per_layer(carry, 2)
        directions = [options | {"reverse": flag, "keep_order": True} for flag in (False, True)]
        if together := self._as_one_layer(starts, directions[0]):
            cell, settings = together
            carry = None if starts[0] is None else tuple(starts)
            carries, outputs = dynamic_rnn(cell, inputs, initial_carry=carry, rngs=key, **settings)
        else:
            runs = (
                layers[i]._run(inputs, starts[i], folded(key, i), directions[i]) for i in (0, 1)
            )
            carries, outputs = zip(*runs, strict=True)
        return carries, self._merge(inputs, colocate(list(outputs), outputs[0]), options)

    def _as_one_layer(self, carries: PyTree, options: Options) -> tuple[BothWays, Options] | None:
        """The cell and settings that run both directions at once, where a kernel gains by it."""
        first, second = self.forward_rnn, self.backward_rnn
        if type(first) is not RNN or type(second) is not RNN:
            return None
        settings, cells = first._settings(options), [first.cell, second.cell]
        same = all(settings[n] == second._settings(options)[n] for n in ("engine", "remat"))
        possible = same and not settings["remat"] and may_take_kernel(settings["engine"])
        return (BothWays(*cells), settings) if possible and alike(cells, carries) else None

    def _layout(self, inputs: PyTree, options: Options) -> Layout:
        return self.forward_rnn._layout(inputs, options)

    def _merge(self, inputs: PyTree, outputs: list[PyTree], options: Options) -> PyTree:
        if self.merge_fn == "pair":
            return tuple(outputs)
        if isinstance(self.merge_fn, str):
            return jax.tree.map(_MERGES[self.merge_fn], *outputs)
        # The user's function may be singular at the zeros of skipped steps, or not keep them zero.
        layout = self._layout(inputs, options)
        mask = _valid_steps(layout, options)
        filled = layout.from_batch_major(fill_skipped(mask, layout.to_batch_major(outputs)))
        merged = layout.to_batch_major(jax.tree.map(self.merge_fn, *filled))
        return layout.from_batch_major(zero_skipped(mask, merged))


class StackedRNN(Layer):
    """Applies layers one after another, handing lengths, masks, resets and rngs to each.

    The carry is a tuple of the layers' carries.

    Args:
        layers: `RNN`, `Bidirectional` and `StackedRNN` modules.
        time_major, return_carry, rngs: As for `RNN`.

    Example:
        >>> rngs = nnx.Rngs(0)
        >>> cells = jaxrnn.LSTMCell(3, 5, rngs=rngs), jaxrnn.GRUCell(5, 4, rngs=rngs)
        >>> jaxrnn.StackedRNN(map(jaxrnn.RNN, cells))(jnp.ones((2, 9, 3))).shape
        (2, 9, 4)
    """

    def __init__(
        self,
        layers: Iterable[Layer],
        *,
        time_major: bool | None = None,
        return_carry: bool = False,
        rngs: Any = None,
    ) -> None:
        layers = list(layers)
        if not layers:
            raise ValueError("StackedRNN needs at least one layer.")
        time_major = _common_time_major(layers, time_major)
        super().__init__(time_major=time_major, return_carry=return_carry)
        self.layers = nnx.List(layers)

    def _run(
        self, inputs: PyTree, carry: PyTree, key: Array | None, options: Options
    ) -> tuple[PyTree, PyTree]:
        carries, layout = _per_layer(carry, len(self.layers)), self._layout(inputs, options)
        for index, layer in enumerate(self.layers):
            carries[index], inputs = layer._run(inputs, carries[index], folded(key, index), options)
            options = layer._for_outputs(layout, options)
        return tuple(carries), inputs

    def _layout(self, inputs: PyTree, options: Options) -> Layout:
        return self.layers[0]._layout(inputs, options)

    def _for_outputs(self, layout: Layout, options: Options) -> Options:
        for layer in self.layers:
            options = layer._for_outputs(layout, options)
        return options


def _common_time_major(layers: list[Layer], time_major: bool | None) -> bool:
    for layer in layers:
        if not isinstance(layer, Layer):
            raise TypeError(
                f"Expected a jaxrnn layer but got {type(layer).__module__}.{type(layer).__name__}. "
                "Wrap the cell as jaxrnn.RNN(cell)."
            )
    settings = {layer.time_major for layer in layers} if time_major is None else {time_major}
    if len(settings) > 1:
        raise ValueError("The layers disagree on time_major. Pass time_major= to settle it.")
    return settings.pop()


def _valid_steps(layout: Layout, options: Options) -> Array | None:
    lengths = layout.checked_lengths(options.get("seq_lengths"))
    return layout.valid_steps(lengths, layout.checked_flags("mask", options.get("mask")))


def _per_layer(carry: PyTree, count: int) -> list[PyTree]:
    return [None] * count if carry is None else carries_in(carry, count)
