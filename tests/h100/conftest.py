import jax
import pytest

from jengine import private_jax


@pytest.fixture(autouse=True)
def no_real_card(monkeypatch):
    cudnn = private_jax.cudnn_attention()
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda _: True)  # JAX asks a real device.
    jax.config.update("jax_traceback_in_locations_limit", 0)  # A program's digest must not depend on paths.
    jax.clear_caches()  # A layer traced earlier would keep its choice of kernels.
