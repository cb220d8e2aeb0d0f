import jax
import pytest


@pytest.fixture(autouse=True)
def _four_devices():
    if jax.device_count() != 4:
        pytest.skip("needs JAX_NUM_CPU_DEVICES=4, which `make test` sets for this folder")
