"""Reads Keras models, from files without TensorFlow and from memory."""
