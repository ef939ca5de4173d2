"""What newer models need of the contract: shared tensors, attention sinks, a recurrence, carried values, decoding."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import save_file

import jengine
from jengine.batching.batch import Tokens
from jengine.cards import H100
from jengine.io.tensors import SafetensorsSource
from jengine.kernels.attention import BLOCKWISE_CPU, CUDNN, CUDNN_ON_HOPPER, HOPPER_WIDE, attention_on
from jengine.model import AttentionSpec, Blueprint, Encoded, LayerOutput, Part, Recurrence, buffer, derived, parameter
from jengine.parallel.context import ContextSplit
from jengine.testing import by_apply
from jengine.transforms.lora import with_adapters
from jengine_models.layers.basic import Linear
from support import VOCAB, assert_matches, make_engine, make_mesh, random_datums

TABLE = "model.embed_tokens.weight"
DATUMS = random_datums(0, [5, 1, 40, 23, 9])


def decaying_sum(state, starts, x, decay):
    def one_token(state, token):
        start, x = token
        state = jnp.where(start, 0, decay[:, None] * state) + x
        return state, state

    state, out = jax.lax.scan(one_token, state, (starts, x))
    return out, state


class CarryingEmbedding(nnx.Module):
    """It mixes tokens too, and carries integers."""

    def __init__(self):
        self.weight = parameter(VOCAB, 32)

    def __call__(self, context):
        ids = context.tokens.input_ids
        rows = self.weight[...][ids]
        mixed = context.recur(Recurrence(decaying_sum, (16,)), rows.reshape(-1, 2, 16), jnp.full(2, 0.25))
        carried = {"first": rows, "keys": jnp.zeros((len(rows), 1, 8)), "ids": ids}
        return LayerOutput(mixed.reshape(rows.shape), carried=carried)


class Recurrent(nnx.Module):
    """Three heads, which two shards do not divide. It reads the embedding's table, and makes keys for a later layer."""

    def __init__(self):
        self.table = parameter(VOCAB, 32, float32=True)
        self.decay = parameter(3, mean=0.6, std=0.1)

    def __call__(self, x, context):
        x = x + 0.5 * self.table[...][context.carried["ids"]]
        mixed = context.recur(Recurrence(decaying_sum, (8,)), x[:, :24].reshape(-1, 3, 8), self.decay[...])
        return LayerOutput(x.at[:, 8:].add(0.3 * mixed.reshape(-1, 24)), carried={"keys": mixed[:, :1]})


class WithSinks(nnx.Module):
    def __init__(self):
        self.sinks = parameter(4, std=1.0)
        self.spec = AttentionSpec(4, 1, 8, scale=0.2, window=12)

    def __call__(self, x, context):
        keys, values = context.carried["keys"], context.carried["first"][:, None, :8]
        out, logsumexp = context.attend_with_logsumexp(x.reshape(-1, 4, 8), keys, values, self.spec)
        return LayerOutput(x + (out * jax.nn.sigmoid(logsumexp - self.sinks[...][None])[..., None]).reshape(x.shape))


@pytest.fixture(scope="module")
def hybrid(model):
    layer = model.architecture.layers[0]
    recurrent = Part(Blueprint.of(Recurrent()), {"table": TABLE, "decay": "decay"})
    architecture = dataclasses.replace(
        model.architecture,
        embed=Part(Blueprint.of(CarryingEmbedding()), {"weight": TABLE}),
        layers=[layer, recurrent, layer, Part.under("last", Blueprint.of(WithSinks()))],
    )
    own = {"decay": np.float32([0.5, 0.7, 0.9]), "last.sinks": np.float32([-1, 0, 1, 2])}
    weights = {name: x for name, x in (model.preset | own).items() if name in architecture.tensors}
    return dataclasses.replace(model, architecture=architecture, preset=weights)


@pytest.fixture(scope="module")
def expected(hybrid):
    return by_apply(hybrid, hybrid.preset, DATUMS)


@pytest.fixture(scope="module")
def alone(hybrid):
    return make_engine(hybrid, optax.sgd(1.0), microbatch_tokens=48, max_grad_norm=None, donate=False)


def test_a_shared_tensor_gets_every_uses_gradient_through_a_save_and_a_step(hybrid, alone, expected, tmp_path):
    state, _ = alone.forward_backward(alone.init(), DATUMS[:3])
    jengine.save_checkpoint(tmp_path, alone, state)
    state, _ = alone.forward_backward(jengine.load_checkpoint(tmp_path, alone), DATUMS[3:])
    assert_matches(alone.gradients(state), expected[0])
    after = alone.weights(alone.optim_step(state)[0])
    assert_matches(after, {name: x - expected[0][name] for name, x in hybrid.preset.items()})


@pytest.mark.parametrize(
    ("mesh", "settings"),
    [
        ({"data": 2, "context": 2}, {"context_strategy": "all_to_all", "packing": False}),
        pytest.param(
            {"pipeline": 2, "context": 2},
            {"context_strategy": "all_gather", "pipeline_chunks": 2, "recompute": "full"},
            marks=pytest.mark.meshes,
        ),
    ],
)
def test_every_seam_gives_the_same_gradient_on_a_mesh(hybrid, expected, mesh, settings):
    engine = make_engine(hybrid, mesh=mesh, microbatch_tokens=48, **settings)
    state, result = engine.forward_backward(engine.init(), DATUMS)
    assert_matches({f"Datum {n}": x["logprobs"] for n, x in enumerate(result.outputs)}, expected[1])
    assert_matches(engine.gradients(state), expected[0])


def test_the_sampler_caches_a_recurrence_and_sinks(hybrid, alone):
    prompts = [np.arange(1, 41), np.arange(50, 53)]
    completions = jengine.sample(alone, state := alone.init(), prompts, max_tokens=5, stop_tokens=[])
    datums = [jengine.Datum.from_tokens([*ids, *one.tokens]) for ids, one in zip(prompts, completions, strict=True)]
    scored = alone.forward_backward(state, datums)[1].outputs
    assert_matches(
        {n: x.logprobs for n, x in enumerate(completions)}, {n: x["logprobs"][-5:] for n, x in enumerate(scored)}, 1e-4
    )


def test_a_sink_is_one_more_score_in_the_softmax():
    q, k, v = np.random.default_rng(0).normal(size=(3, 70, 1, 8)).astype(np.float32)
    owner = np.arange(70) >= 69  # The last token sees only itself.
    visible = np.tril(owner[:, None] == owner[None])

    def by_logsumexp(q, k, v):
        mixer, spec = ContextSplit(BLOCKWISE_CPU, 1, "all_to_all"), AttentionSpec(1, 1, 8, 0.5)
        tokens = dataclasses.replace(Tokens.of_sample(owner), segments=jnp.array([[69, 1]]))
        out, logsumexp = mixer.attend(q, k, v, tokens, spec, logsumexp=True)
        return jnp.sin(out * jax.nn.sigmoid(logsumexp - 0.7)[..., None]).sum()

    def by_hand(q, k, v):
        scores = jnp.where(visible, 0.5 * q[:, 0] @ k[:, 0].T, -jnp.inf)
        shares = jax.nn.softmax(jnp.concatenate([scores, jnp.full((70, 1), 0.7)], axis=1))
        return jnp.sin(shares[:, :70] @ v[:, 0]).sum()

    found, wanted = (jax.jit(jax.grad(f, argnums=(0, 1, 2)))(q, k, v) for f in (by_logsumexp, by_hand))
    assert_matches(dict(enumerate(map(np.asarray, found))), dict(enumerate(map(np.asarray, wanted))))


def test_each_head_size_gets_its_own_kernel():
    kernels = {256: CUDNN, 512: BLOCKWISE_CPU}
    specs = [AttentionSpec(4, 2, head_dim) for head_dim in (256, 512, 256)]
    split = ContextSplit.choose(kernels.get, specs, make_mesh(), "auto")
    assert (split.kernel, split.narrower, split.slot_counts) == (BLOCKWISE_CPU, ((256, CUDNN),), CUDNN.slot_counts)


@pytest.mark.parametrize(
    ("settings", "strategy", "expected"),
    [
        ({}, "auto", CUDNN_ON_HOPPER),
        ({"window": 1024}, "auto", HOPPER_WIDE),
        ({"two_way_images": True}, "auto", HOPPER_WIDE),
        ({}, "all_gather", HOPPER_WIDE),
    ],
)
def test_on_an_h100_cudnn_takes_heads_of_256_only_if_all_are_plainly_causal(settings, strategy, expected):
    specs = [AttentionSpec(4, 2, 256), AttentionSpec(4, 2, 256, **settings)]
    kernel_for = functools.partial(attention_on, H100)
    assert ContextSplit.choose(kernel_for, specs, make_mesh(context=2), strategy).kernel is expected


def test_any_log_sum_exp_beside_cudnn_is_said_to_be_slow(caplog):
    split, x = ContextSplit(CUDNN, 1, "all_to_all"), jnp.zeros((8, 2, 8))
    spec, tokens = AttentionSpec(2, 2, 8), Tokens.of_sample(np.zeros(8, int))
    jax.eval_shape(lambda: split.attend(x, x, x, tokens, spec, logsumexp=True))
    assert "slow blockwise kernel, because cuDNN has no log-sum-exp but that of sinks" in caplog.text


class CarriesTheUnknown(nnx.Module):
    def __call__(self, x, context):
        return LayerOutput(x, carried={"keys": x})


class HoldsABuffer(nnx.Module):
    def __init__(self):
        self.table = buffer(VOCAB, 32)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (CarriesTheUnknown, r"carries 'keys' as float32\[.*\], and the embedding starts it as nothing"),
        (HoldsABuffer, f"share the tensor '{TABLE}', and give its role as"),
    ],
)
def test_parts_that_disagree_are_refused_at_start_up(model, layer, message):
    blueprint = Blueprint.of(layer())
    layers = [Part(blueprint, {path: TABLE for path, _ in blueprint.tensors})]
    with pytest.raises(jengine.ConfigError, match=message):
        make_engine(dataclasses.replace(model, architecture=dataclasses.replace(model.architecture, layers=layers)))


def test_lora_shares_a_shared_layers_adapter_and_leaves_a_tensor_that_is_also_looked_up(model):
    reads_table = Part(Blueprint.of(Linear(32, VOCAB, bias=False, std=0.0)), {"weight": TABLE})
    layer = model.architecture.layers[0]
    adapted = with_adapters(model.architecture.replace(layers=[layer, layer, reads_table]), jengine.Lora(rank=2))
    assert adapted.layers[0].names == adapted.layers[1].names
    assert len(adapted.tuning.adapters) == 7 and TABLE not in adapted.tuning.adapters


class KeepsAPeak(nnx.Module):
    def __init__(self):
        self.peak = derived(1)


def test_an_import_does_not_look_for_a_derived_tensor(model, tmp_path):
    save_file(dict(model.preset), tmp_path / "model.safetensors")
    layers = [*model.architecture.layers, Part.under("own", Blueprint.of(KeepsAPeak()))]
    assert (
        SafetensorsSource(tmp_path, model.architecture.replace(layers=layers)).spellings.keys() == model.preset.keys()
    )


def test_an_import_decodes_a_tensor_from_its_pieces(model, tmp_path):
    name, integers = "model.layers.1.mlp.up_proj.weight", np.arange(45 * 32).reshape(45, 32) % 100
    stored = {key: x for key, x in model.preset.items() if key != name}
    stored |= {f"{name}_packed": integers.astype(np.int8), f"{name}_scale": np.full((45, 1), 0.25, np.float32)}
    save_file(stored, tmp_path / "model.safetensors")

    def encoded(shapes):
        packed = (key.removesuffix("_packed") for key in shapes if key.endswith("_packed"))
        return {key: Encoded(shapes[f"{key}_packed"], (f"{key}_packed", f"{key}_scale"), np.multiply) for key in packed}

    architecture = model.architecture.replace(encoded=encoded)
    found = SafetensorsSource(tmp_path, architecture).read(name, (slice(3, 9),))
    np.testing.assert_array_equal(found, np.float32(integers[3:9] / 4), strict=True)

    del stored[f"{name}_scale"]
    save_file(stored, tmp_path / "model.safetensors")
    with pytest.raises(jengine.ConfigError, match=f"lacks tensor.* '{name}_scale', to decode '{name}'"):
        SafetensorsSource(tmp_path, architecture)
