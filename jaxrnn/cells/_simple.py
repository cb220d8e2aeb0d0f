"""The Elman cell."""

import dataclasses

from jaxrnn import activations
from jaxrnn._types import Array
from jaxrnn.cells._builtin import BuiltinCell
from jaxrnn.engines._recurrence import Gates, Products, State


@dataclasses.dataclass(frozen=True)
class SimpleEquations:
    activation_fn: activations.Activation

    def __call__(
        self, state: State, h: Array, x: Gates, pointwise: dict[str, Array], products: Products
    ) -> State:
        (a,) = products("hidden", h, *x)
        return (activations.get(self.activation_fn)(a),)


class SimpleRNNCell(BuiltinCell):
    """The plain recurrent cell: TensorFlow's `BasicRNNCell` and Keras's `SimpleRNNCell`.

        h' = activation(x @ W + h @ U + b)

    Carry and output are both `h'`, shaped `[*batch, hidden_features]`.

    Args:
        in_features: Width of one step of input.
        hidden_features: Width of the carry.
        activation_fn: A function, or a name from `jaxrnn.activations.NAMES`.
        use_bias: Whether `b` exists.
        kernel_init: For `W`; LeCun normal by default.
        recurrent_kernel_init: For `U`; by default orthogonal for each gate.
        bias_init: For `b`; zeros by default.
        dtype: Of the matrix products and the outputs; by default that which holds both inputs
            and parameters. The carry and the elementwise work have at least 32 bits.
        param_dtype: Of the parameters.
        precision: Of the matrix products; by default `jax.default_matmul_precision`.
        rngs: Draws the initial weights; the cell does not keep it.

    Example:
        >>> cell = jaxrnn.SimpleRNNCell(3, 5, rngs=nnx.Rngs(0))
        >>> carry, y = cell(cell.initialize_carry((2, 3)), jnp.ones((2, 3)))
        >>> y.shape
        (2, 5)
    """

    gate_count = 1

    def _equations(self) -> SimpleEquations:
        return SimpleEquations(self.activation_fn)
