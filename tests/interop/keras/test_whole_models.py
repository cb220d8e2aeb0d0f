"""Each architecture, written by real Keras in each of its formats, against that Keras."""

import pytest

import interop
from interop._hints import Hints
from tests.interop.keras.architectures import ARCHITECTURES
from tests.interop.keras.helpers import (
    PACKAGES,
    assert_reads_as,
    content,
    keras_of,
    randomised,
    run_jitted,
    run_keras,
    save,
    save_apart,
)
from tests.support import assert_close


@pytest.mark.parametrize("package", PACKAGES)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_format_gives_the_outputs_of_keras(architecture, package, tmp_path):
    keras = keras_of(package)
    source, inputs = architecture(keras)
    randomised(source)
    model = interop.load(save(source, tmp_path / "model.keras"))
    assert_close(run_jitted(model, inputs), run_keras(source, inputs))

    # The other formats hold the same function if they are described alike.
    expected = model.describe()
    assert content(interop.from_keras(source).describe()) == content(expected)
    assert_reads_as(expected, save(source, tmp_path / "model.h5"))
    for name in ["model.weights.h5"] + ["weights.h5", "checkpoint"] * (package == "tf_keras"):
        weights, json = save_apart(source, tmp_path, name)
        assert_reads_as(expected, weights, Hints(architecture=json))
