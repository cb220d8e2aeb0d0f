"""Calls with every feature of the fused kernel, and their errors against the reference engine."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxrnn
from tests.support import make, normal, random_carry, random_like

# With 16 bits, the reference engine rounds as much as the kernel does.
TOLERANCES = {"float32": 2e-3, "float16": 4e-3, "bfloat16": 3e-2}


class Case(NamedTuple):
    cell: str = "lstm"
    hidden: int = 5
    batch: int = 3
    steps: int = 4
    ragged: bool = False  # Lengths with a zero among them, holes, and NaN in the padding.
    resets: bool = False
    dropout: str | None = None  # "each step" or "variational"
    direction: str = "forward"  # or "reverse" or "both"
    dtype: str = "float32"
    options: tuple = ()  # Of the cell, as pairs.

    def __str__(self):
        changed = {k: v for k, v in self._asdict().items() if v != self._field_defaults[k]}
        return " ".join([self.cell, *(f"{k}={v}" for k, v in changed.items() if k != "cell")])

    def arguments(self):
        """`(layer, inputs, carry)`, and the options of the call."""
        rng, shape = np.random.default_rng(0), (self.batch, self.steps)
        inputs, options = normal(0, *shape, 3), {"rngs": jax.random.key(0), "return_carry": True}
        if self.ragged:
            lengths = rng.integers(self.steps // 2, self.steps + 1, self.batch)
            lengths[0], lengths[1:2] = self.steps, 0
            mask = rng.random(shape) < 0.8
            mask[0, 0] = True
            inputs[~(mask & (np.arange(self.steps) < lengths[:, None]))] = np.nan
            options |= {"seq_lengths": lengths, "mask": mask}
        if self.resets:
            options["resets"] = rng.random(shape) < 0.25
        layers = [self._layer(seed) for seed in range(1 + (self.direction == "both"))]
        carries = [random_carry(layer.cell, inputs, seed) for seed, layer in enumerate(layers)]
        if self.direction == "both":
            return (jaxrnn.Bidirectional(*layers), inputs, tuple(carries)), options
        return (layers[0], inputs, carries[0]), options

    def _layer(self, seed):
        cell = make(self.cell, 3, self.hidden, seed=seed, dtype=self.dtype, **dict(self.options))
        cell.recurrent_kernel[...] *= 2 * self.hidden**-0.5  # Keeps wide cells out of chaos.
        if self.dropout:
            variational = self.dropout == "variational"
            cell = jaxrnn.DropoutWrapper(cell, state_rate=0.3, variational=variational)
        return jaxrnn.RNN(cell, reverse=self.direction == "reverse")


def functions(activation, gate):
    return ("activation_fn", activation), ("gate_fn", gate)


ALL = {"ragged": True, "resets": True, "dropout": "each step"}
# Each cell in each kind of team, and between them every stream, type and function.
VARIANTS = [
    Case("lstm", 7, 1, 1),
    Case("lstm", 128, 16, dtype="bfloat16", direction="both"),
    Case("lstm", 150, 33, resets=True, options=(("cell_clip", 0.8),)),
    Case("lstm", 256, 17, **ALL, direction="both"),
    Case("lstm", 300, dropout="variational", direction="reverse"),
    Case("lstm", 512, 70, **ALL),
    Case("lstm", 1024, 70, **ALL),
    Case("gru", 64, **ALL, options=functions("hard_tanh", "hard_sigmoid_keras2")),
    Case("gru", 65, 600, 2, options=functions("softsign", "hard_sigmoid_keras3")),
    Case("gru", 192, ragged=True, dtype="float16"),
    Case("gru", 255, 1, options=(("use_bias", False),)),
    Case("gru", 384, **ALL, dtype="bfloat16"),
    Case("gru", 400, **ALL, direction="both"),
    Case("gru", 600, 9, ragged=True),
    Case("simple", 1, ragged=True, direction="reverse"),
    Case("simple", 100, **ALL, options=(("activation_fn", "sigmoid"),)),
    Case("simple", 129, dtype="bfloat16"),
    Case("simple", 256, resets=True, direction="reverse"),
    Case("simple", 257, dtype="float16"),
    Case("simple", 800, **ALL),
]


def differentiated(engine, options):
    """A function of `(arguments, scale of the cotangents)` that gives results and gradients."""

    def call(layer, inputs, carry):
        return layer(inputs, initial_carry=carry, engine=engine, **options)

    def run(arguments, scale=1.0):
        with jax.default_matmul_precision("highest" if engine == "reference" else "default"):
            results, pull = jax.vjp(call, *arguments)
        cotangents = jax.tree.map(lambda a: (a * scale).astype(a.dtype), random_like(results, 9))
        return results, pull(cotangents)

    return jax.jit(run)


def assert_accurate(actual, expected, tolerance=TOLERANCES["float32"]):
    """Bounds each array's relative error, and asks for zeros where the reference has padding."""
    for (path, a), b in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        error, size = np.linalg.norm(a - b), np.linalg.norm(b)
        assert error <= tolerance * size, f"{jax.tree_util.keystr(path)}: {error:.1e} of {size:.1e}"
        assert b.ndim != 3 or not a[~b.any(-1)].any()


def check(case, engine, scales=(1.0,), tolerance=None):
    (arguments, options), tolerance = case.arguments(), tolerance or TOLERANCES[case.dtype]
    ours, reference = (differentiated(name, options) for name in (engine, "reference"))
    for scale in scales:
        assert_accurate(ours(arguments, scale), reference(arguments, scale), tolerance)


# Gains on the recurrent weights, the first input and the initial carry. Over six steps, states and
# gradients then pass through magnitudes that float16 cannot hold.
EXTREMES = {
    "vanishing": (1e-3, 1.0, 1.0),
    "exploding": (1e4, 1e-30, 1e-33),
    "large carry": (1e-12, 1.0, 1e12),
    "large weights": (1e6, 1e-36, 0.0),
}


def check_extreme(name, engine, *, hidden):
    """Holds every step and every row to its own size, with cotangents from 1e-10 to 1e6."""
    weights, first_input, carry_gain = EXTREMES[name]
    steps = 6 if name in ("vanishing", "exploding") else 2
    cell = make("simple", 16, hidden, use_bias=False)
    cell.recurrent_kernel[...] *= weights * hidden**-0.5
    cell.kernel[...] *= 0.1
    inputs = normal(0, 5, steps, 16) * np.float32(first_input)
    inputs[:, 1:] = 0
    carry = normal(1, 5, hidden) * np.float32(carry_gain)
    cotangent = normal(2, 5, hidden) * np.float32([1e-10, 1e-6, 1e-2, 1e2, 1e6])[:, None]

    def run(engine, cell, inputs, carry):
        def call(*arguments):
            return jaxrnn.dynamic_rnn(*arguments[:2], initial_carry=arguments[2], engine=engine)

        with jax.default_matmul_precision("highest" if engine == "reference" else "default"):
            (_, outputs), pull = jax.vjp(call, cell, inputs, carry)
        d_cell, d_inputs, d_carry = pull((jnp.asarray(cotangent), jnp.zeros_like(outputs)))
        return d_cell, (outputs, d_inputs, d_carry)

    def by_vector(results):
        d_cell, arrays = jax.device_get(results)
        return d_cell, [list(a.reshape(-1, a.shape[-1])) for a in arrays]

    run = jax.jit(run, static_argnums=0)
    assert_accurate(*(by_vector(run(e, cell, inputs, carry)) for e in (engine, "reference")))
