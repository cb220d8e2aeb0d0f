"""Reads Keras models, from files without TensorFlow and from memory."""

from interop.readers.keras._cells import keras_cell
from interop.readers.keras._memory import read_object
from interop.readers.keras._objects import read_object_graph
from interop.readers.keras._read import read, recognises
from interop.readers.keras._trackable import Trackable

__all__ = ["Trackable", "keras_cell", "read", "read_object", "read_object_graph", "recognises"]
