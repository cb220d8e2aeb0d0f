import gc
import os
from unittest import mock

import jax
import pytest
from hypothesis import HealthCheck, settings

# TensorFlow 1's cells exist only under this setting, which must precede its import.
os.environ["TF_USE_LEGACY_KERAS"] = "1"
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

# Compiling dominates the suite's time, so the last stage, machine code, is made the quick way.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
jax.config.update("jax_disable_most_optimizations", True)
# Tiny programs gain nothing from being compiled in parts.
os.environ["XLA_FLAGS"] = (
    f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_parallel_codegen_split_count=1"
)
if jax.__version_info__ < (0, 11):
    # Read once, as JAX starts. Later releases and TensorFlow's XLA abort on this flag.
    flags = f"{os.environ['XLA_FLAGS']} --xla_cpu_use_fusion_emitters=false"
    with mock.patch.dict(os.environ, XLA_FLAGS=flags):
        jax.jit(lambda x: x + 1)(0)
else:
    # The model of the kernel calls JAX from a callback, which itself holds one of XLA's threads.
    os.environ["PJRT_NPROC"] = "20"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=10,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Tracing makes many short-lived objects, which the default threshold would scan over and over.
gc.set_threshold(50_000, 20, 100)


@pytest.fixture(autouse=True, scope="module")
def _spare_the_collector():
    """Imports and compiled programs pile up; there is no use in scanning them again and again."""
    gc.freeze()
