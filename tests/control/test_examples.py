"""The programs in docs/examples that use control flow and decoding, run briefly."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


def run(name, *arguments):
    return runpy.run_path(str(EXAMPLES / name))["main"](list(map(str, arguments)))


def test_adaptive_computation_learns_parity():
    assert run("adaptive_computation.py", "--steps", 200) == 1


def test_the_date_model_trains_decodes_and_plots(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    plot = tmp_path / "alignments.png"
    run("rewrite_dates.py", "--steps=2", "--buckets=1", "--held-back=4", "--plot", plot)
    assert "of 4 held-back dates are exact" in capsys.readouterr().out
    assert plot.read_bytes().startswith(b"\x89PNG")
