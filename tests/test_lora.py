"""LoRA against PEFT, and a head of the user's own."""

import json
import logging
import shutil

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import peft
import pytest
import torch
from flax import nnx
from safetensors.numpy import load_file, save_file

import jengine
from jengine import Lora
from jengine.io import vllm
from jengine.recipes.config.load import load_config
from jengine.recipes.setup import load_inputs
from jengine.transforms.lora import Adapter
from support import (
    CHATML,
    DEEPSEEK,
    assert_matches,
    chat,
    logprobs_by_datum,
    make_engine,
    make_mesh,
    one_at_a_time,
    random_datums,
    write_rows,
    write_tokenizer,
)
from transformers_reference import load, save_random_model, score

DATUMS = random_datums(0, [5, 1, 64, 33, 2, 40])
FUSED = ["experts.gate_up_proj", "experts.down_proj"]
ONE_EXPERT = "base_model.model.model.layers.0.mlp.experts.0.up_proj"


def save_random_adapter(base, folder, **settings):
    """By PEFT, with B random too."""
    torch.manual_seed(1)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "init_lora_weights": False} | settings)
    peft.get_peft_model(load(base), config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("base"), "qwen2", num_hidden_layers=3)


@pytest.fixture(scope="module")
def adapter(base, tmp_path_factory):
    return save_random_adapter(base, tmp_path_factory.mktemp("adapter"), target_modules="all-linear", use_rslora=True)


@pytest.fixture(scope="module")
def plain(base, adapter):
    engine = make_engine(jengine.load_model(base, lora=adapter), optax.adamw(0.01), donate=False, microbatch_tokens=64)
    return engine, engine.init()


def assert_moved_by_pefts_gradient(base, start, stepped, datums):
    """`stepped` is the adapter `start` after one step of SGD at a rate of 1."""
    before, after = (load_file(folder / "adapter_model.safetensors") for folder in (start, stepped))
    moved = {name.replace(".weight", ".default.weight"): x - after[name] for name, x in before.items()}
    assert_matches(moved, score(base, datums, adapter=start)[1], 1e-4)


def assert_exports_score_alike(engine, state, folder):
    found = logprobs_by_datum(engine.forward_backward(state, DATUMS)[1].outputs)
    jengine.export_adapter(folder / "adapter", engine, state)
    jengine.export_model(folder / "merged", engine, state)
    assert_matches(found, score(engine.model.folder, DATUMS, backward=False, adapter=folder / "adapter")[0], 1e-4)
    assert_matches(found, score(folder / "merged", DATUMS, backward=False)[0], 1e-4)


def test_an_imported_adapter_its_gradients_and_its_trained_exports_match_peft(base, adapter, plain, tmp_path):
    (engine, start), (logprobs, gradients) = plain, score(base, DATUMS, adapter=adapter)
    state, before = engine.forward_backward(start, DATUMS)
    assert_matches(logprobs_by_datum(before.outputs), logprobs, 1e-4)
    gradients = {name.removeprefix("base_model.model.").replace(".default", ""): x for name, x in gradients.items()}
    assert_matches(engine.gradients(state), gradients, 1e-4)

    state, _ = engine.optim_step(state)
    assert engine.forward(state, DATUMS).loss < before.loss - 0.1
    assert_exports_score_alike(engine, state, tmp_path)
    alone = engine.forward(state, DATUMS, adapter=False)
    assert_matches(logprobs_by_datum(alone.outputs), score(base, DATUMS, backward=False)[0], 1e-4)
    stored, weights = load_file(base / "model.safetensors"), engine.weights(state)
    assert weights.keys() == stored.keys() | gradients.keys()
    chex.assert_trees_all_equal({name: weights[name] for name in stored}, stored)

    for export, folder in ((jengine.export_adapter, "merged"), (jengine.export_model, "adapter")):
        with pytest.raises(jengine.CheckpointError, match="holds a.*export to another folder"):
            export(tmp_path / folder, engine, state)


@pytest.mark.meshes
def test_gradients_match_on_pipeline_context_and_data_and_a_checkpoint_holds_no_base(base, plain, tmp_path):
    engine = make_engine(plain[0].model, optax.adamw(0.01), {"pipeline": 2, "context": 2, "data": 2})
    state, result = engine.forward_backward(engine.init(), DATUMS)
    gradients, _, outputs = one_at_a_time(*plain, DATUMS)
    assert_matches(engine.gradients(state), gradients)
    assert_matches(logprobs_by_datum(result.outputs), logprobs_by_datum(outputs))

    jengine.save_checkpoint(tmp_path, engine, state)
    assert json.loads((tmp_path / "jengine.json").read_text())["contents"]["weights"].keys() == gradients.keys()
    restored = jengine.load_checkpoint(tmp_path, plain[0])
    chex.assert_trees_all_equal(plain[0].weights(restored), engine.weights(state))
    assert_matches(plain[0].gradients(restored), gradients)

    other = save_random_model(tmp_path / "other", "qwen2", num_hidden_layers=3, initializer_range=0.1)
    for folder, alpha, difference in ((other, 12, "base"), (base, 6, "scale")):
        with pytest.raises(jengine.CheckpointError, match=f"lora '{difference}': expected"):
            jengine.load_checkpoint(tmp_path, make_engine(jengine.load_model(folder, lora=Lora(4, alpha))))


@pytest.mark.parametrize(
    ("family", "settings", "targets", "mesh"),
    [
        ("deepseek_v3", DEEPSEEK, ["kv_b_proj", "shared_experts.down_proj", "layers.0.mlp.up_proj"], {"expert": 2}),
        ("granitemoe", {"num_local_experts": 4, "num_hidden_layers": 1, "router_aux_loss_coef": 0.0}, ["q_proj"], {}),
        (
            "qwen3_moe",
            {
                "num_experts": 4,
                "num_experts_per_tok": 2,
                "moe_intermediate_size": 12,
                "num_hidden_layers": 1,
                "router_aux_loss_coef": 0.0,
            },
            ["q_proj", "gate_proj", "up_proj", "down_proj"],
            {},
        ),
    ],
    ids=["deepseek_v3", "granitemoe", "by-name"],
)
def test_adapted_experts_match_peft(tmp_path, caplog, family, settings, targets, mesh):
    caplog.set_level(logging.INFO, "jengine")
    base = save_random_model(tmp_path / "base", family, **settings)
    adapter = save_random_adapter(
        base, tmp_path / "start", target_modules=targets, target_parameters=None if "gate_proj" in targets else FUSED
    )
    engine = make_engine(jengine.load_model(base, lora=adapter), optax.sgd(1.0), mesh, max_grad_norm=None, donate=False)
    state, result = engine.forward_backward(engine.init(), DATUMS)
    logprobs, gradients = score(base, DATUMS, adapter=adapter)
    assert_matches(logprobs_by_datum(result.outputs), logprobs, 1e-4)

    assert_exports_score_alike(engine, engine.optim_step(state)[0], tmp_path)
    before, after = (load_file(folder / "adapter_model.safetensors") for folder in (adapter, tmp_path / "adapter"))
    moved = {name.replace(".weight", ".default.weight"): x - after[name] for name, x in before.items()}
    assert_matches(moved, gradients, 1e-4)
    assert "rank=8, enable_mixed_moe_lora_format=True) and LoRARequest(..., is_3d_lora_weight=True)" in caplog.text


@pytest.mark.parametrize(
    ("config", "advice"),
    [
        ({"r": 16}, "needs LLM(..., enable_lora=True, max_lora_rank=16)"),
        ({"r": 24}, "max_lora_rank=32)"),
        ({"r": 8, "rank_pattern": {"gate_up_proj": 16}, "target_parameters": FUSED}, "max_lora_rank=16, enable_mixed"),
        ({"r": 513}, "no rank above 512"),
        ({"r": 8, "target_parameters": ["experts.up_proj", "experts.down_proj"]}, "serve the merged model"),
    ],
)
def test_vllms_arguments_fit_the_adapter(config, advice):
    """From vLLM 0.35's config/lora.py, lora/peft_helper.py and lora/model_manager.py."""
    assert advice in vllm.how_to_serve(config)


def test_a_random_base_is_held_once_in_the_compute_type_and_is_saved(tiny_folder, tmp_path):
    lora = Lora(rank=2, targets=["q_proj", "layers.1.mlp.down_proj"])
    engine = make_engine(jengine.load_model(tiny_folder, pretrained=False, dtype="bfloat16", lora=lora), optax.adam(1))
    state = engine.init(5)
    weights = engine.weights(state)
    trained = 2 * (2 * (32 + 32) + (45 + 32))
    frozen = sum(x.size for x in weights.values()) - trained
    held = sum(
        x.nbytes for x in jax.tree.leaves((state.params, state.opt_state, state.compute, state.accumulator.gradients))
    )
    assert held == 2 * frozen + (4 + 8 + 2 + 4) * trained + 4  # Adam also counts its steps.
    assert all(x.any() != ("lora_B" in name) for name, x in weights.items())
    jengine.save_checkpoint(tmp_path, engine, state)
    chex.assert_trees_all_equal(engine.weights(jengine.load_checkpoint(tmp_path, engine)), weights)


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        (lambda: Lora(rank=0), "lora.rank: expected a positive integer"),
        (lambda: Lora(rank=10**9), "lora.rank: expected at most 4096"),
        (lambda: Lora(alpha=float("nan")), "lora.alpha: expected a positive number"),
        (lambda: Lora(targets=[]), "at least one name"),
        (lambda: Lora(targets=3), "expected a list of names"),
        (lambda: Lora(targets=["q_proj", "vproj"]), "'vproj' names no linear.*did you mean 'v_proj'"),
        (lambda: Lora(targets="norm"), "'norm' names no linear of the layers, and no table"),
        (lambda: Lora(tokens=[1.5]), "lora.tokens: expected a list of tokens or their ids"),
        (lambda: Lora(tokens=[263]), "lora.tokens: expected ids from 0 to 262, got 263"),
        (lambda: Lora(tokens=[-1]), "lora.tokens: expected ids from 0 to 262, got -1"),
        (lambda: Lora(tokens="<|absent|>"), "is not one token of this model; new_tokens would add it"),
        (lambda: Lora(experts=True), "this model has no experts"),
        (lambda: {"rank": 4}, "expected a jengine.Lora or an adapter's folder"),
    ],
)
def test_bad_settings_are_refused(tiny_folder, lora, message):
    with pytest.raises(jengine.ConfigError, match=message):
        jengine.load_model(tiny_folder, pretrained=False, lora=lora())


def test_an_adapter_that_is_not_plain_lora_of_this_model_is_refused(base, adapter, tmp_path):
    config, tensors = (
        json.loads((adapter / "adapter_config.json").read_text()),
        load_file(adapter / "adapter_model.safetensors"),
    )
    first = min(tensors)
    for changes, held, message in [
        ({"use_dora": True}, tensors, "only plain LoRA is supported, and use_dora is true"),
        ({"init_lora_weights": "pissa"}, tensors, 'init_lora_weights is "pissa"'),
        ({"target_parameters": FUSED[:1]}, tensors, "gate_up_proj, or up_proj, and down_proj together"),
        ({"rank_pattern": {r".*\.gate_up_proj": 8}}, tensors, "only plain LoRA is supported, and rank_pattern"),
        ({"r": 8}, tensors, r"expected the shape \(8, 45\), got \(4, 45\)"),
        ({}, {name: x for name, x in tensors.items() if name != first}, f"lacks tensor.s. '{first}'"),
        ({}, tensors | {"base_model.model.model.norm.weight": tensors[first]}, "has the unused.*model.norm"),
        ({"trainable_token_indices": [3]}, tensors, "lacks tensor.*embed_tokens.token_adapter"),
        ({"trainable_token_indices": ["a"]}, tensors, "trainable_token_indices: expected token ids"),
        ({}, tensors | {first: tensors[first] * np.nan}, f"tensor '{first}' holds NaN"),
        ({}, tensors | {f"{ONE_EXPERT}.lora_A.weight": tensors[first]}, "a module for each expert.*experts.0.up_proj"),
        ({}, {"other": tensors[first]}, "fits no layer of this model"),
    ]:
        (tmp_path / "adapter_config.json").write_text(json.dumps(config | changes))
        save_file(held, tmp_path / "adapter_model.safetensors")
        with pytest.raises(jengine.ConfigError, match=message):
            jengine.load_model(base, lora=tmp_path)


def test_a_run_goes_on_with_an_adapters_own_chat_template(base, adapter, tmp_path):
    own, template = shutil.copytree(adapter, tmp_path / "adapter"), "Own. " + CHATML
    (own / "chat_template.jinja").write_text(template)
    settings = {"model.name": write_tokenizer(shutil.copytree(base, tmp_path / "base")), "model.adapter": str(own)}
    config = load_config(settings | {"data.train": write_rows(tmp_path / "rows.jsonl", [chat("a", "b")])})
    assert load_inputs(config, make_mesh()).renderer.tokenizer.chat_template == template


def test_a_checkpoint_without_lora_is_refused_by_an_engine_with_it(engine, state, plain, tmp_path):
    jengine.save_checkpoint(tmp_path, engine, state)
    with pytest.raises(jengine.CheckpointError, match="only one of them has LoRA; export it"):
        jengine.load_checkpoint(tmp_path, plain[0], weights_only=True)


def test_what_needs_an_adapter_says_so(engine, state, tmp_path):
    with pytest.raises(jengine.ConfigError, match="adapter=False needs a model that was loaded with lora"):
        engine.forward(state, DATUMS, adapter=False)
    with pytest.raises(jengine.ConfigError, match="loaded without lora"):
        jengine.export_adapter(tmp_path, engine, state)


def value_error(output, inputs):
    return jnp.square(output.heads["value"][:, 0] - 1), {"hidden": output.hidden}


def test_an_own_head_is_trained_saved_and_exported_with_the_model(base, tmp_path):
    head = nnx.Linear(32, 1, rngs=nnx.Rngs(0), bias_init=nnx.initializers.constant(0.5))
    model = jengine.load_model(base, lora=Lora(2), heads={"value": head})
    engine = make_engine(model, optax.sgd(0.1), {"pipeline": 2, "data": 2}, max_grad_norm=None)
    with pytest.raises(jengine.DatumError, match=r"loss <lambda>: it reads the head 'reward'.*\['value'\]"):
        engine.forward(engine.init(), DATUMS, lambda output, _: output.heads["reward"])
    state, result = engine.forward_backward(engine.init(), DATUMS, value_error)

    hidden = np.concatenate([output["hidden"] for output in result.outputs])
    weights = np.concatenate([datum.loss_fn_inputs["weights"] for datum in DATUMS])
    errors = hidden @ np.asarray(head.kernel[...])[:, 0] + 0.5 - 1
    slopes = 2 * errors * weights / weights.sum()
    expected = {"heads.value.kernel": (slopes @ hidden)[:, None], "heads.value.bias": slopes.sum(keepdims=True)}
    gradients = engine.gradients(state)
    assert result.loss == pytest.approx(np.average(errors**2, weights=weights), rel=1e-5)
    assert_matches({name: gradients[name] for name in expected}, expected)
    assert gradients["model.layers.0.self_attn.v_proj.lora_B.weight"].any()

    jengine.save_checkpoint(tmp_path / "saved", engine, engine.optim_step(state)[0])
    jengine.export_model(tmp_path / "model", engine, jengine.load_checkpoint(tmp_path / "saved", engine))
    exported = load_file(tmp_path / "model/heads/heads.safetensors")
    assert exported["heads.value.bias"] == pytest.approx(0.5 - 0.1 * slopes.sum(), rel=1e-5)
    assert load_file(tmp_path / "model/model.safetensors").keys() == load_file(base / "model.safetensors").keys()


@pytest.mark.parametrize(
    ("heads", "message"),
    [
        (lambda: {"value": 1}, "expected a Flax NNX module, got int"),
        (lambda: [nnx.Linear], "expected a dict"),
        (lambda: {"value": nnx.Linear(31, 1, rngs=nnx.Rngs(0))}, r"expected a module from \[tokens, 32\]"),
        (lambda: {"value": nnx.BatchNorm(32, rngs=nnx.Rngs(0))}, "expected no state but nnx.Param, got BatchStat"),
    ],
)
def test_bad_heads_are_refused(tiny_folder, heads, message):
    with pytest.raises(jengine.ConfigError, match=message):
        jengine.load_model(tiny_folder, pretrained=False, heads=heads())


def test_a_familys_own_experts_can_still_merge_their_adapter():
    adapter = Adapter((1, 2, 2), rank=1, scale=0.5)
    adapter.a, adapter.b = np.float32([[[1, 2]]]), np.float32([[[2], [4]]])
    np.testing.assert_array_equal(adapter.merged(np.ones((1, 2, 2), np.float32)), [[[2, 3], [3, 5]]])
