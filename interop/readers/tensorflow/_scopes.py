"""What the name of a TF1 variable says about the cell and the layer that it belongs to."""

from __future__ import annotations

import re

from interop._description import Kind

FUSED_CELLS = ("lstm_fused_cell", "lstm_block_wrapper", "LSTMBlockFusedCell")
CELL_SCOPES: dict[str, Kind] = {
    **dict.fromkeys(("basic_rnn_cell", "BasicRNNCell"), "simple"),
    **dict.fromkeys(("gru_cell", "GRUCell", "GRUBlockCell", "cudnn_compatible_gru_cell"), "gru"),
    **dict.fromkeys(("basic_lstm_cell", "BasicLSTMCell", "lstm_cell", "LSTMCell"), "lstm"),
    **dict.fromkeys(("LSTMBlockCell", *FUSED_CELLS), "lstm"),
    "cudnn_compatible_lstm_cell": "lstm",
}
CELL = re.compile(rf"(?:.*/)?(?P<cell>{'|'.join(CELL_SCOPES)})(_\d+)?/", re.DOTALL)
_INNER_SCOPE = re.compile(r"(?i).*cell(_?\d+)?|gates|candidate|while|read|.*ReadVariableOp(_\d+)?")
_DIRECTION = re.compile(r"(?i)(/|_|^)(fw|bw|(forward|backward)_\w+)$")


def standard_cell(name: str) -> tuple[str, Kind] | None:
    """The scope and the kind of the TensorFlow cell that a variable of this name belongs to."""
    match = CELL.match(name)
    return (match[0], CELL_SCOPES[match["cell"]]) if match else None


def variable_scope(name: str) -> str:
    """The scope of the variable's cell if that is one of TensorFlow's, else its own."""
    cell = standard_cell(name)
    return cell[0] if cell else name.rpartition("/")[0]


def is_cell_variable(name: str) -> bool:
    """Whether the name suggests any cell, custom ones too."""
    return bool(re.search(r"(?i)cell(_?\d+)?/|recurrent_kernel", name))


def layer_scope(name: str, *, paired: bool = False) -> str:
    """The name for the layer that has this variable: its scope, up to that of the cell."""
    parts = re.sub(r"/part_\d+$", "", name).split("/")[:-1]
    cut = next((at for at, part in enumerate(parts) if _INNER_SCOPE.fullmatch(part)), len(parts))
    scope = "/".join(parts[: max(cut, 1)])
    return (_DIRECTION.sub("", scope) if paired else scope) or "rnn"
