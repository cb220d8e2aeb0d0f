"""Configs that rebuild modules, and files that hold a config with its weights."""

from jaxrnn.persistence._atomic import atomic_path
from jaxrnn.persistence._config import from_config, get_config
from jaxrnn.persistence._file import load, save
from jaxrnn.persistence._registry import register

__all__ = ["atomic_path", "from_config", "get_config", "load", "register", "save"]
