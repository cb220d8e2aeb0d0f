"""Writes the .h5 layout of Keras 1 and 2 without Keras."""

import json

import h5py
import numpy as np


def write_layers(path, layers, config=None, **attributes):
    """`layers` holds each layer's arrays by name. Without `config` the file has weights alone."""
    with h5py.File(path, "w") as file:
        file.attrs.update({name: np.bytes_(value) for name, value in attributes.items()})
        if config is not None:
            file.attrs["model_config"] = np.bytes_(json.dumps(config))
        root = file if config is None else file.create_group("model_weights")
        root.attrs["layer_names"] = np.array(list(layers), "S")
        for layer, weights in layers.items():
            group = root.create_group(layer)
            group.attrs["weight_names"] = np.array(list(weights), "S")
            group.update(weights)
    return path
