"""Builds models of Keras 3 and of Keras 2 (tf_keras) from Keras's own layers alone."""

from interop.writers.keras._graph import build_model
from interop.writers.keras._running import call_keras, keras_target
from interop.writers.keras._target import Keras

__all__ = ["Keras", "build_model", "call_keras", "keras_target"]
