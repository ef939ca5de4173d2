"""LoRA on a base that stays quantised. Expected values come from bitsandbytes, a formula, or an unquantised model."""

import dataclasses
import io
import json
import logging
import shutil
import tracemalloc

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jengine
from jengine import Lora
from jengine.cli.main import main
from jengine.io.stored import stored_tensors
from jengine.kernels.codes import Form
from jengine.kernels.experts import Experts
from jengine.kernels.low_rank import LowRank
from jengine.kernels.quantise import dequantise, quantise
from jengine.kernels.widen import widen
from jengine.parallel.expert import ExpertSplit
from jengine.planning.memory import bytes_per_token, memory
from jengine.planning.run import Run
from resharding import write_model
from support import (
    DEEPSEEK,
    EXPERTS,
    GPT_OSS,
    QWEN4,
    TINY,
    assert_matches,
    chat,
    equations,
    logprobs_by_datum,
    make_engine,
    make_mesh,
    random_datums,
    write_config,
    write_rows,
    write_tokenizer,
)
from test_quantised import BF16, DENSE, INT4, MXFP4, UP, as_fp8, compressed, fp8
from vision_support import TINY_QWEN3_VL

FLOAT32 = np.dtype(np.float32)
MOE = DENSE | EXPERTS | {"model_type": "qwen3_moe", "num_experts": 4, "router_aux_loss_coef": 0.0}
OSS = DENSE | GPT_OSS | {"model_type": "gpt_oss", "hidden_size": 64, "intermediate_size": 32}
DATUMS = random_datums(0, [14, 14, 14])
# This matrix has a block that runs on into the next row, and a short one. The rest is from bitsandbytes 0.51.0.
PINNED = np.float32((np.arange(120) * 37 % 101 - 50) * (1 + np.arange(120) // 40) / 64).reshape(3, 40)
PINNED_CODES = (
    "26a37b48c5926a37b48c5a36b37c49d5a37b48c5b05d17e29f3b05d18e2af4c0"
    "6c38d4915b27c38d3b05d17e2af4c06d18e2a04c16e29f3b05d17e29"
)
PINNED_SCALES = np.float32([1.53125, 2.34375])
NF4 = np.float32(
    [
        *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ]
)


def as_nf4(matrix):
    blocks = np.pad(matrix.ravel(), (0, -matrix.size % 64)).reshape(-1, 64)
    absmax = np.abs(blocks).max(axis=1, keepdims=True)
    nearest = np.abs((blocks / absmax)[..., None] - NF4).argmin(axis=-1)
    return (NF4[nearest] * absmax).ravel()[: matrix.size].reshape(matrix.shape)


def as_int8(matrix):
    scales = np.abs(matrix).max(axis=1, keepdims=True) / np.float32(127)
    return np.rint(matrix / scales) * scales


def rounded(weights, quantize):
    """The files' tensors, with every projection rounded."""
    round_matrix = {"nf4": as_nf4, "int8": as_int8}[quantize]
    return {name: round_matrix(x) if name.endswith("_proj.weight") else x for name, x in weights.items()}


def started(model):
    """With an adapter whose B is not 0, which would hide A's gradient."""
    rng, tensors = np.random.default_rng(0), model.architecture.tensors
    names = sorted(model.architecture.adapter_tensors)
    return dataclasses.replace(model, preset={x: np.float32(rng.normal(0, 0.1, tensors[x].shape)) for x in names})


def forms(model):
    return {name: spec.form for name, spec in model.architecture.tensors.items() if spec.form}


def as_mxfp4(folder):
    rng, tensors = np.random.default_rng(0), load_file(write_model(folder, OSS) / "model.safetensors")
    for name in [name for name, x in tensors.items() if x.ndim == 3]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = rng.integers(256, size=(experts, outputs, inputs // 32, 16), dtype=np.uint8)
        tensors[f"{name}_scales"] = rng.integers(120, 124, size=(experts, outputs, inputs // 32), dtype=np.uint8)
    save_file(tensors, write_config(folder, OSS | {"quantization_config": MXFP4}) / "model.safetensors")


def as_int4(folder):
    """One tensor, with zero points and a short last block."""
    rng, tensors = np.random.default_rng(0), load_file(write_model(folder, DENSE) / "model.safetensors")
    name = UP.replace("up", "down")
    tensors[f"{name}_shape"] = np.int64(tensors.pop(name).shape)
    tensors[f"{name}_packed"] = rng.integers(2**32, size=(32, 6), dtype=np.uint32).view(np.int32)
    tensors[f"{name}_scale"] = rng.uniform(0.01, 0.05, (32, 12)).astype(BF16)
    tensors[f"{name}_zero_point"] = rng.integers(2**32, size=(4, 12), dtype=np.uint32).view(np.int32)
    config = DENSE | {"quantization_config": compressed(INT4 | {"symmetric": False})}
    save_file(tensors, write_config(folder, config) / "model.safetensors")


def test_nf4_and_int8_have_the_values_of_bitsandbytes():
    form = Form("nf4", 64, joined=8)
    found = dequantise(form, PINNED.shape, quantise(form, PINNED.shape, PINNED.__getitem__), FLOAT32)
    expected = NF4[[int(digit, 16) for digit in PINNED_CODES]] * PINNED_SCALES.repeat(64)[:120]
    np.testing.assert_array_equal(found.ravel(), expected, strict=True)
    assert found[1, 22:26].tolist() == [0.6748369336128235, -1.53125, -0.2133985161781311, 1.0329136848449707]
    np.testing.assert_array_equal(as_nf4(PINNED), found)

    form = Form("int8", 40)
    found = dequantise(form, PINNED.shape, quantise(form, PINNED.shape, PINNED.__getitem__), FLOAT32)
    codes = [[-127, -33, 61, -102, -8, 86], [41, -124, -29, 67, -98, -3], [-48, 46, -117, -23, 71, -91]]
    np.testing.assert_allclose(found[:, :6], np.array(codes) * [[0.78125], [1.53125], [2.34375]] / 127, rtol=2e-7)


@pytest.mark.parametrize(
    ("form", "error"),
    [
        (Form("nf4", 64, joined=8), 0.16),
        (Form("int8", 40), 0.004),
        (Form("int4", 16, zero_points=True), 0.072),
        (Form("e2m1", 32, exponents=True), 0.25),
        (Form("e4m3", 16), 0.036),
    ],
)
def test_the_step_and_the_host_widen_alike_and_zeros_stay_zeros(form, error):
    """The `error` is half of the widest gap between two codes, as a share of the largest value."""
    values = np.stack([PINNED, 0 * PINNED, -PINNED[::-1]])
    words = quantise(form, values.shape, values.__getitem__)
    on_host = dequantise(form, values.shape, words, np.dtype(BF16))
    in_step = jax.jit(lambda words: widen(words, words, form, values.shape, jnp.bfloat16))(words)
    np.testing.assert_array_equal(np.asarray(in_step, np.float32), on_host)
    assert np.abs(on_host - values).max() <= (error + 2**-8) * np.abs(values).max() and not on_host[1].any()


@pytest.mark.parametrize(
    ("config", "quantize", "mesh", "recompute"),
    [
        (DENSE, "nf4", {}, "none"),
        pytest.param(TINY, "int8", {"pipeline": 2, "data": 2}, "full", marks=pytest.mark.meshes),
        pytest.param(MOE | {"moe_intermediate_size": 16}, "nf4", {"data": 2, "expert": 2}, "selective"),
        pytest.param(OSS, "stored", {"expert": 2}, "none", marks=pytest.mark.meshes),
    ],
)
def test_it_is_lora_on_the_dequantised_base(tmp_path, config, quantize, mesh, recompute):
    if quantize == "stored":
        as_mxfp4(tmp_path)
    else:
        write_model(tmp_path, config)
    lora = Lora(rank=2, alpha=3, experts="num_experts_per_tok" in config)
    plain = started(jengine.load_model(tmp_path, lora=lora))
    base = {
        stored: x
        for name in plain.source.spellings
        for stored, x in plain.as_stored(name, plain.source.read(name, ())).items()
    }
    base = base if quantize == "stored" else rounded(base, quantize)

    def loss(adapter, ids, targets, weights):
        logits = jengine.apply(plain, base | adapter, ids)
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), targets[:, None], 1)[:, 0] @ weights

    rows = [
        (x.model_inputs["input_ids"], x.loss_fn_inputs["target_tokens"], x.loss_fn_inputs["weights"]) for x in DATUMS
    ]
    ids, targets, weights = map(np.stack, zip(*rows, strict=True))
    mean_loss = lambda adapter: jax.vmap(loss, (None, 0, 0, 0))(adapter, ids, targets, weights).sum() / weights.sum()  # noqa: E731
    expected = jax.jit(jax.grad(mean_loss))(dict(plain.preset))

    model = started(jengine.load_model(tmp_path, lora=lora, quantize=quantize))
    engine = make_engine(model, mesh=mesh, recompute=recompute)
    state, _ = engine.forward_backward(engine.init(), DATUMS)
    assert model.quantize == quantize
    chex.assert_trees_all_equal(engine.weights(state), base | plain.preset, strict=True)
    assert_matches(engine.gradients(state), jax.device_get(expected))


def test_scores_and_samples_in_bfloat16_are_those_of_the_dequantised_base(tmp_path):
    write_model(tmp_path / "base", DENSE)
    weights = rounded(load_file(tmp_path / "base/model.safetensors"), "nf4")
    save_file(weights, write_config(tmp_path / "wide", DENSE) / "model.safetensors")
    found = []
    for folder, quantize in (("base", "nf4"), ("wide", None)):
        model = jengine.load_model(tmp_path / folder, dtype="bfloat16", lora=Lora(rank=2), quantize=quantize)
        engine = make_engine(started(model), mesh={"data": 2})
        state = engine.init()
        [sample] = jengine.sample(engine, state, [[1, 2, 3]], max_tokens=6, key=0)
        scores = [logprobs_by_datum(engine.forward(state, DATUMS, adapter=on).outputs) for on in (True, False)]
        found.append((engine.weights(state), sample.tokens, sample.logprobs, scores))
    chex.assert_trees_all_equal(*found)


@pytest.mark.parametrize(
    ("write", "count"),
    [
        (lambda folder: as_fp8(folder, DENSE, [4, 12]), 7),
        (lambda folder: as_fp8(folder, MOE, None), 6),  # A scale for each expert's gate, up and down.
        (lambda folder: as_fp8(folder, MOE, [8, 8], spelling=1), 6),
        (as_int4, 1),
        (as_mxfp4, 2),
    ],
)
def test_a_stored_form_is_kept_to_the_bit_whatever_the_slice(tmp_path, monkeypatch, write, count):
    monkeypatch.setattr("jengine.kernels.quantise._VALUES_AT_ONCE", 150)
    write(tmp_path)
    model, rng = jengine.load_model(tmp_path, lora=Lora(), quantize="stored"), np.random.default_rng(0)
    assert len(forms(model)) == count
    for name, form in forms(model).items():
        decoded, words = model.source.read(name, ()), model.read_words(name, ())
        np.testing.assert_array_equal(dequantise(form, decoded.shape, words, FLOAT32), decoded)
        box = tuple(slice(rng.integers(size // 2), size - 1) for size in words.shape)
        np.testing.assert_array_equal(model.read_words(name, box), words[box])


def test_without_files_the_config_tells_the_stored_form(tmp_path):
    as_mxfp4(tmp_path)
    from_files, from_config = (
        forms(jengine.load_model(tmp_path, lora=Lora(), quantize="stored", pretrained=x)) for x in (True, False)
    )
    assert from_files == from_config and set(from_files.values()) == {Form("e2m1", 32, exponents=True)}

    settings = compressed(INT4) | {"ignore": ["lm_head", "re:.*self_attn.*", "layers.*.mlp.up_proj"]}
    folder = write_config(tmp_path, DENSE | {"quantization_config": settings})
    found = forms(jengine.load_model(folder, lora=Lora(), quantize="stored", pretrained=False))
    assert found == {f"model.layers.0.mlp.{name}_proj.weight": Form("int4", 4) for name in ("gate", "down")}


@pytest.mark.parametrize(
    ("config", "left_out"),
    [
        (TINY | DEEPSEEK | {"model_type": "deepseek_v3", "tie_word_embeddings": False}, {"gate"}),
        (TINY_QWEN3_VL, set()),
        (MOE | QWEN4 | {"model_type": "qwen4_moe_text", "num_hidden_layers": 2}, {"shared_expert_gate", "indexer"}),
    ],
)
def test_only_the_layers_linears_and_experts_are_quantised(tmp_path, config, left_out):
    model = jengine.load_model(write_config(tmp_path, config), pretrained=False, lora=Lora(), quantize="nf4")
    tensors, quantised = model.architecture.tensors, forms(model).keys()
    assert quantised >= {name for name in tensors if name.endswith(("o_proj.weight", "experts.down_proj"))}
    for word in (*left_out, "embed_tokens"):
        assert any(word in name.split(".") for name in tensors)
    never = {*left_out, "embed_tokens", "lm_head", "visual", "lora_A", "lora_B", "bias", "conv1d"}
    assert not [name for name in quantised if never & set(name.split(".")) or "norm" in name]


def test_no_policy_keeps_a_widened_weight_and_the_plan_counts_the_codes(tmp_path):
    folder = write_config(tmp_path, MOE | {"hidden_size": 64, "head_dim": 16, "moe_intermediate_size": 64})
    wide, narrow = (
        Run(jengine.load_model(folder, pretrained=False, lora=Lora(experts=True), quantize=quantize), {}, 1, 64)
        for quantize in (None, "nf4")
    )
    for recompute in ("none", "selective"):
        assert [*bytes_per_token(narrow, recompute).values()] == [*bytes_per_token(wide, recompute).values()]
    weights = 64 * (64 + 32 + 32 + 64) + 4 * 3 * 64 * 64
    assert memory(wide)["compute copy"] - memory(narrow)["compute copy"] == weights * (32 - 4.5) / 8


@pytest.mark.parametrize("shards", [1, 2])
def test_adapted_experts_make_no_sum_and_no_gradient_in_their_weights_shape(shards):
    gate_up, down, chosen = jnp.ones((3, 10, 7)), jnp.ones((3, 7, 5)), jnp.zeros((8, 2), int)

    def loss(x, updates):
        experts = Experts(gate_up, down, **updates)
        return ExpertSplit(shards).apply(x, chosen, jnp.ones((8, 2)), experts).sum()

    updates = {
        "gate_up_update": LowRank(jnp.ones((3, 2, 7)), jnp.ones((3, 10, 2)), 2.0),
        "down_update": LowRank(jnp.ones((3, 2, 5)), jnp.ones((3, 7, 2)), 2.0),
    }
    mesh, whole = make_mesh(expert=shards), jax.P()
    gradients = jax.shard_map(jax.grad(loss, (0, 1)), mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    jaxpr = jax.make_jaxpr(gradients)(jnp.ones((8, 7)), updates)
    shapes = {result.aval.shape for equation in equations(jaxpr.jaxpr) for result in equation.outvars}
    assert (3, 10, 2) in shapes and not shapes & {gate_up.shape, down.shape}


def test_a_tensor_is_quantised_a_few_rows_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr("jengine.kernels.quantise._VALUES_AT_ONCE", 2**12)
    write_model(tmp_path, DENSE | {"hidden_size": 256, "intermediate_size": 4096})
    model = jengine.load_model(tmp_path, lora=Lora(), quantize="nf4")
    tracemalloc.start()
    words = model.read_words(UP, ())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert words.nbytes == 256 * 4096 * 4.5 / 8 and peak < 256 * 4096 * 2


def test_a_run_remembers_how_its_base_is_held(tmp_path, monkeypatch, capsys, caplog):
    for module in ("recipes.train", "cli.eval"):
        monkeypatch.setattr(f"jengine.{module}.join_mesh", lambda _: make_mesh())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    caplog.set_level(logging.INFO, "jengine")
    base, run = write_tokenizer(write_model(tmp_path / "base", DENSE)), tmp_path / "run"
    rows = write_rows(tmp_path / "rows.jsonl", [chat("a", "b"), chat("c", "d")])
    settings = {"model.name": base, "data.train": rows, "data.eval": rows, "train.batch_size": 2, "output_dir": run}
    settings |= {"model.lora": {"rank": 2, "alpha": 4, "targets": ["up_proj"]}, "optimizer.learning_rate": 0.1}
    steps = []
    for last in (1, 2):
        jengine.train(settings | {"model.quantize": "nf4", "train.steps": last}, [lambda x: steps.append(x.step)])
    assert steps == [1, 2] and "merging the adapter into the dequantised base (quantize=nf4)" in caplog.text
    with pytest.raises(jengine.ConfigError, match=r"model\.quantize was 'nf4' and is now None"):
        jengine.train(settings | {"train.steps": 3})

    other = make_engine(jengine.load_model(base, lora=Lora(2, 4, ["up_proj"]), quantize="int8"))
    with pytest.raises(jengine.CheckpointError, match="saved with quantize='nf4', and this model has 'int8'"):
        jengine.load_checkpoint(run, other)
    jengine.load_checkpoint(run, other, weights_only=True)
    assert "the adapter now runs on the base in that form" in caplog.text
    assert jengine.load_model(base, lora=run / "adapter").quantize is None
    assert "the adapter was trained with quantize='nf4'" in caplog.text

    loss = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["eval_loss"]
    for what in (f"checkpoint.weights_from={run}", f"model.adapter={run / 'adapter'}"):
        capsys.readouterr()
        assert main(["eval", what, f"data.eval={rows}", "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(loss, rel=1e-6)
    monkeypatch.setattr("sys.stdin", io.StringIO())
    assert main(["chat", str(run / "adapter")]) == 0 and "held as nf4" in capsys.readouterr().err

    expected = rounded(load_file(base / "model.safetensors"), "nf4")
    a, b = (x for _, x in sorted(load_file(run / "adapter/adapter_model.safetensors").items()))
    assert b.any()
    expected[UP] = expected[UP] + np.float32(2) * (b @ a)
    shutil.move(base, tmp_path / "moved")
    assert main(["export", str(run), str(tmp_path / "out"), "--base", str(tmp_path / "moved")]) == 0
    for folder in (run / "model", tmp_path / "out"):
        chex.assert_trees_all_equal(load_file(folder / "model.safetensors"), expected, strict=True)


def test_a_random_base_is_saved_as_its_codes_and_opens_on_another_mesh(tmp_path):
    folder = write_config(tmp_path / "base", OSS | {"quantization_config": MXFP4})
    settings = {"pretrained": False, "lora": Lora(2, targets=["q_proj"])}
    model = jengine.load_model(folder, quantize="stored", **settings)
    engine, elsewhere = make_engine(model), make_engine(model, mesh={"expert": 2, "data": 2})
    state = engine.init(1)
    weights = engine.weights(state)
    jengine.save_checkpoint(tmp_path / "saved", engine, state)
    chex.assert_trees_all_equal(elsewhere.weights(jengine.load_checkpoint(tmp_path / "saved", elsewhere)), weights)
    assert main(["export", str(tmp_path / "saved"), str(tmp_path / "out")]) == 0
    base = {name: x for name, x in weights.items() if "lora" not in name}
    chex.assert_trees_all_equal(load_file(tmp_path / "out/model.safetensors"), base)
    with pytest.raises(jengine.CheckpointError, match=r"quantize='stored'.*load the model as it was saved$"):
        jengine.load_checkpoint(
            tmp_path / "saved", make_engine(jengine.load_model(folder, **settings)), weights_only=True
        )


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        ({}, {"quantize": "nf4", "lora": None}, "it needs lora"),
        ({}, {"quantize": "nf4", "fp8": "delayed"}, "quantize and fp8"),
        ({}, {"quantize": "fp4"}, "quantize.*nf4"),
        ({}, {"quantize": True}, "quantize.*nf4"),
        ({}, {"quantize": "stored"}, "has no quantization_config"),
        ({"quantization_config": MXFP4}, {"quantize": "stored"}, "no linear or expert"),
        ({"quantization_config": fp8(None) | {"ignore": ["re:("]}}, {"quantize": "stored"}, "not a regular expression"),
    ],
)
def test_what_cannot_work_is_refused_from_the_config_alone(tmp_path, config, settings, message):
    with pytest.raises(jengine.ConfigError, match=message):
        jengine.load_model(write_config(tmp_path, DENSE | config), pretrained=False, **{"lora": Lora()} | settings)


def test_experts_in_two_forms_are_refused(tmp_path):
    name = "model.layers.0.mlp.experts.1.up_proj.weight"
    decoded, tensors = as_fp8(tmp_path, MOE, [4, 8]), load_file_with_fp8(tmp_path)
    del tensors[f"{name}_scale_inv"]
    save_file(tensors | {name: decoded[name]}, tmp_path / "model.safetensors")
    with pytest.raises(jengine.ConfigError, match=r"experts\.1\.up_proj\.weight' are held as one tensor"):
        jengine.load_model(tmp_path, lora=Lora(), quantize="stored")


@pytest.mark.parametrize(("quantize", "piece"), [("nf4", UP), ("stored", UP), ("stored", f"{UP}_scale_inv")])
def test_a_damaged_tensor_is_named(tmp_path, quantize, piece):
    as_fp8(tmp_path, DENSE, [4, 8])
    tensors = load_file_with_fp8(tmp_path)
    tensors[piece][3, 1] = np.nan
    save_file(tensors, tmp_path / "model.safetensors")
    engine = make_engine(started(jengine.load_model(tmp_path, lora=Lora(), quantize=quantize)))
    with pytest.raises(jengine.ConfigError, match=f"tensor '{UP}' holds NaN"):
        engine.init()


def load_file_with_fp8(folder):
    return {name: x.read(()) for name, x in stored_tensors([folder / "model.safetensors"]).items()}
