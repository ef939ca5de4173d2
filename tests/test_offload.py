"""Offload, tiles and bfloat16 moments. A CPU has host memory of its own kind, so it shows places but no saving."""

import dataclasses
import types

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jengine
from jengine.kernels.tiles import by_tiles, tile_size
from jengine.model import Blueprint, Context, LayerOutput
from jengine.optim.chain import Chain
from jengine.step import platform
from jengine.testing import by_apply
from jengine_models.layers.basic import GatedMLP
from jengine_models.layers.decoder import DecoderLayer
from resharding import write_model
from support import DEEPSEEK, GEMMA4_SHARED, TINY, assert_matches, equations, make_engine, random_datums

BOTH = ["optimizer", "activations"]
DATUMS = random_datums(0, [50, 7, 30, 12])
TILE, TOKENS = 8, 52  # Neither these tokens nor half of them are whole tiles.
MOE = TINY | DEEPSEEK | {"model_type": "deepseek_v3", "router_aux_loss_coef": 0.2}
RUNS = {
    "dense": (TINY, {"context": 2, "data": 2}, "full", None),
    "experts": (MOE, {"expert": 2}, "full", None),
    "keys for later layers, with LoRA": (
        TINY | GEMMA4_SHARED | {"model_type": "gemma4_text"},
        {},
        "selective",
        jengine.Lora(2),
    ),
}


def with_random_adapter(model):
    """A new adapter's B is 0, which would hide every fault in the gradient of A."""
    rng, tensors = np.random.default_rng(0), model.architecture.tensors
    names = sorted(model.architecture.adapter_tensors)
    return dataclasses.replace(model, preset={x: np.float32(rng.normal(0, 0.005, tensors[x].shape)) for x in names})


def kinds(tree):
    return {(x.ndim > 1, x.sharding.memory_kind) for x in jax.tree.leaves(tree)}


@pytest.mark.parametrize("run", ["dense", *(pytest.param(x, marks=pytest.mark.meshes) for x in list(RUNS)[1:])])
def test_offload_and_tiles_give_the_plain_gradient(tmp_path, monkeypatch, run):
    config, mesh, recompute, lora = RUNS[run]
    monkeypatch.setattr(platform, "default_sizes", lambda _: platform.Sizes(256, (128,), TILE))
    model = with_random_adapter(jengine.load_model(write_model(tmp_path, config), lora=lora))
    engine = make_engine(model, mesh=mesh, microbatch_tokens=TOKENS, recompute=recompute, offload=BOTH)
    state, batch = engine.init(), engine.collate(DATUMS)
    step = jax.jit(engine.forward_backward, compiler_options=engine.compiler_options)

    found = list(equations(step.trace(state, batch).jaxpr.jaxpr))
    assert any(x.primitive.name == "device_put" and jax.memory.Space.Host in x.params["devices"] for x in found)
    tiles = -(-TOKENS // mesh.get("context", 1) // TILE)
    assert any(x.primitive.name == "scan" and x.params["length"] == tiles for x in found) == (recompute == "full")

    gradients, _ = by_apply(model, engine.weights(state), DATUMS)
    assert_matches(engine.gradients(step(state, batch)[0]), gradients)


@pytest.mark.parametrize(
    ("tokens", "size"), [(16384, 16384), (16385, 5504), (131072, 8192), (350_000, 8192), (20_000, 6784)]
)
def test_tiles_are_equal_and_suit_the_fused_kernels(tokens, size):
    assert tile_size(tokens, 8192) == size


def test_padding_a_tile_adds_no_gradient_where_zeros_would_be_invalid():
    x = jnp.arange(1.0, 8.0)[:, None]
    gradients = jax.grad(lambda x, scale: by_tiles(lambda rows: scale * jnp.log(rows), 3, x).sum(), (0, 1))(x, 2.0)
    chex.assert_trees_all_close(gradients, (2 / x, np.log(5040.0)), rtol=1e-6)


@pytest.mark.quick
def test_an_offloaded_optimizer_stays_on_the_host_and_steps_as_optax_does(model, tmp_path):
    adamw = optax.inject_hyperparams(optax.adamw)(0.01, eps=1e-3)
    settings = {"microbatch_tokens": TOKENS, "max_grad_norm": None}
    engine = make_engine(model, adamw, {"data": 2}, offload="optimizer", **settings)
    state = engine.init()
    weights = engine.weights(state)
    moments = adamw.init(weights)
    for step in (engine.optim_step, jax.jit(engine.optim_step)):
        state, _ = engine.forward_backward(state, DATUMS)
        updates, moments = jax.jit(adamw.update)(engine.gradients(state), moments, weights)
        weights = {name: x + np.asarray(updates[name]) for name, x in weights.items()}
        state, _ = step(state)
        assert_matches(engine.weights(state), weights)
        assert kinds((state.params, state.opt_state)) == {(True, "pinned_host"), (False, "device")}
        assert kinds((state.compute, state.accumulator.gradients)) == {(True, "device"), (False, "device")}

    state, _ = engine.forward_backward(state, DATUMS)
    kept = jax.tree.map(np.array, (state.params, state.opt_state))
    jengine.save_checkpoint(tmp_path / "saved", engine, state)
    for other in (make_engine(model, adamw, **settings), engine):
        loaded = jengine.load_checkpoint(tmp_path / "saved", other)
        chex.assert_trees_all_equal(jax.tree.map(np.array, (loaded.params, loaded.opt_state)), kept)
        assert ((True, "pinned_host") in kinds(loaded.params)) == (other is engine)

    state, result = engine.optim_step(loaded, learning_rate=jnp.float32(np.nan))
    assert result.skip_reason == jengine.SkipReason.NON_FINITE
    chex.assert_trees_all_equal(jax.tree.map(np.array, (state.params, state.opt_state)), kept)


@pytest.mark.parametrize(
    ("offload", "mesh", "message"),
    [
        ("optimiser", {}, "did you mean 'optimizer'"),
        (True, {}, "expected 'optimizer', 'activations' or a list of both, got True"),
        (BOTH, {"pipeline": 2}, "a pipeline keeps its activations on the device"),
    ],
)
def test_an_offload_that_cannot_work_is_refused(model, offload, mesh, message):
    with pytest.raises(jengine.ConfigError, match=message):
        make_engine(model, mesh=mesh, offload=offload)


def test_bfloat16_moments_decay_as_float32_ones_do():
    """Each step takes 0.1% off the second moment, which is less than half of bfloat16's spacing."""
    params = {"matrix": np.float32(np.random.default_rng(0).normal(size=(8, 8))), "vector": np.ones(8, np.float32)}
    optimizer = jengine.bfloat16_moments(optax.scale_by_adam(b2=0.999))

    def step(number, state):
        return optimizer.update(jax.tree.map(lambda x: x * (number == 0), params), state)[1]

    moment = jax.lax.fori_loop(0, 1001, step, optimizer.init(params)).inner_state.nu
    assert (moment["matrix"].dtype, moment["vector"].dtype) == (jnp.bfloat16, jnp.float32)
    # Rounded to nearest, it would be e = 2.7 times this. The noise of 1,000 roundings has a deviation of 7%.
    ratios = np.float32(moment["matrix"]) / (0.001 * params["matrix"] ** 2 * 0.999**1000)
    assert ratios.min() > 0.75 and ratios.max() < 1.25


def test_bfloat16_moments_keep_what_is_not_finite():
    gradient = np.array([[0x7FFFFFFF, 0x7F800000, 0xFF800000]], np.uint32).view(np.float32)
    keeps = optax.GradientTransformation(jnp.zeros_like, lambda updates, *_: (updates, updates))
    optimizer = jengine.bfloat16_moments(keeps)
    state = optimizer.update(gradient, optimizer.init(gradient))[1]
    np.testing.assert_array_equal(np.float32(state.inner_state), [[np.nan, np.inf, -np.inf]])


@pytest.mark.parametrize(
    ("optimizer", "skipped"),
    [(optax.adam(0.01, eps=0.0), True), (optax.rmsprop(0.01, centered=True, bias_correction=True), False)],
    ids=["0 / 0", "a variance"],
)
def test_a_streamed_state_skips_a_first_step_where_optax_would_not_be_finite(model, optimizer, skipped):
    chain, params = Chain(optimizer, model.architecture, None, None), model.preset
    gradients = {name: np.full(x.shape, x.ndim == 1, np.float32) for name, x in params.items()}
    given = {"loss": 1.0, "weight_sum": jnp.ones(()), "statistics": {}, "maxima": {}, "fault": 0, "overrides": {}}

    @jax.jit
    def reason(params, gradients):
        return chain.update(
            params, chain.init(params), gradients, **given, settings=chain.settings, streamed=True
        ).skip_reason

    assert bool(reason(params, gradients)) == skipped


def test_an_mlp_with_its_own_call_keeps_its_losses_and_sees_every_token():
    class Penalised(GatedMLP):
        def __call__(self, x, context):
            return LayerOutput(super().__call__(x, None).hidden, losses={"rows": jnp.float32(len(x))})

    sizes = types.SimpleNamespace(width=32, eps=1e-6, norm_offset=0.0, residual_scale=1.0)
    layer = Blueprint.of(DecoderLayer(sizes, lambda x, _: x, Penalised(32, 45, bias=False, std=0.1)))
    bound = layer.bind({path: jnp.ones(spec.shape) for path, spec in layer.tensors})
    context = Context(None, None, jnp.float32, None, None, tile=TILE)
    assert jax.jit(lambda x: bound(x, context).losses)(jnp.ones((TOKENS, 32))) == {"rows": TOKENS}
