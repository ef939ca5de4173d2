"""The tensor axis. test_combinations.py has it with the other features, and each family's tests have it too."""

import dataclasses
import logging
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import Mesh

import jengine
from jengine.model import LayerOutput, parameter
from jengine.planning.run import Run
from jengine.planning.traffic import traffic
from jengine.testing import by_apply
from jengine_models.layers.attention import SelfAttention
from jengine_models.layers.basic import MLP, GatedMLP, Linear
from jengine_models.layers.config import DecoderConfig
from jengine_models.layers.decoder import decoder
from jengine_models.llama import DEFAULTS
from resharding import write_model
from support import DEEPSEEK, TINY, assert_matches, equations, make_engine, random_datums, write_config

DATUMS = random_datums(0, [30, 1, 7, 13, 22])
# Six query heads share three key heads, so on two shards one key head serves both.
BIASED = TINY | {"model_type": "llama", "intermediate_size": 48, "attention_bias": True, "mlp_bias": True}
UNEVEN = BIASED | {"num_attention_heads": 6, "num_key_value_heads": 3, "num_hidden_layers": 1}


def with_noise(model):
    """Biases and adapters start at 0, which would hide one that is added on every shard."""
    rng, specs = np.random.default_rng(0), model.architecture.tensors
    preset = {name: np.float32(rng.normal(spec.mean, spec.std or 0.1, spec.shape)) for name, spec in specs.items()}
    return dataclasses.replace(model, preset=preset)


def assert_matches_apply(model, mesh, **settings):
    engine = make_engine(model, mesh=mesh, microbatch_tokens=48, **settings)
    state = engine.init()
    gradients, logprobs = by_apply(model, engine.weights(state), DATUMS)
    state, result = engine.forward_backward(state, DATUMS)
    assert_matches(engine.gradients(state), gradients)
    assert_matches({f"Datum {n}": x["logprobs"] for n, x in enumerate(result.outputs)}, logprobs)
    return engine, state


@pytest.mark.parametrize(
    "shards", [pytest.param(2, marks=pytest.mark.quick), pytest.param(6, marks=pytest.mark.meshes)], ids=str
)
def test_key_heads_that_the_shards_do_not_divide_and_biases_match_apply(tmp_path, shards):
    model = with_noise(jengine.load_model(write_config(tmp_path, UNEVEN), pretrained=False))
    assert_matches_apply(model, {"tensor": shards})


@pytest.mark.meshes
def test_a_quantised_base_matches_apply_in_tiles_with_offload_and_samples_as_it_scores(tmp_path, monkeypatch):
    monkeypatch.setattr("jengine.step.platform.default_sizes", lambda _: jengine.step.platform.Sizes(256, (128,), 8))
    folder = write_model(tmp_path, BIASED | {"num_hidden_layers": 1})
    model = jengine.load_model(folder, lora=jengine.Lora(2), quantize="int8")
    adapters = {name: x for name, x in with_noise(model).preset.items() if name in model.architecture.adapter_tensors}
    model = dataclasses.replace(model, preset=adapters)
    engine, state = assert_matches_apply(model, {"tensor": 2, "data": 2}, recompute="full", offload="activations")
    (completion,) = jengine.sample(engine, state, [[3, 1, 4]], max_tokens=4, stop_tokens=[])
    _, scored = by_apply(model, engine.weights(state), [jengine.Datum.from_tokens([3, 1, 4, *completion.tokens])])
    assert_matches({"logprobs": completion.logprobs}, {"logprobs": scored["Datum 0"][2:]}, 1e-4)


class MixesColumns(GatedMLP):
    def transform(self, x):
        return self.down_proj(jax.nn.softmax(self.gate_proj(x)) * self.up_proj(x))


class OwnBlock(MLP):
    """Every shard applies the gain, and only one the output's bias. The names of their axes do not tell them apart."""

    tensor_axes = GatedMLP.tensor_axes

    def __init__(self, width):
        self.gain = parameter(width, axes=("embed",))
        self.up_proj = Linear(width, 48, bias=True, std=0.1, axes=("mlp", None))
        self.down_proj = Linear(48, width, bias=True, std=0.1, axes=(None, "mlp"))

    def transform(self, x):
        return self.down_proj(jnp.tanh(self.up_proj(x * self.gain[...][None])))


class Unruly(nnx.Module):
    """Each of its first three blocks would be wrong on a shard's part of the weights."""

    def __init__(self, sizes):
        self.attention = SelfAttention(sizes, qkv_bias=False, out_bias=False)
        self.direct = GatedMLP(sizes.width, 48, bias=False, std=sizes.std)
        self.mixing = MixesColumns(sizes.width, 48, bias=False, std=sizes.std)
        self.own = OwnBlock(sizes.width)

    def __call__(self, x, context):
        x = x + self.own(x, context).hidden
        turned = dataclasses.replace(context, positional=jax.tree.map(jnp.tanh, context.positional))
        return LayerOutput(x + self.attention(x, turned) + self.direct.transform(x) + self.mixing(x, context).hidden)


def test_a_layer_that_uses_blocks_in_its_own_way_gets_whole_weights(tmp_path):
    model = jengine.load_model(write_config(tmp_path, BIASED), pretrained=False)
    sizes = DecoderConfig.read(DEFAULTS | model.config)
    architecture = decoder(sizes, [Unruly(sizes)], model.architecture.positional)
    assert_matches_apply(with_noise(dataclasses.replace(model, architecture=architecture)), {"tensor": 2})


@pytest.mark.parametrize(("recompute", "gathers", "scatters"), [("none", 4, 4), ("selective", 6, 4), ("full", 6, 5)])
def test_a_layer_sends_only_hidden_states(tmp_path, caplog, recompute, gathers, scatters):
    """Each block gathers and scatters once a pass. A second forward pass needs the MLP's result no more."""
    folder = write_config(tmp_path, BIASED | {"num_hidden_layers": 1})
    with caplog.at_level(logging.INFO, "jengine"):
        model = jengine.load_model(folder, pretrained=False)
        engine = make_engine(model, mesh={"tensor": 2}, recompute=recompute, microbatch_tokens=128)
    assert "the tensor axis splits 96% of the layers' weights" in caplog.text
    batch = engine.collate(random_datums(0, [128]))
    step = jax.make_jaxpr(lambda state: engine.forward_backward(state, batch, outputs=False))
    traced = step(engine._programs.abstract_state).jaxpr
    sent = [(x.primitive.name, x.invars[0].aval.shape) for x in equations(traced) if "axis_size" in x.params]
    table = TINY["vocab_size"] * 32
    of_layer = [(name, shape) for name, shape in sent if math.prod(shape) not in (table, table // 2)]
    assert sorted(of_layer) == [("all_gather", (64, 32))] * gathers + [("reduce_scatter", (128, 32))] * scatters
    planned = traffic(Run(engine.model, {"tensor": 2}, 1, 128, 128, recompute))
    assert (planned["tensor axis"], planned["attention"]) == ((gathers + scatters) * 64 * 32 * 4, 0)


def test_the_prediction_layer_is_split_although_it_changes_the_tokens(tmp_path):
    config = TINY | DEEPSEEK | {"model_type": "deepseek_v3", "num_hidden_layers": 1, "mtp_loss_coef": 0.1}
    engine = make_engine(jengine.load_model(write_config(tmp_path, config), pretrained=False), mesh={"tensor": 2})
    traced = jax.make_jaxpr(engine.forward_backward)(engine._programs.abstract_state, engine.collate(DATUMS)).jaxpr
    gathered = {x.outvars[0].aval.shape for x in equations(traced) if x.primitive.name == "all_gather"}
    shapes = {spec.shape for name, spec in engine.model.architecture.tensors.items() if "kv_b_proj" in name}
    assert len(engine.model.architecture.layers) == 2 and shapes and not shapes & gathered


def test_masters_and_moments_lie_on_the_shard_that_uses_them(model):
    """Otherwise each optimizer step would gather the whole of every matrix that is split by columns."""
    state = make_engine(model, optax.adam(0.1), {"tensor": 2, "data": 2})._programs.abstract_state
    for tensors in (state.params, *(optax.tree.get(state.opt_state, name) for name in ("mu", "nu"))):
        q, o = (tensors[f"model.layers.0.self_attn.{name}_proj.weight"].sharding.spec for name in "qo")
        assert (q, o) == (jax.P(("tensor", "data")), jax.P("data", "tensor"))


def test_a_size_that_does_not_divide_the_heads_is_refused_with_those_that_do(model):
    with pytest.raises(
        jengine.ConfigError, match=r"mesh.tensor: .* 4 attention heads .* 8 shards; on 8 devices, .* \[1, 2, 4\]"
    ):
        make_engine(model, mesh={"tensor": 8})
    with pytest.raises(jengine.ConfigError, match=r"mesh.tensor: expected a positive integer"):
        jengine.make_mesh(tensor=0)


def test_a_mesh_has_the_axis_last_and_only_where_it_is_used(model):
    released = ("replica", "pipeline", "data", "expert", "context")
    assert jengine.make_mesh(tensor=1).axis_names == released
    mesh = jengine.make_mesh(data=2, tensor=-1)
    assert mesh.axis_names == (*released, "tensor") and list(mesh.devices.flat) == jax.devices()
    for names in (released, (*released, "tensor")):
        own = Mesh(np.array(jax.devices()[:1]).reshape([1] * len(names)), names)
        assert jengine.Engine(model, mesh=own).mesh is own
