"""What the built-in cells share: parameters, dtypes, and the hand-over to the engines."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ClassVar, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.typing import Dtype, Initializer, PrecisionLike

from jaxrnn import activations
from jaxrnn._checks import checked_dtype, checked_size
from jaxrnn._context import Context
from jaxrnn._masking import Run
from jaxrnn._tracing import trace
from jaxrnn._types import Array, PyTree, Shape, cast, is_static, promote, shapes_of
from jaxrnn.cells._base import Cell, step_through
from jaxrnn.engines._choices import Request
from jaxrnn.engines._recurrence import Affine, Recurrence, Rows, State, Weights
from jaxrnn.engines._scan import scan_engine
from jaxrnn.engines.fused import fused_engine, obstacle_in_call, obstacle_to_default

_step = jax.jit(Recurrence.step, static_argnums=0)


class CommonOptions(TypedDict, total=False):
    """The options that every built-in cell takes; `SimpleRNNCell` describes them."""

    activation_fn: activations.Activation
    use_bias: bool
    kernel_init: Initializer | None
    recurrent_kernel_init: Initializer | None
    bias_init: Initializer | None
    dtype: Dtype | None
    param_dtype: Dtype
    precision: PrecisionLike


class BuiltinCell(Cell):
    """A cell made of an input projection, recurrent products and elementwise equations."""

    gate_count: ClassVar[int]

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        activation_fn: activations.Activation = "tanh",
        use_bias: bool = True,
        kernel_init: Initializer | None = None,
        recurrent_kernel_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        precision: PrecisionLike = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.in_features = checked_size("in_features", in_features)
        self.hidden_features = checked_size("hidden_features", hidden_features)
        self.activation_fn = activations.canonical(activation_fn)
        self.use_bias = use_bias
        self.kernel_init = kernel_init
        self.recurrent_kernel_init = recurrent_kernel_init
        self.bias_init = bias_init
        self.dtype = None if dtype is None else checked_dtype("dtype", dtype)
        self.param_dtype = checked_dtype("param_dtype", param_dtype)
        self.precision = precision

        width = self.gate_count * self.hidden_features
        orthogonal = functools.partial(_orthogonal_blocks, blocks=self.gate_count)
        self.kernel = self._param(rngs, kernel_init or lecun_normal, (self.in_features, width))
        self.recurrent_kernel = self._param(
            rngs, recurrent_kernel_init or orthogonal, (self.out_features, width)
        )
        self.bias = self._bias(rngs, width)

    def _param(self, rngs: nnx.Rngs, initializer: Initializer, shape: Shape) -> nnx.Param:
        return nnx.Param(initializer(rngs.params(), shape, self.param_dtype))

    def _bias(self, rngs: nnx.Rngs, width: int) -> nnx.Param | None:
        if not self.use_bias:
            return nnx.data(None)
        return self._param(rngs, self.bias_init or nnx.initializers.zeros, (width,))

    def _equations(self) -> Callable[..., State]:
        """See `Recurrence.equations`. Equal options must give equal, hashable objects."""
        raise NotImplementedError

    def _recurrent_weights(self) -> tuple[dict[str, Affine], dict[str, Array]]:
        """The last two fields of `Weights`."""
        return {"hidden": Affine(self.recurrent_kernel.get_value())}, {}

    def _zero_carry(self, zeros: Callable[[int], Any]) -> PyTree:
        return zeros(self.out_features)

    def _activations(self) -> tuple[activations.Activation, ...]:
        return (self.activation_fn,)

    @property
    def out_features(self) -> int:
        """The width of the outputs."""
        return self.hidden_features

    @property
    def label(self) -> str:
        return f"{type(self).__name__}({self.in_features}, {self.hidden_features})"

    @property
    def num_feature_axes(self) -> int:
        return 1

    def start(self, inputs: PyTree, context: Context) -> PyTree:
        self._check_inputs(inputs)
        dtype = promote(self.dtype or self.kernel.dtype, jnp.float32)
        return self._zero_carry(lambda width: jnp.zeros((*inputs.shape[:-1], width), dtype))

    def output_structs(self, inputs: PyTree, context: Context) -> PyTree:
        return jax.ShapeDtypeStruct((*inputs.shape[:-1], self.out_features), self._dtype(inputs))

    def advance(self, carry: PyTree, inputs: PyTree, context: Context) -> tuple[PyTree, PyTree]:
        self._check_inputs(inputs)
        recurrence, weights, state = self._prepare(carry, inputs, inputs.shape[:-1])
        # One dispatch instead of one for each operation, when stepping outside of jit.
        step = _step if self._has_named_activations() else Recurrence.step
        state = step(recurrence, weights, state, inputs, context.state_scale(state[-1]))
        return jax.tree.structure(carry).unflatten(state), cast(state[-1], recurrence.dtype)

    def advance_sequence(
        self, carry: PyTree, inputs: PyTree, context: Context, run: Run
    ) -> tuple[PyTree, PyTree]:
        self._check_inputs(inputs)
        if not is_static(*inputs.shape):
            return step_through(self, carry, inputs, context, run, "its shapes are symbolic")
        if self._has_trainable_activations():
            return step_through(self, carry, inputs, context, run, "an activation is trainable")
        if (mesh := jax.typeof(inputs).sharding.mesh).manual_axes and mesh.explicit_axes:
            # JAX cannot differentiate `auto_axes` there, which the other engines run under.
            return step_through(self, carry, inputs, context, run, "its mesh is partly Explicit")
        recurrence, weights, state = self._prepare(carry, inputs, inputs.shape[:-2])
        scale = context.state_scale(state[-1])
        rows = Rows(state, inputs.astype(recurrence.dtype), scale, run.mask, run.restarts)
        request = Request(self.label, run.engine)
        obstacle = obstacle_in_call(recurrence, weights, self._activations(), inputs.shape)
        if run.engine != "fused":
            obstacle = obstacle or obstacle_to_default(self.hidden_features)
        if obstacle or run.engine == "scan":
            request.settle("scan", obstacle or "")
            engine = scan_engine(recurrence, run)
        else:
            engine = fused_engine(recurrence, run.reverse, request)
        state, outputs = engine.run(weights, rows, run.batch_ndim)
        return jax.tree.structure(carry).unflatten(state), outputs

    def _dtype(self, inputs: Array) -> np.dtype:
        return promote(self.dtype) if self.dtype else promote(inputs.dtype, self.kernel.dtype)

    def _prepare(
        self, carry: PyTree, inputs: Array, batch_shape: Shape
    ) -> tuple[Recurrence, Weights, State]:
        self._check_carry(carry, batch_shape)
        given = (jax.typeof(leaf).dtype for leaf in jax.tree.leaves(carry))
        dtype = promote(self._dtype(inputs), jnp.float32, *given)
        # Resolved now, because an engine may trace its products after the caller's context ends.
        precision = self.precision or jax.default_matmul_precision.value or "default"
        recurrence = Recurrence(
            self._equations(), self.gate_count, self._dtype(inputs), dtype, precision
        )
        bias = None if self.bias is None else self.bias.get_value()
        weights = Weights(Affine(self.kernel.get_value(), bias), *self._recurrent_weights())
        weights, state = jax.tree.map(
            lambda leaf: cast(leaf, dtype), (weights, jax.tree.leaves(carry))
        )
        return recurrence, weights, tuple(state)

    def _has_named_activations(self) -> bool:
        return all(isinstance(fn, str) for fn in self._activations())

    def _has_trainable_activations(self) -> bool:
        """Whether an activation reads traced values, which the tuned scan cannot differentiate."""
        row = jax.ShapeDtypeStruct((1, self.hidden_features), promote(self.param_dtype, "float32"))
        return any(
            isinstance(fn, nnx.Module)
            or any(isinstance(c, jax.core.Tracer) for c in trace(fn, row)[1])
            for fn in self._activations()
            if not isinstance(fn, str)
        )

    def _check_inputs(self, inputs: PyTree) -> None:
        if getattr(inputs, "shape", ())[-1:] != (self.in_features,):
            raise ValueError(
                f"{type(self).__name__} takes one array whose last axis has in_features="
                f"{self.in_features} elements, but got shape {shapes_of(inputs)}. "
                "Embed token ids and concatenate several inputs first."
            )

    def _check_carry(self, carry: PyTree, batch_shape: Shape) -> None:
        needed = self._zero_carry(lambda n: jax.ShapeDtypeStruct((*batch_shape, n), jnp.float32))
        if [jnp.shape(a) for a in jax.tree.leaves(carry)] != [
            a.shape for a in jax.tree.leaves(needed)
        ]:
            raise ValueError(
                f"The carry has shape {shapes_of(carry)}, but {type(self).__name__} needs "
                f"{shapes_of(needed)} for these inputs. Make one with initialize_carry."
            )


lecun_normal = nnx.initializers.lecun_normal()


def _orthogonal_blocks(key: Array, shape: Shape, dtype: Dtype, *, blocks: int) -> Array:
    """An orthogonal matrix for each gate. QR needs at least 32 bits."""
    draw = functools.partial(
        nnx.initializers.orthogonal(),
        shape=(shape[0], shape[1] // blocks),
        dtype=promote(dtype, jnp.float32),
    )
    return jnp.concatenate(list(map(draw, jax.random.split(key, blocks))), 1).astype(dtype)
