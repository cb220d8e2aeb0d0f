import runpy
from pathlib import Path
from types import SimpleNamespace


def program(name):
    """The functions of a program in docs/examples, which is not a package."""
    path = Path(__file__).parents[2] / "docs" / "examples" / f"{name}.py"
    return SimpleNamespace(**runpy.run_path(str(path)))
