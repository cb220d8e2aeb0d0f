"""Published models against the outputs of the frameworks that trained them."""

import jax
import numpy as np
import pytest

from tests.interop.references import MODELS, published

FOLDERS = sorted(path.parent for path in MODELS.glob("*/source.json"))
TOLERANCE = 1e-4

pytestmark = pytest.mark.skipif(not FOLDERS, reason="../shared/models is absent.")


def error(actual, expected):
    return np.abs(np.asarray(actual) - expected).max() / max(1, np.abs(expected).max())


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_model_matches_its_framework(folder):
    model, reference, runs_whole = published(folder)
    assert not model.refused

    names = [key.removesuffix(":outputs") for key in reference if key.endswith(":outputs")]
    assert len(names) == len(model.layers)
    # A reference is named by its framework's layer; where ours differs, the order is the same.
    for name, in_order in zip(names, model.layers.values(), strict=True):
        layer = model.layers.get(name, in_order)
        assert error(layer(reference[f"{name}:inputs"]), reference[f"{name}:outputs"]) < TOLERANCE

    if runs_whole:
        inputs, expected = (
            [reference[key] for key in sorted(reference) if key.startswith(prefix)]
            for prefix in ("model:input", "model:output")
        )
        for actual, wanted in zip(jax.tree.leaves(model(*inputs)), expected, strict=True):
            assert error(actual, wanted) < TOLERANCE
