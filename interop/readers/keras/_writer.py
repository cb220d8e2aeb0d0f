"""What differs between the releases of Keras that may have written a file."""

from __future__ import annotations

import re
from dataclasses import dataclass

from interop._errors import InteropError
from interop._graph import Dialect

# The rules of tf.keras have not changed since TensorFlow 2.0.
NEWEST_KERAS2 = "2.15.0"


@dataclass(frozen=True)
class Writer:
    """One release of Keras.

    Attributes:
        in_tensorflow: tf.keras or its successors, rather than the multi-backend Keras 1 and 2.
        backend: None where the file does not record it.
        own_hard_sigmoid: What the user says that "hard_sigmoid" stands for.
        custom_activations: Names that the user says do not stand for today's functions.
    """

    version: tuple[int, ...]
    in_tensorflow: bool
    backend: str | None = None
    own_hard_sigmoid: str | None = None
    custom_activations: tuple[str, ...] = ()

    @classmethod
    def named(cls, version: object, backend: str | None = None) -> Writer:
        """From a version as Keras writes it, such as "2.2.4-tf"."""
        numbers = re.match(r"(\d{1,4})(?:\.(\d{1,4}))?(?:\.(\d{1,4}))?", str(version))
        if numbers is None:
            raise InteropError(f"{version!r} is not a version of Keras, such as '2.15.0'.")
        parts = tuple(int(number or 0) for number in numbers.groups())
        return cls(parts, str(version).endswith("-tf") or parts >= (2, 4), backend)

    @property
    def dialect(self) -> Dialect:
        if self.version >= (3,):
            return "keras3"
        return "keras2" if self.version >= (2,) else "keras1"

    @property
    def title(self) -> str:
        return f"Keras {self.dialect[-1]}"

    @property
    def hard_sigmoid(self) -> str:
        usual = "hard_sigmoid_keras3" if self.version >= (3,) else "hard_sigmoid_keras2"
        return self.own_hard_sigmoid or usual

    @property
    def default_gate(self) -> str:
        """The default `recurrent_activation`."""
        changed = (2, 2, 4) if self.in_tensorflow else (2, 3)
        return "sigmoid" if self.version >= changed else "hard_sigmoid"

    @property
    def default_reset_after(self) -> bool:
        return self.in_tensorflow and self.default_gate == "sigmoid"

    @property
    def has_zero_outputs(self) -> bool:
        """Whether `Bidirectional` zeroes its sequences at masked steps."""
        return self.in_tensorflow and self.version >= (2, 2, 4)

    @property
    def repeats_state(self) -> bool:
        """Whether a masked step gives the state h, rather than the previous output."""
        return self.version < ((2, 2, 4) if self.in_tensorflow else (2, 2, 5))

    @property
    def mask_rule(self) -> str:
        return "any" if self.version >= (3, 4) else "all"

    @property
    def merges_keep_mask(self) -> bool:
        """Whether layers with several inputs hand a mask on."""
        return not (3,) <= self.version < (3, 4)

    @property
    def sequences_keep_mask(self) -> bool:
        """Whether recurrent and TimeDistributed layers hand their mask on."""
        return self.version < (3, 16)

    @property
    def forwards_given_masks(self) -> bool:
        """Whether a mask that is passed as an argument travels on to later layers."""
        return not (3,) <= self.version < (3, 11)

    @property
    def pins_training(self) -> bool:
        """Whether `training=` on one call holds in `fit` and `predict`."""
        return not (3,) <= self.version < (3, 16)
