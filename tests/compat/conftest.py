import jax
import pytest


@pytest.fixture(autouse=True)
def one_device(monkeypatch):
    """`train` and `bench` take every device. On one, they would also write to the user's compilation cache."""
    devices = jax.devices()[:1]
    monkeypatch.setattr(jax, "devices", lambda *_: devices)
    enabled = jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", False)
    yield
    jax.config.update("jax_enable_compilation_cache", enabled)
