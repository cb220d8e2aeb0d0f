"""One ragged batch, with its masks, that the tests of sequences share."""

import numpy as np

from tests.support import BATCH, FEATURES, STEPS, normal

INPUTS, LENGTHS = normal(0, BATCH, STEPS, FEATURES), np.array([7, 3, 0, 5])
WITHIN = np.arange(STEPS) < LENGTHS[:, None]
HOLES = np.array([[0, 0, 1, 1, 0, 1, 1], [1, 0, 1, 0, 0, 1, 0], [0] * 7, [1] * 7], bool)
RESETS = np.eye(BATCH, STEPS, 3, bool)
TREE = {
    "x": INPUTS,
    "id": np.arange(BATCH * STEPS, dtype=np.int32).reshape(BATCH, STEPS) % 3,
    "image": normal(1, BATCH, STEPS, 2, 2),
}


def poisoned(inputs, mask):
    poison = np.resize(np.array([np.nan, np.inf, -np.inf, 1e30], np.float32), inputs.shape)
    return np.where(mask[..., None], inputs, poison)
