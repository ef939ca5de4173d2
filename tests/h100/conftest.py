import jax
import pytest

from jengine.kernels import cudnn


@pytest.fixture(autouse=True)
def no_real_card(monkeypatch):
    monkeypatch.setattr(cudnn.fused, "check_compute_capability", lambda _: True)  # JAX asks a real device.
    jax.clear_caches()  # A layer traced earlier would keep its choice of kernels.
