"""Turns layers of jaxrnn and of its peers into candidates that do the same work."""

import importlib.util
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import interop
from benchmarks.case import Candidate, compiled


class Shape(NamedTuple):
    batch: int
    steps: int
    inputs: int
    hidden: int

    def __str__(self) -> str:
        return f"B{self.batch} T{self.steps} I{self.inputs} H{self.hidden}"


class Work(NamedTuple):
    """A forward pass or, with a cotangent, training: gradients of the parameters and inputs.

    Candidates return `((outputs, input gradient), parameter gradients)`; the first is compared.
    """

    inputs: jax.Array
    cotangent: jax.Array | None
    lengths: jax.Array | None

    @classmethod
    def draw(cls, shape: Shape, *, training: bool, ragged: bool = False, width: int = 0) -> "Work":
        rng, (batch, steps, features, hidden) = np.random.default_rng(0), shape
        inputs = rng.standard_normal((batch, steps, features), np.float32)
        cotangent = rng.standard_normal((batch, steps, width or hidden), np.float32)
        lengths = None
        if ragged:  # Log-normal, with a mean of 35% of the steps.
            drawn = rng.lognormal(np.log(0.35 * steps) - 0.6**2 / 2, 0.6, batch)
            lengths = np.clip(drawn.round(), 1, steps).astype(np.int32)
            cotangent *= (np.arange(steps) < lengths[:, None])[..., None]
        return cls(*jax.tree.map(jnp.asarray, (inputs, cotangent if training else None, lengths)))

    def compared(self, result: Any) -> Any:
        """Peers leave arbitrary outputs after a row's end."""
        (outputs, gradient), _ = result
        if self.lengths is not None:
            outputs = [row[:n] for row, n in zip(outputs, self.lengths.tolist(), strict=True)]
        return outputs, gradient

    def of_function(self, apply: Callable[..., jax.Array], parameters: Any) -> Candidate:
        """For `apply(parameters, inputs, lengths)` in JAX."""

        def run(parameters: Any, work: Work) -> Any:
            def forward(parameters: Any, inputs: jax.Array) -> jax.Array:
                return apply(parameters, inputs, work.lengths)

            if work.cotangent is None:
                return (forward(parameters, work.inputs), None), None
            outputs, pull = jax.vjp(forward, parameters, work.inputs)
            d_parameters, d_inputs = pull(work.cotangent.astype(outputs.dtype))
            return (outputs, d_inputs), d_parameters

        return compiled(run, parameters, self)

    def of_module(self, module: nnx.Module, **options: Any) -> Candidate:
        graph, parameters, rest = nnx.split(module, nnx.Param, ...)

        def apply(parameters: Any, inputs: jax.Array, lengths: jax.Array | None) -> jax.Array:
            own = nnx.merge(graph, parameters, rest, copy=True)
            return own(inputs, seq_lengths=lengths, **options)

        return self.of_function(apply, parameters)

    def of_other_frameworks(self, layer: nnx.Module) -> dict[str, Candidate]:
        """Keras on JAX and PyTorch, which is cuDNN on a GPU, where they are installed."""
        peers = {}
        if importlib.util.find_spec("keras") and self.lengths is None:
            peers["Keras"] = self._of_keras(layer)
        if importlib.util.find_spec("torch"):
            peers["PyTorch"] = self._of_torch(layer, "float32")
            if jax.default_backend() == "gpu":
                peers["PyTorch float16"] = self._of_torch(layer, "float16")
        return peers

    def _of_keras(self, layer: nnx.Module) -> Candidate:
        os.environ["KERAS_BACKEND"] = "jax"
        model = interop.to_keras(layer)
        fixed = [variable.value for variable in model.non_trainable_variables]
        return self.of_function(
            lambda parameters, inputs, _: model.stateless_call(parameters, fixed, inputs)[0],
            [variable.value for variable in model.trainable_variables],
        )

    def _of_torch(self, layer: nnx.Module, dtype: str) -> Candidate:
        import torch
        from torch.nn.utils import rnn

        device = "cuda" if jax.default_backend() == "gpu" else "cpu"
        module = interop.to_torch(layer).to(device, getattr(torch, dtype)).train()
        inputs, cotangent = jax.tree.map(
            lambda a: torch.tensor(np.asarray(a)).to(device, getattr(torch, dtype)), self[:2]
        )
        lengths = None if self.lengths is None else np.asarray(self.lengths).tolist()
        inputs.requires_grad_()

        def forward() -> Any:
            if lengths is None:
                return module(inputs)[0]
            packed = rnn.pack_padded_sequence(inputs, lengths, True, enforce_sorted=False)
            return rnn.pad_packed_sequence(module(packed)[0], True, 0, inputs.shape[1])[0]

        def run() -> Any:
            with torch.set_grad_enabled(cotangent is not None):
                outputs, d_inputs, d_parameters = forward(), None, None
            if cotangent is not None:
                wanted = [inputs, *module.parameters()]
                d_inputs, *d_parameters = torch.autograd.grad(outputs, wanted, cotangent)
            if device == "cuda":
                torch.cuda.synchronize()
            return (outputs, d_inputs), d_parameters

        return Candidate(run)


def flax_layer(shape: Shape, kind: type = nnx.OptimizedLSTMCell, seed: int = 0) -> nnx.RNN:
    """With random biases, so that the check of agreement covers them."""
    biases = nnx.initializers.normal(0.1)
    return nnx.RNN(kind(shape.inputs, shape.hidden, bias_init=biases, rngs=nnx.Rngs(seed)))
