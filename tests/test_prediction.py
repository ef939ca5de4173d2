"""Multi-token prediction as an auxiliary loss. tests/test_left_out.py has the layer when it does not train."""

import dataclasses
import json

import jax
import numpy as np
import optax
import pytest
import torch
from safetensors.numpy import load_file
from transformers.modeling_layers import MtpModel

import jengine
from jengine.cli.main import main
from jengine.testing import check_family
from resharding import assert_continues, save_in_a_window, write_model
from support import (
    DEEPSEEK,
    HYBRID,
    SHARED_EXPERT,
    TINY,
    VOCAB,
    assert_matches,
    chat,
    equations,
    logprobs_by_datum,
    make_engine,
    make_mesh,
    random_datums,
    rollouts,
    write_config,
    write_rows,
    write_tokenizer,
)
from test_gemma import assert_fp8_matches_one_datum_at_a_time
from test_hybrid import WITH_IMAGES, rewrite
from test_lora import assert_exports_score_alike
from transformers_reference import load, media, wholly_in_float64
from vision_support import TINY_QWEN3_5

COEF = {"mtp_loss_coef": 0.3}
DEEPSEEK_V3 = TINY | DEEPSEEK | COEF | {"model_type": "deepseek_v3", "tie_word_embeddings": False}
QWEN3_5 = TINY | HYBRID | COEF | {"model_type": "qwen3_5_text", "mtp_num_hidden_layers": 1, "linear_value_head_dim": 8}
QWEN3_5_MOE = QWEN3_5 | SHARED_EXPERT | {"model_type": "qwen3_5_moe_text"}
REPEATS = {
    "model.layers.2.embed_tokens.weight": "model.embed_tokens.weight",
    "model.layers.2.shared_head.head.weight": "lm_head.weight",
}
DATUMS = random_datums(0, [5, 1, 64, 33, 2, 40])


def write_random(folder, config, repeats=()):
    """With fused experts. No two tensors are equal, so that transformers' can be known by their values."""
    rng = np.random.default_rng(1)
    write_model(folder, config, spelling=-1)
    rewrite(folder, lambda held: {k: x + np.float32(0.1 * rng.normal(size=x.shape)) for k, x in sorted(held.items())})
    rewrite(folder, lambda held: held | {name: held[REPEATS[name]] for name in repeats})
    return folder


def by_transformers(folder, datums):
    """The auxiliary loss, and the gradient of both losses, with transformers' own layer for drafting tokens."""
    model, stored = load(folder), load_file(folder / "model.safetensors")
    text = model.config.get_text_config()
    text.num_mtp_layers, text.mtp_layer_types = 1, ["full_attention"]
    model._keys_to_ignore_on_load_unexpected = [r"^mtp\.", r"layers\.2\."]  # It knows the published depth alone.
    predictor, seen = MtpModel.from_pretrained(model), {}
    model.get_decoder().register_forward_pre_hook(lambda _, __, given: seen.update(given), with_kwargs=True)
    model.get_decoder().register_forward_hook(lambda _, __, output: seen.update(hidden=output.last_hidden_state))
    weight_sum, auxiliary = sum(datum.loss_fn_inputs["weights"].sum() for datum in datums), 0.0
    with wholly_in_float64(model, predictor):
        for datum in datums:
            ids = torch.tensor(datum.model_inputs["input_ids"]).long()[None]
            targets, weights = (torch.tensor(datum.loss_fn_inputs[name]) for name in ("target_tokens", "weights"))
            model.model.rope_deltas = None
            logits = model(ids, **media(model, datum.model_inputs)).logits[0]
            loss = weights.double() @ torch.nn.functional.cross_entropy(
                logits.double(), targets.long(), reduction="none"
            )
            if len(targets) > 1:
                embedded, positions = seen.get("inputs_embeds"), seen.get("position_ids")
                embedded = model.get_input_embeddings()(ids) if embedded is None else embedded
                positions = torch.arange(len(targets))[None] if positions is None else positions
                hidden = seen["hidden"][:, :-1]
                drafted = predictor.forward_layer(0, hidden, positions[..., :-1], None, inputs_embeds=embedded[:, 1:])
                logits = model.lm_head(drafted)[0].double()
                ahead = weights[1:].double() @ torch.nn.functional.cross_entropy(
                    logits, targets[1:].long(), reduction="none"
                )
                loss, auxiliary = loss + 0.3 * ahead, auxiliary + 0.3 * ahead.item() / weight_sum
            (loss / weight_sum).backward()
    names = {x.tobytes(): name for name, x in stored.items() if name not in REPEATS}
    tensors = (*model.parameters(), *predictor.parameters())
    return auxiliary, {names[x.detach().float().numpy().tobytes()]: x.grad.numpy() for x in tensors}


def assert_agrees(engine, state, folder, datums):
    auxiliary, gradients = by_transformers(folder, datums)
    state, result = engine.forward_backward(state, datums)
    assert result.info["mtp_loss"] == pytest.approx(auxiliary, rel=1e-5)
    assert_matches(engine.gradients(state), gradients, 1e-4)
    return state


@pytest.mark.parametrize(
    ("config", "datums", "mesh"),
    [
        (DEEPSEEK_V3, DATUMS, {}),
        (QWEN3_5_MOE, DATUMS, {}),
        (TINY_QWEN3_5 | {"text_config": TINY_QWEN3_5["text_config"] | COEF}, WITH_IMAGES, {"context": 2}),
    ],
    ids=["deepseek_v3", "qwen3_5_moe_text", "qwen3_5"],
)
def test_the_loss_every_gradient_and_a_trained_export_match_transformers(tmp_path, config, datums, mesh):
    source = write_random(tmp_path / "source", config)
    engine = make_engine(jengine.load_model(source), optax.sgd(0.5), mesh)
    state, _ = engine.optim_step(assert_agrees(engine, engine.init(), source, datums))
    jengine.export_model(tmp_path / "tuned", engine, state)
    assert_agrees(engine, state, tmp_path / "tuned", datums)
    before, after = (load_file(folder / "model.safetensors") for folder in (source, tmp_path / "tuned"))
    assert before.keys() == after.keys()
    assert all((x != after[name]).any() for name, x in before.items() if name.startswith(("mtp.", "model.layers.2.")))


@pytest.mark.meshes
@pytest.mark.parametrize(
    ("config", "meshes"),
    [
        (DEEPSEEK_V3 | {"router_balance_loss_coef": 0.1}, [{"context": 2, "pipeline": 2, "expert": 2}, {"tensor": 2}]),
        (QWEN3_5, [{"context": 2, "data": 2, "tensor": 2}, {"context": 2, "pipeline": 3}]),
    ],
    ids=["deepseek_v3", "qwen3_5"],
)
def test_it_passes_check_family(tmp_path, config, meshes):
    """Together these meshes have every axis and both context strategies."""
    check_family(write_random(tmp_path, config), meshes=meshes)


@pytest.mark.meshes
def test_fp8_matches_one_datum_at_a_time_and_a_checkpoint_goes_on_under_another_mesh(tmp_path):
    folder = write_model(tmp_path / "source", DEEPSEEK_V3 | {"intermediate_size": 48, "v_head_dim": 8})
    assert_fp8_matches_one_datum_at_a_time(folder, {"expert": 2})
    assert_continues(save_in_a_window(jengine.load_model(folder), tmp_path / "saved"), {})


def test_a_pipeline_on_cpus_sends_one_message_each_way(tmp_path):
    """The carried gradient alone would leave early, while its device still waits in a gather, and hang the mesh."""
    engine = make_engine(jengine.load_model(write_model(tmp_path, DEEPSEEK_V3)), mesh={"pipeline": 2})
    traced = jax.make_jaxpr(engine.forward_backward)(engine.init(), engine.collate(DATUMS))
    assert sum(len(x.invars) for x in equations(traced.jaxpr) if x.primitive.name == "ppermute") == 2


def test_it_changes_no_log_probability_sample_or_route(tmp_path):
    folder = write_random(tmp_path, DEEPSEEK_V3)
    engine, plain = (make_engine(jengine.load_model(folder, mtp_loss_coef=coef)) for coef in (0.3, 0))
    ours, theirs = (jengine.sample(x, x.init(), [[5, 6, 7]], max_tokens=6, stop_tokens=[]) for x in (engine, plain))
    np.testing.assert_equal(ours[0].model_inputs, theirs[0].model_inputs)
    ours, theirs = (x.forward(x.init(), list(rollouts(theirs))) for x in (engine, plain))
    assert_matches(logprobs_by_datum(ours.outputs), logprobs_by_datum(theirs.outputs))
    assert ours.loss == pytest.approx(theirs.loss) and "mtp_loss" not in theirs.info
    # Of the 8 tokens, the predictor routes all but the last, each to 3 experts.
    assert ours.info["expert_counts"].sum(axis=1).tolist() == [24, 21]


def test_it_keeps_its_own_divisor_under_a_custom_loss(tmp_path):
    engine = make_engine(jengine.load_model(write_random(tmp_path, QWEN3_5)), donate=False)
    state, weights = engine.init(), [datum.loss_fn_inputs["weights"] for datum in DATUMS]

    def doubled(_, logprobs):
        """The usual mean, of sums that are both twice as large."""
        return -2 * sum(x @ w for x, w in zip(logprobs, weights, strict=True)), 2 * sum(w.sum() for w in weights)

    custom, _ = engine.forward_backward_custom(state, DATUMS, doubled)
    usual, _ = engine.forward_backward(state, DATUMS)
    assert_matches(engine.gradients(custom), engine.gradients(usual))


@pytest.mark.parametrize("lora", [None, {"rank": 2, "targets": ["all-linear", "lm_head"]}], ids=["whole", "lora"])
def test_a_run_logs_the_loss_and_its_exports_repeat_the_trained_tables(tmp_path, monkeypatch, lora):
    source = write_tokenizer(write_random(tmp_path / "source", DEEPSEEK_V3, REPEATS))
    write_config(source, {key: x for key, x in DEEPSEEK_V3.items() if key not in COEF})
    monkeypatch.setattr("jengine.recipes.setup.make_mesh", lambda **_: make_mesh())
    rows, run = write_rows(tmp_path / "rows.jsonl", [chat("Hi", "Hello")] * 8), tmp_path / "run"
    model = {"name": source, "overrides": COEF, "lora": lora, "new_tokens": [f"<{n}>" for n in range(4)]}
    settings = {"optimizer.learning_rate": 0.02, "train": {"batch_size": 2, "epochs": 1}}
    jengine.train({"model": model, "data": {"train": rows, "eval": rows}, "output_dir": run, **settings})
    first, *_, last = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    assert first["initial_eval_mtp_loss"] == pytest.approx(first["mtp_loss"], rel=1e-5)
    assert last["eval_mtp_loss"] < last["mtp_loss"] < first["mtp_loss"] - 0.3
    assert main(["export", str(run), str(tmp_path / "later")]) == 0
    before = load_file(source / "model.safetensors")
    for folder in (run / "model", tmp_path / "later"):
        after = load_file(folder / "model.safetensors")
        assert after.keys() == before.keys() and len(after["lm_head.weight"]) == VOCAB + 1
        assert (after["model.layers.2.eh_proj.weight"] != before["model.layers.2.eh_proj.weight"]).any()
        for name, own in REPEATS.items():
            np.testing.assert_array_equal(after[name], after[own])
        config = json.loads((folder / "config.json").read_text())
        assert config.get("num_nextn_predict_layers", 1) == 1 and "mtp_loss_coef" not in config


def test_peft_opens_an_adapter_without_the_predictors_part_and_jengine_with_it(tmp_path):
    source = write_random(tmp_path / "source", DEEPSEEK_V3)
    model = jengine.load_model(source, lora=jengine.Lora(rank=2, experts=True))
    engine = make_engine(model, optax.sgd(1.0), donate=False)
    state, _ = engine.optim_step(engine.forward_backward(engine.init(), DATUMS)[0])
    assert_exports_score_alike(engine, state, tmp_path)
    assert "layers.2." not in (tmp_path / "adapter/adapter_config.json").read_text()
    assert not any("layers.2." in name for name in load_file(tmp_path / "adapter/adapter_model.safetensors"))
    again = jengine.load_model(source, lora=tmp_path / "adapter").preset
    assert again["model.layers.2.eh_proj.lora_B.weight"].any()
    np.testing.assert_equal(again, {name: np.asarray(state.params[name]) for name in model.architecture.trainable})


def test_a_repeated_table_that_differs_gets_a_warning(tmp_path, caplog):
    jengine.load_model(write_random(tmp_path, DEEPSEEK_V3, REPEATS))
    assert "differs" not in caplog.text
    head = "model.layers.2.shared_head.head.weight"
    rewrite(tmp_path, lambda held: held | {head: 2 * held[head]})
    jengine.load_model(tmp_path)
    assert f"'{head}' differs from 'lm_head.weight'" in caplog.text


def test_a_run_on_pairs_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("jengine.recipes.setup.make_mesh", lambda **_: make_mesh())
    source = write_tokenizer(write_model(tmp_path / "source", QWEN3_5))
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "chosen": "y", "rejected": "n"}] * 2)
    with pytest.raises(jengine.ConfigError, match="mtp_loss would teach the rejected replies"):
        jengine.train({"model.name": source, "data.train": rows, "train.batch_size": 2, "output_dir": tmp_path / "run"})


def test_the_flop_count_has_one_more_layer_the_projection_and_the_head_again(tmp_path):
    config = QWEN3_5 | {"layer_types": ["full_attention"] * 2}
    folder = write_config(tmp_path, config)
    changes = ({}, {"mtp_loss_coef": 0, "num_hidden_layers": 3})
    ours, deeper = (jengine.load_model(folder, pretrained=False, **x).architecture.sizes for x in changes)
    assert ours.flops_per_token(10) - deeper.flops_per_token(10) == 6 * (64 * 32 + VOCAB * 32)


@pytest.mark.parametrize(
    ("config", "overrides", "message"),
    [
        (DEEPSEEK_V3, {"num_nextn_predict_layers": 0}, "expected one .* but num_nextn_predict_layers is 0"),
        (QWEN3_5, {"mtp_num_hidden_layers": 2}, "expected one .* but mtp_num_hidden_layers is 2"),
        (QWEN3_5, {"mtp_loss_coef": -1}, "mtp_loss_coef: expected a number of at least 0"),
        (QWEN3_5, {"mtp_loss_coef": True}, "mtp_loss_coef: expected a number of at least 0"),
        (QWEN3_5 | {"mtp_loss_coef": 0}, COEF, "lacks tensor.*'mtp.fc.weight'"),
        (TINY, COEF, "has no key 'mtp_loss_coef'"),
    ],
)
def test_a_model_without_one_such_layer_is_refused(tmp_path, config, overrides, message):
    with pytest.raises(jengine.ConfigError, match=message):
        jengine.load_model(write_model(tmp_path, config), **overrides)


def test_datums_without_one_target_a_token_are_refused(tmp_path):
    engine = make_engine(jengine.load_model(write_model(tmp_path, QWEN3_5)))
    datum = dataclasses.replace(DATUMS[0], loss_fn_inputs={"weights": np.ones(5)})
    with pytest.raises(jengine.DatumError, match="multi-token prediction needs 'target_tokens'"):
        engine.forward(engine.init(), [datum], lambda output, _: output.entropy)
