"""Published models against the outputs of the frameworks that trained them."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

import interop
from interop._errors import MissingExtraError

MODELS = Path(__file__).parents[3] / "shared" / "models"
FOLDERS = sorted(path.parent for path in MODELS.glob("*/source.json"))
TOLERANCE = 1e-4

pytestmark = pytest.mark.skipif(not FOLDERS, reason="../shared/models is absent.")


def error(actual, expected):
    return np.abs(np.asarray(actual) - expected).max() / max(1, np.abs(expected).max())


def load(folder, how):
    options = dict(how["options"])
    if "architecture" in options:
        options["architecture"] = folder / options["architecture"]
    try:
        return interop.load(folder / how["entry"], **options)
    except MissingExtraError as missing:
        pytest.skip(str(missing))


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_model_matches_its_framework(folder):
    how = json.loads((folder / "source.json").read_text())["load"]
    model = load(folder, how)
    with np.load(folder / "reference.npz") as file:
        reference = dict(file)
    assert not model.refused

    names = [key.removesuffix(":outputs") for key in reference if key.endswith(":outputs")]
    assert len(names) == len(model.layers)
    # A reference is named by its framework's layer; where ours differs, the order is the same.
    for name, in_order in zip(names, model.layers.values(), strict=True):
        layer = model.layers.get(name, in_order)
        assert error(layer(reference[f"{name}:inputs"]), reference[f"{name}:outputs"]) < TOLERANCE

    if how["whole_model"]:
        inputs, expected = (
            [reference[key] for key in sorted(reference) if key.startswith(prefix)]
            for prefix in ("model:input", "model:output")
        )
        for actual, wanted in zip(jax.tree.leaves(model(*inputs)), expected, strict=True):
            assert error(actual, wanted) < TOLERANCE
