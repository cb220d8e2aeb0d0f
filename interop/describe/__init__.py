"""Turns users' modules into the neutral description, which is where every writer starts."""

from interop.describe._inference import check_module, inference_copy
from interop.describe._layers import as_layer, describe_layer
from interop.describe._subject import Subject, subject_of

__all__ = ["Subject", "as_layer", "check_module", "describe_layer", "inference_copy", "subject_of"]
