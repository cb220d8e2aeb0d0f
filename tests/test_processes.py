import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np

EXAMPLE = Path(__file__).parents[1] / "docs" / "examples" / "data_parallel.py"


def losses(text):
    return [float(value) for value in re.findall(r"loss ([\d.]+)", text)]


def test_two_processes_train_as_one_device_does(capsys):
    command = [sys.executable, EXAMPLE, "--local=2", "--steps=20"]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert finished.returncode == 0, finished.stderr
    runpy.run_path(str(EXAMPLE))["train"](20)
    first, last = losses(capsys.readouterr().out)
    assert last < first
    np.testing.assert_allclose(losses(finished.stdout), [first, last], atol=1e-5)
