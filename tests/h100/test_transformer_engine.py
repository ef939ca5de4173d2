"""jengine's calls into Transformer Engine, through the package's real Python. Needs its source, and not its library."""

import importlib.util

import jax
import jax.numpy as jnp
import pytest
import te_stand_in

import jengine
from jengine.kernels import transformer_engine
from jengine.kernels.attention import TRANSFORMER_ENGINE
from support import make_engine, random_datums, rms_error
from test_attention import LENGTHS, check_kernel
from test_fp8_kernels import check_linear

SOURCE_ALONE = te_stand_in.SPEC and not importlib.util.find_spec("transformer_engine_jax")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not SOURCE_ALONE, reason="needs transformer-engine without extras")]


@pytest.fixture(scope="module", autouse=True)
def stand_in():
    te_stand_in.install()


def test_a_linear_gives_it_operands_that_hopper_takes():
    check_linear(transformer_engine.product, True, jnp.bfloat16, 2**-8)


@pytest.mark.parametrize("lengths", LENGTHS[::5], ids=len)
def test_the_offsets_given_to_it_describe_the_datums(lengths):
    with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:1], ("data",))):
        check_kernel(TRANSFORMER_ENGINE, lengths, jnp.bfloat16, 2e-2)


def test_a_sharded_step_runs_on_it_and_matches_the_default_kernels(tiny_folder, monkeypatch):
    monkeypatch.setattr(transformer_engine, "require", lambda *_, **__: None)
    monkeypatch.setattr("jengine.kernels.attention.cudnn_obstacle", lambda *_: None)
    sizes, gradients = {"num_hidden_layers": 1, "intermediate_size": 48, "initializer_range": 0.02}, []
    for kernels in ("auto", "te"):
        model = jengine.load_model(
            tiny_folder, pretrained=False, dtype="bfloat16", fp8="delayed", kernels=kernels, **sizes
        )
        engine = make_engine(model, mesh={"data": 2})
        inputs = engine.init(), engine.collate(random_datums(0, [60, 90, 30, 7, 1]))
        gradients.append(engine.gradients(engine.forward_backward(*inputs)[0]))
    program = str(jax.make_jaxpr(engine.forward_backward)(engine.init(), inputs[1]))
    calls = [program.count(f"= te_{name}") for name in ("gemm", "fused_attn_forward", "fused_attn_backward")]
    assert calls == [7 * 3, 1, 1]  # Selective recomputation runs none of them again.
    assert rms_error(gradients[1], gradients[0]) < 0.1
