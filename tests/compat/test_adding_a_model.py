"""What the release's `docs/adding-a-model.md` shows or names, used as a family in another package would use it."""

import dataclasses
import importlib
import json
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import transformers
from flax import nnx
from safetensors.numpy import save_file

import jengine
from compat.released import my_family
from jengine.encoder import Flow, Patches
from jengine.fp8.layer import scaling_of
from jengine.lora import adapter_of
from jengine.model import Architecture, Blueprint, Family, LayerOutput, Part, buffer, derived, parameter
from jengine.recipes.config.schema import OptimizerConfig
from jengine.recipes.optimizer import make_optimizer
from jengine.testing import assert_matches
from jengine_models.layers.attention import SelfAttention
from jengine_models.layers.basic import Linear, RMSNorm
from jengine_models.layers.config import DECODER_DEFAULTS, DecoderConfig, count, factor, flag, require_fixed

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
SIZES |= {"vocab_size": 100, "num_hidden_layers": 2}
SLIDING = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}


@pytest.fixture
def register(tmp_path, monkeypatch):
    """Gives a family to jengine as pip would, and writes a config of its type into `tmp_path`."""

    def register(model_type, family):
        about = tmp_path / "site/outside-1.0.dist-info"
        about.mkdir(parents=True)
        (about / "METADATA").write_text("Name: outside\nVersion: 1.0\n")
        (about / "entry_points.txt").write_text(f"[jengine.models]\n{model_type} = outside:FAMILY\n")
        monkeypatch.syspath_prepend(about.parent)
        monkeypatch.setitem(sys.modules, "outside", types.SimpleNamespace(FAMILY=family))
        (tmp_path / "config.json").write_text(json.dumps(SIZES | {"model_type": model_type}))

    return register


def with_fields(**fields):
    """The page's family, with other values in some fields of its Architecture."""
    return Family(my_family.DEFAULTS, lambda config: dataclasses.replace(my_family.build(config), **fields))


def test_the_pages_family_matches_transformers(register, tmp_path):
    register("ministral", my_family.FAMILY)
    torch.manual_seed(0)
    theirs = transformers.AutoModelForCausalLM.from_config(transformers.MinistralConfig(**SIZES, **SLIDING)).eval()
    for tensor in theirs.parameters():
        tensor.data += 0.2 * torch.randn_like(tensor)
    theirs.save_pretrained(tmp_path)
    ids = torch.randint(100, (41,))
    logprobs = theirs(ids[None, :-1]).logits[0].log_softmax(-1)[range(40), ids[1:]]
    (-logprobs.mean()).backward()

    engine = jengine.Engine(jengine.load_model(tmp_path))
    state, result = engine.forward_backward(engine.init(), [jengine.Datum.from_tokens(ids.numpy())])
    assert_matches(result.outputs[0], {"logprobs": logprobs.detach().numpy()}, 1e-4)
    assert_matches(engine.gradients(state), {name: x.grad.numpy() for name, x in theirs.named_parameters()}, 1e-4)


def test_the_config_is_read_and_checked():
    config = my_family.DEFAULTS | SIZES | SLIDING
    sizes = DecoderConfig.read(config, sliding=True)
    assert (sizes.width, sizes.mlp_width, sizes.depth) == (32, 48, 2)
    assert (sizes.heads, sizes.kv_heads, sizes.head_width) == (4, 2, 8)
    assert (sizes.eps, sizes.std, tuple(sizes.windows)) == (1e-6, 0.02, (20, None))
    assert isinstance(my_family.build(config), Architecture)

    llama = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "rope_theta": 10000}
    llama |= {"tie_word_embeddings": False} | dict.fromkeys(["head_dim", "rope_scaling", "layer_types", "pad_token_id"])
    assert {key: DECODER_DEFAULTS[key] for key in llama} == llama
    fixed = {"hidden_act", "attention_dropout", "use_sliding_window", "partial_rotary_factor", "rope_interleaved"}
    assert DECODER_DEFAULTS.keys() >= fixed | {"is_causal"}

    for read, value in ((count, 3), (factor, 0.5), (flag, True)):
        assert read({"key": value}, "key") == value
        with pytest.raises(jengine.ConfigError):
            read({"key": None}, "key")
    require_fixed({"key": 1}, {"key": 1})
    with pytest.raises(jengine.ConfigError):
        require_fixed({"key": 2}, {"key": 1})


def test_the_shared_layers_take_their_arguments():
    sizes = DecoderConfig.read(my_family.DEFAULTS | SIZES)
    attention = SelfAttention(sizes, qkv_bias=True, out_bias=True, qk_norm=True, scale=0.5, window=3)
    assert attention.o_proj.bias is not None and attention.q_norm is not None
    assert Linear(4, 6, bias=False, std=0.1).weight.shape == (6, 4)
    assert RMSNorm(4, 1e-6).weight.shape == (4,)
    for name in ("moe", "latent_attention", "vision"):
        importlib.import_module(f"jengine_models.layers.{name}")


def test_attention_reads_its_window_and_scale_from_its_attributes():
    attention = SelfAttention(DecoderConfig.read(my_family.DEFAULTS | SIZES), qkv_bias=False, out_bias=False)
    assert (attention.head_width, attention.scale, attention.window) == (8, 8**-0.5, None)
    attention.scale, attention.window = 0.5, 3
    assert (attention.spec.scale, attention.spec.window) == (0.5, 3)


def test_the_sizes_keep_their_names():
    built = my_family.build(my_family.DEFAULTS | SIZES)
    assert (built.attention_heads, built.attention_width, built.experts_a_token) == ((4, 2), 8, 0)
    assert dataclasses.replace(built, experts_a_token=2).experts_a_token == 2


def test_muon_halves_experts_whose_axes_have_no_names():
    experts = nnx.Module()
    experts.gate_up_proj = parameter(4, 24, 16, by_expert=True)
    layers = [Part.under("experts", Blueprint.of(experts))]
    architecture = dataclasses.replace(my_family.build(my_family.DEFAULTS | SIZES), layers=layers)
    shapes = {name: jax.ShapeDtypeStruct(spec.shape, jnp.float32) for name, spec in architecture.tensors.items()}
    state = jax.eval_shape(make_optimizer(OptimizerConfig(name="muon"), 1, architecture).init, shapes)
    assert [x.shape for x in jax.tree.leaves(state) if x.ndim > 2] == [(4, 2, 12, 16)]  # As its checkpoints hold it.


class Halving(nnx.Module):
    def __call__(self, flow: Flow, patches: Patches):
        hidden, additions = flow
        return Flow(hidden / 2, additions)


def test_an_encoder_and_its_media_can_join_an_architecture(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    vision |= {"image_size": 8, "patch_size": 4}
    config = {"model_type": "idefics3", "text_config": SIZES, "vision_config": vision, "image_token_id": 99}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = jengine.load_model(tmp_path, pretrained=False)
    seeing = model.architecture
    text = my_family.build(my_family.DEFAULTS | SIZES)
    joined = dataclasses.replace(text, encoder=seeing.encoder, media=seeing.media)
    assert text.media is None and not text.encoder
    assert joined.media is seeing.media is not None
    assert [type(part) for part in joined.encoder] == [Part] * 3

    # A last part that halves the features is the same as half of the projector's weight.
    engine = jengine.Engine(model)
    weights = engine.weights(engine.init())
    inputs = {"input_ids": [1, 99, 2], "pixel_values": np.random.default_rng(0).normal(size=(1, 3, 8, 8))}
    longer = dataclasses.replace(seeing, encoder=[*seeing.encoder, Part(Blueprint.of(Halving()), {})])
    projector = "model.connector.modality_projection.proj.weight"
    found = jengine.apply(dataclasses.replace(model, architecture=longer), weights, **inputs)
    expected = jengine.apply(model, weights | {projector: weights[projector] / 2}, **inputs)
    assert_matches({"logits": found}, {"logits": expected})


@jax.custom_vjp
def observe(x, peak):
    """The backward pass returns 5 for `peak`."""
    return x


observe.defvjp(lambda x, peak: (x, None), lambda _, dx: (dx, jnp.full(1, 5.0)))


class Probe(nnx.Module):
    """Reports what it is told, in figures that can be worked out by hand."""

    def __init__(self):
        self.gain = parameter(1, std=0.1)
        self.seen = buffer(1)
        self.peak = derived(1, observed=True)

    def __call__(self, x, context):
        tokens = context.tokens
        real = tokens.datum >= 0
        positions = jnp.broadcast_to(tokens.positions[:, None, None], (len(x), 2, 8)).astype(x.dtype)
        # With scores of 0, attention gives the mean position in the window.
        attended = context.attend(q=jnp.zeros((len(x), 4, 8)), k=positions, v=positions, scale=1.0, window=2)
        statistics = {
            "tokens": jengine.Statistic(real.sum()),
            "longest": jengine.Statistic(context.total(real.astype(jnp.float32), "datum").max(), "max"),
            "attended": jengine.Statistic(jnp.where(real, attended[:, 0, 0], 0).sum()),
            "marks": jengine.Statistic(jnp.maximum(tokens.layer_inputs.get("marks", -1), 0).sum()),
            "peak": jengine.Statistic(self.peak[0], "max"),
        }
        losses = {"penalty": tokens.weights.sum() * self.gain[0] ** 2}
        return LayerOutput(observe(x, self.peak[...]), losses=losses, statistics=statistics)


def probe_link(updates, state, params, *, statistics, maxima, **_):
    return updates | {"probe.seen": statistics["tokens"].value.astype(jnp.float32), "peak": maxima["peak"]}, state


def probe_info(statistics):
    return jengine.BatchForwardInfo({f"probe_{name}": x.value[0] for name, x in statistics.items()})


def test_a_layer_of_ones_own_has_all_that_the_page_offers(register, tmp_path):
    family = with_fields(
        layers=[Part(Blueprint.of(Probe()), {"gain": "probe.gain", "seen": "probe.seen", "peak": "peak"})],
        links={"probe": optax.GradientTransformationExtraArgs(lambda _: (), probe_link)},
        post_batch_info=jax.tree_util.Partial(probe_info),
        derive=lambda mesh, dtype, read: {"peak": np.asarray(read("probe.gain")) - 1},
        layer_inputs={"marks": lambda marks: marks[:, None]},
        attends_only=False,
    )
    register("probe", family)
    datums = [jengine.Datum.from_tokens(range(length + 1)) for length in (3, 4)]
    datums[0].model_inputs["marks"] = np.array([10, 20, 30])

    engine = jengine.Engine(jengine.load_model(tmp_path, pretrained=False), optax.sgd(0.0))
    state = engine.init()
    [gain] = engine.weights(state)["probe.gain"]
    state, result = engine.forward_backward(state, datums)
    expected = {"penalty": gain**2, "probe_tokens": 7, "probe_longest": 4, "probe_marks": 60, "probe_peak": gain - 1}
    expected["probe_attended"] = (0 + 0.5 + 1.5) + (0 + 0.5 + 1.5 + 2.5)
    assert {name: float(result.info[name]) for name in expected} == pytest.approx(expected)
    assert engine.gradients(state)["probe.gain"] == pytest.approx([2 * gain])

    state, _ = engine.optim_step(state)
    assert engine.weights(state)["probe.seen"] == [7]
    state, result = engine.forward_backward(state, datums)
    assert result.info["probe_peak"] == 5
    with pytest.raises(jengine.ConfigError):
        jengine.sample(engine, state, [[1, 2]])


class OwnLinear(nnx.Module):
    """Reports how far its product is from the exact one."""

    def __init__(self):
        self.weight = parameter(32, 32, std=0.1, adaptable=True, scalable=True)

    def __call__(self, x, context):
        adapter = adapter_of(self, "weight")
        scaling = scaling_of(self, "weight")

        def multiply(x, weight):
            return x @ weight.T if scaling is None else scaling.linear(scaling.round(x), x, weight)

        y = multiply(x, self.weight[...]) if adapter is None else adapter.linear(x, self.weight[...], multiply)
        exact = x @ self.weight[...].T
        error = jnp.linalg.norm(y - exact) / jnp.linalg.norm(exact)
        return LayerOutput(y, statistics={"error": jengine.Statistic(error, "max")})


def test_lora_and_fp8_reach_a_linear_of_ones_own(register, tmp_path):
    register("own_linear", with_fields(layers=[Part(Blueprint.of(OwnLinear()), {"weight": "own.weight"})]))
    engine = jengine.Engine(jengine.load_model(tmp_path, pretrained=False, lora=jengine.Lora(rank=2), fp8="current"))
    state, result = engine.forward_backward(engine.init(), [jengine.Datum.from_tokens(range(16))])
    assert engine.gradients(state)["own.lora_B.weight"].any()
    # A new adapter adds nothing, and e4m3 rounds each factor by up to 1/16.
    assert 0.005 < result.info["error"][0] < 1 / 8


def test_a_checkpoint_may_hold_a_tensor_in_pieces(register, tmp_path):
    def spellings(name, shape):
        return [{name: ()}, {f"{name}.top": (slice(0, 16),), f"{name}.bottom": (slice(16, 32),)}]

    layer = Part(Blueprint.of(OwnLinear()), {"weight": "own.weight"})
    register("pieces", with_fields(layers=[layer], spellings=spellings))
    shapes = {"model.embed_tokens.weight": (100, 32), "lm_head.weight": (100, 32), "model.norm.weight": (32,)}
    shapes |= {"own.weight.top": (16, 32), "own.weight.bottom": (16, 32)}
    rng = np.random.default_rng(0)
    stored = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    save_file(stored, tmp_path / "model.safetensors")
    engine = jengine.Engine(jengine.load_model(tmp_path))
    assert_matches(engine.weights(engine.init()), stored, 0)
