"""jengine's call of jax-linear-attention. Its kernels need a card, so its own token-by-token form takes their place."""

import importlib.util

import jax
import jax.numpy as jnp
import pytest

from jengine.kernels import compare, hopper, jla, noise
from jengine.kernels.compare import Trial
from jengine.kernels.gate import Use

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("jla"), reason="needs the extra")]


@pytest.mark.parametrize("use", [Use(jla.DELTA_RULE, (2, 6, 64, 128)), Use(jla.STATE_SPACE, (2, 6, 256, 80))], ids=str)
def test_its_reference_given_the_same_arguments_matches_the_twin(monkeypatch, use):
    from jla.ops import reference
    from jla.ops.mosaic_gpu import gated_delta_rule, scalar_gate

    def run(q, k, v, g, beta, *, delta, piece_scan_kernel, **settings):
        assert {q.shape[3], v.shape[3]} <= set(scalar_gate.SUPPORTED_HEAD_DIMS)
        q, k = (jnp.repeat(x, v.shape[2] // x.shape[2], axis=2) for x in (q, k))
        if not delta:
            return reference.simple_gla(q, k, v, g, **settings)
        return reference.gated_delta_rule(q, k, v, g, beta, **settings)

    assert gated_delta_rule.run is scalar_gate.run  # It is what the library's own entry calls.
    monkeypatch.setattr(scalar_gate, "run", run)
    monkeypatch.setattr(hopper, "serves", lambda dtype, device=None: dtype == jnp.bfloat16)
    trial, pools = Trial(use, 200), noise.pools()
    found = jax.jit(lambda x: compare.differences(compare.on_kernel(trial, x), compare.on_twin(trial, x)))(pools)
    assert compare.judge(found, 2**-7).problem is None
