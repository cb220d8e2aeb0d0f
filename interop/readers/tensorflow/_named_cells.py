"""The variables of each of TensorFlow 1's cells, under all the names that they have had."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from interop._description import Cell, Kind
from interop._errors import UnsupportedError
from interop._gates import gate_count, reorder
from interop.readers._cells import as_weights
from interop.readers.tensorflow._options import Options
from interop.readers.tensorflow._scopes import CELL_SCOPES

# Applied in order to a variable's lower-cased name within its cell.
_RENAMES = (
    (r"(^|/)linear/", r"\1"),
    (r"(^|/)(weights|matrix)(?=/|$)", r"\1kernel"),
    (r"(^|/)(biases|b)(?=/|$)", r"\1bias"),
    (r"^w(_(\d+))?$", r"kernel/part_0\2"),
    (r"^w_p(_(\d+))?$", r"projection/kernel/part_0\2"),
    (r"^wc([ifo])$", r"w_\1_diag"),
    (r"^w_ru$", "gates/kernel"),
    (r"^b_ru$", "gates/bias"),
    (r"^w_c$", "candidate/kernel"),
    (r"^b_c$", "candidate/bias"),
)
_PEEPHOLES = ("w_i_diag", "w_f_diag", "w_o_diag")


def named_cell(
    cell_class: str, scope: str, variables: Mapping[str, np.ndarray], options: Options
) -> Cell:
    """The cell whose variables, named from `scope` on, are those of `cell_class`."""
    kind, arrays = CELL_SCOPES[cell_class], _current_names(variables)
    fixed = cell_class.startswith("cudnn_compatible")
    rows, columns = _matrix_shape(arrays, "gates/kernel" if kind == "gru" else "kernel")
    hidden = columns // (2 if kind == "gru" else gate_count(kind))
    extras = kind == "lstm" and not fixed and "basic" not in cell_class.lower()
    outputs = _matrix_shape(arrays, "projection/kernel")[1] or hidden
    shapes = _shapes(kind, fixed, rows - outputs, hidden, outputs)
    if extras and "projection/kernel" in arrays:
        shapes["projection/kernel"] = (hidden, outputs)
    if extras and _PEEPHOLES[0] in arrays:
        shapes |= dict.fromkeys(_PEEPHOLES, (hidden,))
    found = {name: array.shape for name, array in arrays.items()}
    if found != shapes or rows <= outputs or not hidden:
        raise UnsupportedError(
            f"The variables {found} in {scope} are not those of TensorFlow's cell of that name, so "
            "it is a custom cell or incomplete. Pass its graph as architecture=."
        )
    activation = "tanh" if fixed or "block" in cell_class.lower() or "fused" in cell_class else None
    settings: dict[str, Any] = {"activation_fn": activation or options.activation()}
    if kind == "gru":
        return _gru(arrays, hidden, settings)
    kernel, bias = (reorder(arrays[name], kind, source="tf1") for name in ("kernel", "bias"))
    if kind == "lstm" and not fixed:
        bias[hidden : 2 * hidden] += options.number("forget_bias", 1.0)  # `reorder` copied it.
    if extras:
        settings["cell_clip"] = options.clip("cell_clip")
    if "projection/kernel" in arrays:
        settings["projection_kernel"] = arrays["projection/kernel"]
        settings["projection_clip"] = options.clip("proj_clip")
    if _PEEPHOLES[0] in arrays:
        settings["peepholes"] = np.stack([arrays[name] for name in _PEEPHOLES])
    return Cell(
        kind=kind,
        kernel=kernel[:-outputs],
        recurrent_kernel=kernel[-outputs:],
        bias=bias,
        **settings,
    )


def _gru(arrays: Mapping[str, np.ndarray], hidden: int, settings: dict[str, Any]) -> Cell:
    reset_after = "candidate/kernel" not in arrays
    if reset_after:
        sides = ("candidate/input_projection", "candidate/hidden_projection")
        candidate = np.concatenate([arrays[f"{side}/kernel"] for side in sides])
        bias, settings["hidden_bias"] = (arrays[f"{side}/bias"] for side in sides)
    else:
        candidate, bias = arrays["candidate/kernel"], arrays["candidate/bias"]
    kernel = np.concatenate([arrays["gates/kernel"], candidate], axis=1)
    return Cell(
        kind="gru",
        kernel=kernel[:-hidden],
        recurrent_kernel=kernel[-hidden:],
        bias=np.concatenate([arrays["gates/bias"], bias]),
        reset_after=reset_after,
        **settings,
    )


def _shapes(
    kind: Kind, cudnn: bool, inputs: int, hidden: int, outputs: int
) -> dict[str, tuple[int, ...]]:
    if kind != "gru":
        products = {"": (inputs + outputs, gate_count(kind) * hidden)}
    elif cudnn:
        products = {
            "gates/": (inputs + hidden, 2 * hidden),
            "candidate/input_projection/": (inputs, hidden),
            "candidate/hidden_projection/": (hidden, hidden),
        }
    else:
        products = {
            "gates/": (inputs + hidden, 2 * hidden),
            "candidate/": (inputs + hidden, hidden),
        }
    kernels: dict[str, tuple[int, ...]] = {f"{at}kernel": shape for at, shape in products.items()}
    return kernels | {f"{at}bias": shape[1:] for at, shape in products.items()}


def _matrix_shape(arrays: Mapping[str, np.ndarray], name: str) -> tuple[int, ...]:
    return arrays[name].shape if name in arrays and arrays[name].ndim == 2 else (0, 0)


def _current_names(variables: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The arrays under the names of TensorFlow 1.2 and later, with shards joined by rows."""
    shards: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
    for original, array in variables.items():
        name = original.lower()
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        match = re.fullmatch(r"(.*)/part_(\d+)", name)
        name, number = (match[1], int(match[2])) if match else (name, 0)
        shards[original if number in shards[name] else name][number] = as_weights(original, array)
    arrays = {}
    for name, parts in shards.items():
        fit = len({part.shape[1:] for part in parts.values()}) == 1
        if sorted(parts) != list(range(len(parts))) or not fit:
            raise UnsupportedError(f"The shards {sorted(parts)} of its {name} do not make a whole.")
        pieces = [parts[number] for number in sorted(parts)]
        arrays[name] = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
    return arrays
