"""The long short-term memory cell."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
from flax import nnx

from jaxrnn import activations
from jaxrnn._checks import checked_size
from jaxrnn._types import Array
from jaxrnn.cells._builtin import BuiltinCell, CommonOptions, lecun_normal
from jaxrnn.engines._recurrence import Affine, Gates, Products, State


class LSTMState(NamedTuple):
    """An LSTM's carry, in the order of Flax and TensorFlow 1. Keras and PyTorch put `h` first."""

    c: Array
    h: Array


jax.export.register_namedtuple_serialization(LSTMState, serialized_name="jaxrnn.LSTMState")


@dataclasses.dataclass(frozen=True)
class LSTMEquations:
    gate_fn: activations.Activation
    activation_fn: activations.Activation
    projected: bool
    cell_clip: float | None
    projection_clip: float | None

    def __call__(
        self, state: State, h: Array, x: Gates, pointwise: dict[str, Array], products: Products
    ) -> State:
        gate, activation = activations.get(self.gate_fn), activations.get(self.activation_fn)
        c = state[0]
        i, f, g, o = products("hidden", h, *x)
        if pointwise:
            i, f = i + pointwise["i"] * c, f + pointwise["f"] * c
        c = _clip(gate(f) * c + gate(i) * activation(g), self.cell_clip)
        if pointwise:
            o = o + pointwise["o"] * c
        h = gate(o) * activation(c)
        if self.projected:
            (h,) = products("projection", h, None)
        return c, _clip(h, self.projection_clip)


class LSTMCell(BuiltinCell):
    """An LSTM with the options of TensorFlow's `LSTMCell`.

        i  = gate(x @ W_i + h @ U_i + b_i + p_i * c)
        f  = gate(x @ W_f + h @ U_f + b_f + p_f * c)
        g  = activation(x @ W_g + h @ U_g + b_g)
        c' = clip(f * c + i * g)
        o  = gate(x @ W_o + h @ U_o + b_o + p_o * c')
        h' = clip((o * activation(c')) @ P)

    Kernel columns are ordered i, f, g, o. The carry is `LSTMState(c, h)` and the output is `h'`.
    Nothing is added to `f` at run time: TensorFlow 1's `forget_bias` belongs in `b_f`.

    Args:
        in_features: Width of one step of input.
        hidden_features: Width of `c`.
        gate_fn: A function, or a name from `jaxrnn.activations.NAMES`.
        use_peepholes: Whether the vectors `p` exist. They start at zero.
        projection_features: If given, `P` exists and `h` has this width.
        cell_clip: If given, bounds the magnitude of `c'`.
        projection_clip: If given, bounds the magnitude of the projected `h'`.
        initial_forget_bias: Added to `b_f` when the weights are drawn.
        rngs: Draws the initial weights; the cell does not keep it.
        **options: `activation_fn`, `use_bias`, initialisers, `dtype`, `param_dtype` and
            `precision`, as for `SimpleRNNCell`.

    Example:
        >>> cell = jaxrnn.LSTMCell(3, 5, projection_features=4, rngs=nnx.Rngs(0))
        >>> carry, y = cell(cell.initialize_carry((2, 3)), jnp.ones((2, 3)))
        >>> carry.c.shape, y.shape
        ((2, 5), (2, 4))
    """

    gate_count = 4

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        gate_fn: activations.Activation = "sigmoid",
        use_peepholes: bool = False,
        projection_features: int | None = None,
        cell_clip: float | None = None,
        projection_clip: float | None = None,
        initial_forget_bias: float = 1.0,
        rngs: nnx.Rngs,
        **options: Unpack[CommonOptions],
    ) -> None:
        if projection_features is not None:
            projection_features = checked_size("projection_features", projection_features)
        elif projection_clip is not None:
            raise ValueError("projection_clip needs a projection. Pass projection_features too.")
        self.gate_fn = activations.canonical(gate_fn)
        self.use_peepholes = use_peepholes
        self.projection_features = projection_features
        self.cell_clip = _checked_bound("cell_clip", cell_clip)
        self.projection_clip = _checked_bound("projection_clip", projection_clip)
        self.initial_forget_bias = float(initial_forget_bias)
        super().__init__(in_features, hidden_features, rngs=rngs, **options)

        width = self.hidden_features
        if self.bias is not None:
            forget_gate = (jnp.arange(4 * width) // width == 1).astype(self.bias.dtype)
            self.bias[...] += self.initial_forget_bias * forget_gate
        self.peepholes = nnx.data(
            self._param(rngs, nnx.initializers.zeros, (3, width)) if use_peepholes else None
        )
        self.projection_kernel = nnx.data(
            self._param(rngs, self.kernel_init or lecun_normal, (width, projection_features))
            if projection_features
            else None
        )

    @property
    def out_features(self) -> int:
        return self.projection_features or self.hidden_features

    def _equations(self) -> LSTMEquations:
        projected = self.projection_kernel is not None
        return LSTMEquations(
            self.gate_fn, self.activation_fn, projected, self.cell_clip, self.projection_clip
        )

    def _recurrent_weights(self) -> tuple[dict[str, Affine], dict[str, Array]]:
        products, pointwise = super()._recurrent_weights()
        if self.projection_kernel is not None:
            products["projection"] = Affine(self.projection_kernel.get_value())
        if self.peepholes is not None:
            pointwise = dict(zip("ifo", self.peepholes.get_value(), strict=True))
        return products, pointwise

    def _zero_carry(self, zeros: Callable[[int], Any]) -> LSTMState:
        return LSTMState(zeros(self.hidden_features), zeros(self.out_features))

    def _activations(self) -> tuple[activations.Activation, ...]:
        return self.activation_fn, self.gate_fn


def _clip(value: Array, bound: float | None) -> Array:
    """`jnp.clip` makes the whole step slower on a CPU."""
    if bound is None:
        return value
    return jnp.where(value > bound, bound, jnp.where(value < -bound, -bound, value))


def _checked_bound(name: str, bound: float | None) -> float | None:
    if bound is not None and not bound > 0:
        raise ValueError(f"{name} must be positive, not {bound}. Pass None for no clipping.")
    return None if bound is None else float(bound)
