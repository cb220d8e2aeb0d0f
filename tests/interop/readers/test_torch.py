"""PyTorch modules and state dicts against PyTorch itself."""

import pathlib

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import interop
import jaxrnn
from interop._errors import InteropError, UnrecordedError, UnsupportedError
from interop._limits import LIMIT_VARIABLE
from interop._load import read
from tests.interop.readers._comparing import BATCH, FEATURES, INPUTS, LENGTHS, random, run
from tests.support import assert_close

torch = pytest.importorskip("torch")
nn = torch.nn


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def assert_same_function(module, layer):
    """With lengths and a random state, through a packed sequence."""
    count = module.num_layers * (1 + module.bidirectional)
    h = random(count, BATCH, module.proj_size or module.hidden_size)
    c = random(count, BATCH, module.hidden_size, seed=1)
    is_lstm = isinstance(module, nn.LSTM)
    packed = nn.utils.rnn.pack_padded_sequence(torch.tensor(INPUTS), LENGTHS.tolist(), True, False)
    with torch.no_grad():
        state = (torch.tensor(h), torch.tensor(c)) if is_lstm else torch.tensor(h)
        outputs, state = module.eval()(packed, state)
    outputs = nn.utils.rnn.pad_packed_sequence(outputs, batch_first=True)[0].numpy()

    def leaves(*parts):
        return [np.asarray(part[at]) for at in range(count) for part in parts]

    carry, final = (leaves(c, h), leaves(*state[::-1])) if is_lstm else (leaves(h), leaves(state))
    axes = (0, 1) if layer.time_major else (0, 0)
    actual = run(layer, INPUTS.swapaxes(*axes), LENGTHS, carry)
    assert_close(actual, (final, outputs.swapaxes(*axes)))


@settings(max_examples=5)
@example(kind=("RNN", {"nonlinearity": "relu"}), options={"bias": False, "batch_first": True})
@given(
    kind=st.sampled_from(
        [("GRU", {}), ("LSTM", {}), ("LSTM", {"proj_size": 2}), ("RNN", {"nonlinearity": "relu"})]
    ),
    options=st.fixed_dictionaries(
        {"num_layers": st.integers(1, 2)}
        | dict.fromkeys(("bias", "bidirectional", "batch_first"), st.booleans())
    ),
)
def test_modules(kind, options):
    module = getattr(nn, kind[0])(FEATURES, 6, **kind[1], **options)
    layer = interop.from_torch(module)
    assert layer.time_major == (not options["batch_first"])
    assert_same_function(module, layer)


def test_dropout_goes_between_layers_and_weights_are_copied():
    module = nn.GRU(FEATURES, 6, 2, dropout=0.25)
    first, last = interop.from_torch(module).layers
    assert (first.cell.output_rate, type(last.cell)) == (0.25, jaxrnn.GRUCell)
    before = np.array(last.cell.kernel[...])
    nn.init.zeros_(module.weight_ih_l1)
    assert_close(last.cell.kernel[...], before)


def test_a_cell():
    module, h, c = nn.LSTMCell(FEATURES, 6), random(BATCH, 6), random(BATCH, 6, seed=1)
    with torch.no_grad():
        expected = module(torch.tensor(INPUTS[:, 0]), (torch.tensor(h), torch.tensor(c)))
    carry, _ = interop.from_torch(module)((c, h), INPUTS[:, 0])
    assert_close(carry, [leaf.numpy() for leaf in expected[::-1]])


def test_other_modules_are_refused():
    class Doubled(nn.GRU):
        def forward(self, x):
            return super().forward(2 * x)

    with pytest.raises(UnsupportedError, match="overrides forward"):
        interop.from_torch(Doubled(2, 3))
    with pytest.raises(UnsupportedError, match=r"submodules \['encoder'\]"):
        interop.from_torch(nn.ModuleDict({"encoder": nn.GRU(2, 3)}))


@pytest.fixture
def network():
    lstm = nn.LSTM(FEATURES, 6, 2, bidirectional=True, proj_size=2)
    return nn.ModuleDict({"lstm": lstm, "head": nn.Linear(4, 1)})


@pytest.mark.parametrize("zipped", [True, False])
def test_a_training_checkpoint(tmp_path, network, zipped):
    optimiser = {"state": {0: {"exp_avg": torch.ones(3)}}, "param_groups": [{"lr": 0.1}]}
    content = {"epoch": 3, "model": network.state_dict(), "optimizer": optimiser}
    path = tmp_path / "mislabelled.safetensors"
    torch.save(content, path, _use_new_zipfile_serialization=zipped)
    model = interop.load(path)
    assert_same_function(network["lstm"], model.layers["model.lstm"])
    assert set(model.tensors) == {"model.head.weight", "model.head.bias"}
    assert list(model.skipped) == ["optimizer.state.0.exp_avg"]


def test_nonlinearity_is_recorded_or_asked_for(tmp_path):
    from safetensors.torch import save_file

    module = nn.RNN(FEATURES, 6, nonlinearity="relu").bfloat16()
    state = {key: tensor.clone() for key, tensor in module.state_dict().items()}
    save_file(state, tmp_path / "recorded", {"nonlinearity": "relu"})
    torch.save(state, tmp_path / "open")
    with pytest.raises(UnrecordedError, match=r"rnn\.nonlinearity"):
        read(tmp_path / "open")
    for name, values in [("recorded", {}), ("open", {"nonlinearity": "relu"})]:
        layer = interop.load(tmp_path / name, values=values).layers["rnn"]
        assert_same_function(module.float(), layer)


def test_custom_and_incomplete_layers_are_refused_by_name(tmp_path):
    parts = {"good": nn.GRU(2, 3), "cell": nn.LSTMCell(2, 3), "partial": nn.GRU(2, 3, 2)}
    state = nn.ModuleDict(parts).state_dict() | {"cell.norm.weight": torch.ones(12)}
    del state["partial.bias_hh_l1"]
    torch.save(state, tmp_path / "model.pt")
    found = read(tmp_path / "model.pt")
    assert list(found.layers) == ["good"]
    assert "norm.weight" in found.refused["cell"]
    assert "lacks its tensor bias_hh_l1" in found.refused["partial"]
    assert set(found.tensors) == {key for key in state if not key.startswith("good")}


def test_pickled_code_is_not_run(tmp_path, network):
    class Touches:
        def __reduce__(self):
            return pathlib.Path.touch, (tmp_path / "touched",)

    torch.save({"model": network.state_dict(), "extra": Touches()}, tmp_path / "model.pt")
    with pytest.raises(UnsupportedError, match="would run code"):
        read(tmp_path / "model.pt")
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("form", ["zip", "legacy", "safetensors"])
def test_truncated_and_oversized_files(tmp_path, network, form, monkeypatch):
    from safetensors.torch import save_model

    path = tmp_path / "model"
    if form == "safetensors":
        save_model(network, path)
    else:
        torch.save(network.state_dict(), path, _use_new_zipfile_serialization=form == "zip")
    with monkeypatch.context() as patch, pytest.raises(InteropError, match="the limit is 100"):
        patch.setenv(LIMIT_VARIABLE, "100")
        read(path)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(InteropError, match="truncated"):
        read(path)


def test_small_files_that_describe_huge_contents(tmp_path):
    torch.save({"weight_ih_l0": torch.ones(1).expand(1 << 20, 1 << 20)}, tmp_path / "wide.pt")
    with pytest.raises(InteropError, match="the limit is"):
        read(tmp_path / "wide.pt")
    nested = []
    for _ in range(30):
        nested = [nested, nested]
    torch.save(nested, tmp_path / "nested.pt")
    with pytest.raises(InteropError, match="limit"):
        read(tmp_path / "nested.pt")
