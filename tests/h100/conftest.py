import jax
import pytest

from jengine import private_jax


@pytest.fixture(autouse=True)
def no_real_card(monkeypatch):
    monkeypatch.setattr(
        private_jax.cudnn_attention(), "check_compute_capability", lambda _: True
    )  # JAX asks a real device.
    jax.clear_caches()  # A layer traced earlier would keep its choice of kernels.
