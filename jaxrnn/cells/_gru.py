"""Gated recurrent units, with the reset before or after the recurrent product."""

import dataclasses
from typing import Any, Unpack

import jax.numpy as jnp
from flax import nnx

from jaxrnn import activations
from jaxrnn._meshes import with_whole_features
from jaxrnn._types import Array
from jaxrnn.cells._builtin import BuiltinCell, CommonOptions
from jaxrnn.engines._recurrence import Affine, Gates, Products, State


@dataclasses.dataclass(frozen=True)
class GRUEquations:
    gate_fn: activations.Activation
    activation_fn: activations.Activation
    reset_after: bool

    def __call__(
        self, state: State, h: Array, x: Gates, pointwise: dict[str, Array], products: Products
    ) -> State:
        gate, activation = activations.get(self.gate_fn), activations.get(self.activation_fn)
        x_r, x_z, x_n = x
        if self.reset_after:
            r, z, h_n = products("hidden", h, x_r, x_z, None)
            (x_n,) = products.keep("candidate", x_n)
            n = x_n + gate(r) * h_n
        else:
            r, z = products("hidden", h, x_r, x_z)
            (n,) = products("candidate", gate(r) * h, x_n)
        z, n = gate(z), activation(n)
        # The memory is the state itself, which dropout never touches, rather than `h`.
        return (z * state[0] + (1 - z) * n,)


class GRUCell(BuiltinCell):
    """A gated recurrent unit.

        r  = gate(x @ W_r + h @ U_r + b_r)
        z  = gate(x @ W_z + h @ U_z + b_z)
        n  = activation(x @ W_n + b_n + r * (h @ U_n + b_h))    if reset_after
        n  = activation(x @ W_n + b_n + (r * h) @ U_n)          otherwise
        h' = z * h + (1 - z) * n

    Kernel columns are ordered r, z, n; `b_h` is `hidden_bias`. Carry and output are both `h'`.
    The two placements compute different functions: weights cannot be converted between them.

    Args:
        in_features: Width of one step of input.
        hidden_features: Width of the carry.
        gate_fn: A function, or a name from `jaxrnn.activations.NAMES`.
        reset_after: True is the GRU of cuDNN, PyTorch, Flax and today's Keras. False is that of
            TensorFlow 1's `GRUCell` and early Keras.
        rngs: Draws the initial weights; the cell does not keep it.
        **options: `activation_fn`, `use_bias`, initialisers, `dtype`, `param_dtype` and
            `precision`, as for `SimpleRNNCell`.

    Example:
        >>> cell = jaxrnn.GRUCell(3, 5, rngs=nnx.Rngs(0))
        >>> carry, y = cell(cell.initialize_carry((2, 3)), jnp.ones((2, 3)))
        >>> y.shape
        (2, 5)
    """

    gate_count = 3

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        gate_fn: activations.Activation = "sigmoid",
        reset_after: bool = True,
        rngs: nnx.Rngs,
        **options: Unpack[CommonOptions],
    ) -> None:
        super().__init__(in_features, hidden_features, rngs=rngs, **options)
        self.gate_fn = activations.canonical(gate_fn)
        self.reset_after = reset_after
        self.hidden_bias = self._bias(rngs, self.hidden_features) if reset_after else nnx.data(None)

    def _equations(self) -> GRUEquations:
        return GRUEquations(self.gate_fn, self.activation_fn, self.reset_after)

    def _recurrent_weights(self) -> tuple[dict[str, Affine], dict[str, Array]]:
        kernel, gates_width = self.recurrent_kernel.get_value(), 2 * self.hidden_features
        if self.reset_after:
            return {"hidden": Affine(kernel, self._candidate_bias())}, {}
        gates, candidate = jnp.split(kernel, [gates_width], axis=1)
        return {"hidden": Affine(gates), "candidate": Affine(candidate)}, {}

    def _candidate_bias(self) -> Array | None:
        if self.hidden_bias is None:
            return None
        bias = with_whole_features(self.hidden_bias.get_value())
        zeros = jnp.zeros_like(bias)
        return jnp.concatenate([zeros, zeros, bias])

    def _activations(self) -> tuple[activations.Activation, ...]:
        return self.activation_fn, self.gate_fn


class CudnnCompatibleGRUCell(GRUCell):
    """A `GRUCell` fixed to what cuDNN can run: reset after the product, sigmoid and tanh.

    Example:
        >>> cell = jaxrnn.CudnnCompatibleGRUCell(3, 5, rngs=nnx.Rngs(0))
        >>> cell.bias.shape, cell.hidden_bias.shape
        ((15,), (5,))
    """

    def __init__(
        self, in_features: int, hidden_features: int, *, rngs: nnx.Rngs, **options: Any
    ) -> None:
        super().__init__(in_features, hidden_features, rngs=rngs, **options)
        if self._equations() != GRUEquations("sigmoid", "tanh", reset_after=True):
            raise ValueError(
                "cuDNN's GRU always has reset_after=True, gate_fn='sigmoid' and "
                "activation_fn='tanh'. Use GRUCell for other values."
            )
