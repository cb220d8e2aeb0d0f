"""Files that other frameworks made, with their outputs."""

import json
from pathlib import Path

import numpy as np
import pytest

import interop

MODELS = Path(__file__).parents[3] / "shared" / "models"
CUDNN_SIZES = {"in_features": 5, "hidden_features": 7, "num_layers": 2, "bidirectional": True}


def published(folder):
    """The loaded model, its framework's arrays, and whether it should run whole."""
    if not folder.is_dir():
        pytest.skip("../shared/models is absent.")
    how = json.loads((folder / "source.json").read_text())["load"]
    options = {k: folder / v if k == "architecture" else v for k, v in how["options"].items()}
    try:
        model = interop.load(folder / how["entry"], **options)
    except interop.MissingExtraError as missing:
        pytest.skip(str(missing))
    with np.load(folder / "reference.npz") as file:
        return model, dict(file), how["whole_model"]


def cudnn_reference(kind):
    with np.load(Path(__file__).parents[1] / "data" / "cudnn_reference.npz") as file:
        return {key.removeprefix(f"{kind}:"): file[key] for key in file if key.startswith(kind)}
