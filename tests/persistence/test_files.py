"""The file itself: its layout, what loading refuses, and what loading must not do."""

import json
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import save_file

import jaxrnn
from tests.persistence.helpers import assert_identical, contents, edit_config, gru, set_metadata
from tests.support import randomized


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "layer.safetensors"
    jaxrnn.save(jaxrnn.RNN(gru()), path)
    return path


def set_cell_option(path, name, value):
    edit_config(path, lambda config: config["options"]["cell"]["options"].update({name: value}))


def test_any_safetensors_reader_sees_weights_config_and_version(saved):
    tensors, metadata = contents(saved)
    assert {name: tensor.shape for name, tensor in tensors.items()} == {
        "cell.kernel": (3, 15),
        "cell.recurrent_kernel": (5, 15),
        "cell.bias": (15,),
        "cell.hidden_bias": (5,),
    }
    assert metadata["jaxrnn_format_version"] == "1"
    assert json.loads(metadata["jaxrnn_config"])["options"]["cell"]["class"] == "jaxrnn.GRUCell"


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_file_is_refused(saved, kept):
    saved.write_bytes(saved.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"layer\.safetensors is truncated"):
        jaxrnn.load(saved)


def test_foreign_files_are_refused(saved):
    save_file({"weight_ih_l0": np.ones(3)}, saved)
    with pytest.raises(ValueError, match=r"jaxrnn\.save did not write.*interop\.load"):
        jaxrnn.load(saved)
    saved.write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(100))
    with pytest.raises(ValueError, match=r"not a safetensors file.*interop\.load"):
        jaxrnn.load(saved)
    with pytest.raises(ValueError, match="folder"):
        jaxrnn.load(saved.parent)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        jaxrnn.load(saved.with_name("absent"))


def test_a_newer_version_is_refused(saved):
    set_metadata(saved, jaxrnn_format_version="2")
    with pytest.raises(ValueError, match=r"version '2'.*Upgrade jaxrnn"):
        jaxrnn.load(saved)


@pytest.mark.parametrize("text", ["", "{", "3", '{"class": 3, "options": {}}', "[" * 100_000])
def test_a_damaged_config_is_refused(saved, text):
    set_metadata(saved, jaxrnn_config=text)
    with pytest.raises(ValueError, match=r"Cannot load .*layer\.safetensors"):
        jaxrnn.load(saved)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cell.bias": None}, r"'cell\.bias' is absent"),
        ({"cell.extra": np.ones(2, np.float32)}, r"'cell\.extra' .* by the config it is absent"),
        ({"cell.bias": np.ones(15, np.int32)}, r"'cell\.bias' is a non-float"),
    ],
)
def test_missing_extra_and_mistyped_tensors_are_refused(saved, change, message):
    tensors, metadata = contents(saved)
    save_file({k: v for k, v in (tensors | change).items() if v is not None}, saved, metadata)
    with pytest.raises(ValueError, match=message):
        jaxrnn.load(saved)


def test_sizes_that_disagree_with_the_tensors_are_refused_without_taking_memory(saved):
    set_cell_option(saved, "hidden_features", 10**7)  # A petabyte.
    with pytest.raises(ValueError, match=r"\(15,\).*by the config.*\(30000000,\)"):
        jaxrnn.load(saved)


@pytest.mark.parametrize(
    "value",
    [{"function": "named_by_file.run"}, {"class": "named_by_file.run", "options": {}}],
)
def test_loading_imports_nothing_that_the_file_names(saved, monkeypatch, value):
    (saved.parent / "named_by_file.py").write_text("def run(x=0): return x\n")
    monkeypatch.syspath_prepend(saved.parent)
    set_cell_option(saved, "activation_fn", value)
    with pytest.raises(ValueError, match=r"'named_by_file\.run'.*jaxrnn\.register"):
        jaxrnn.load(saved)
    assert "named_by_file" not in sys.modules


def test_a_registered_function_is_not_called_as_a_class(saved):
    calls = []
    jaxrnn.register(lambda **options: calls.append(options), name="tests.record")
    set_cell_option(saved, "activation_fn", {"class": "tests.record", "options": {}})
    with pytest.raises(ValueError, match="must name a class"):
        jaxrnn.load(saved)
    assert not calls


@pytest.mark.parametrize("route", [["__class__"], ["cell", "__dict__", "x"], ["engine", "x"]])
def test_assignments_reach_only_the_attributes_of_modules(saved, route):
    edit_config(saved, lambda config: config.update(assignments=[{"path": route, "value": 1}]))
    with pytest.raises(ValueError, match=r"can be assigned|does not have"):
        jaxrnn.load(saved)


def test_control_characters_in_a_file_do_not_reach_the_message(saved):
    set_cell_option(saved, "\x1b[2J", 1)
    with pytest.raises(ValueError, match="unexpected keyword") as caught:
        jaxrnn.load(saved)
    assert "\x1b" not in str(caught.value)


def test_loading_draws_no_weights(saved):
    keys = []

    @jaxrnn.register(name="tests.watched_init")
    def watched(key, shape, dtype):
        keys.append(key)
        return jnp.zeros(shape, dtype)

    set_cell_option(saved, "kernel_init", {"function": "tests.watched_init"})
    assert jaxrnn.load(saved).cell.kernel[...].any()
    assert [isinstance(key, jax.core.Tracer) for key in keys] == [True]


def test_host_memory_stays_far_below_a_second_copy(tmp_path):
    tables = [nnx.Embed(1024, 512, embedding_init=nnx.initializers.ones, rngs=nnx.Rngs(0))]
    model = nnx.Sequential(*(nnx.clone(tables[0]) for _ in range(8)))
    weight_bytes = 8 * 1024 * 512 * 4
    tracemalloc.start()
    try:
        jaxrnn.save(model, tmp_path / "large.safetensors")
        saving = tracemalloc.get_traced_memory()[1]
        jaxrnn.load(tmp_path / "large.safetensors")
        loading = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert saving < 0.25 * weight_bytes
    assert loading < 1.25 * weight_bytes


def test_a_loaded_module_outlives_its_file(saved):
    layer = jaxrnn.load(saved)
    saved.write_bytes(bytes(saved.stat().st_size))
    assert_identical(nnx.state(layer.cell), nnx.state(gru()))


def test_a_failed_write_keeps_the_old_file(saved, monkeypatch):
    def fill_the_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr("jaxrnn.persistence._file.save_file", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        jaxrnn.save(gru(), saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_swapped_arguments_and_weightless_modules_are_refused(saved):
    with pytest.raises(TypeError, match=r"save\(module, path\)"):
        jaxrnn.save(saved, gru())
    with pytest.raises(ValueError, match="no values"):
        jaxrnn.save(nnx.eval_shape(gru), saved)


def test_a_missing_device_is_refused_and_the_remedy_works(saved):
    jaxrnn.save(jaxrnn.DeviceWrapper(gru(), "/cpu:0"), saved)
    edit_config(saved, lambda config: config["options"].update(placement="gpu:77"))
    with pytest.raises(ValueError, match=r"no device 'gpu:77'.*placement='cpu:0'"):
        jaxrnn.load(saved)
    loaded = jaxrnn.load(saved, placement="cpu:0")
    assert loaded.placement == "cpu:0"
    assert loaded.cell.kernel[...].committed


def test_orbax_resumes_training_with_the_optimiser_state(tmp_path):
    orbax = pytest.importorskip("orbax.checkpoint")

    def start(seed):
        cell = jaxrnn.DropoutWrapper(randomized(gru(), seed), input_rate=jnp.asarray(0.1 * seed))
        return cell, nnx.Optimizer(cell, optax.adam(0.1), wrt=nnx.Param)

    @nnx.jit
    def train(cell, optimizer):
        def loss(cell):
            return cell(jnp.ones((2, 5)), jnp.ones((2, 3)), rngs=jax.random.key(0))[1].sum()

        optimizer.update(cell, nnx.grad(loss)(cell))

    original, resumed = start(1), start(2)
    train(*original)
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", nnx.state(original))
        checkpointer.wait_until_finished()
        nnx.update(resumed, checkpointer.restore(tmp_path / "step", nnx.state(resumed)))
    train(*original)
    train(*resumed)
    assert_identical(nnx.state(resumed), nnx.state(original))
