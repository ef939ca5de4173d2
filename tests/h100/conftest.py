import jax
import pytest


@pytest.fixture(autouse=True)
def no_real_card():
    jax.config.update("jax_traceback_in_locations_limit", 0)  # A program's digest must not depend on paths.
    jax.clear_caches()  # A layer traced earlier would keep its choice of kernels.
