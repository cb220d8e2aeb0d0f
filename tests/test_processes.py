import re
import subprocess
import sys

import numpy as np
from flax import nnx

import jaxrnn
from tests.examples.programs import program


def losses(text):
    return [float(value) for value in re.findall(r"loss ([\d.]+)", text)]


def parameters(model):
    return {path: value[...] for path, value in nnx.to_flat_state(nnx.state(model, nnx.Param))}


def test_two_processes_train_as_one_device_does(tmp_path, capsys):
    example, saved = program("data_parallel"), tmp_path / "model.safetensors"
    command = [sys.executable, example.__file__, "--local=2", "--steps=20", f"--save={saved}"]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert finished.returncode == 0, finished.stderr
    expected, found = parameters(example.train(20)), parameters(jaxrnn.load(saved))
    first, last = losses(capsys.readouterr().out)
    assert last < first
    np.testing.assert_allclose(losses(finished.stdout), [first, last], atol=1e-5)
    assert found.keys() == expected.keys() and len(found) == 6
    for path, value in expected.items():
        np.testing.assert_allclose(found[path], value, rtol=0, atol=1e-5, err_msg=str(path))
