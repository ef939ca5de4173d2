"""Quantised checkpoints are decoded on import. Expected values come from transformers or from a hand calculation."""

import json
import shutil
import tracemalloc

import chex
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jengine
from jengine.cli.main import main
from jengine.io.dequantise import dequantised
from jengine.io.quantisation_config import split_quantisation
from jengine.io.stored import stored_tensors
from resharding import write_model
from support import DEEPSEEK, TINY, chat, make_engine, make_mesh, write_config, write_rows, write_tokenizer
from vision_support import TINY_QWEN3_VL

E4M3, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16
DENSE = TINY | {"num_hidden_layers": 1}
UP = "model.layers.0.mlp.up_proj.weight"
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 4, "symmetric": True, "actorder": "static"}
FLOAT8 = {"type": "float", "num_bits": 8}


def fp8(block):
    return {"quant_method": "fp8", "activation_scheme": "dynamic" if block else "static", "weight_block_size": block}


def compressed(*weights, form="pack-quantized"):
    groups = {f"group_{n}": {"targets": ["Linear"], "weights": x} for n, x in enumerate(weights)}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups, "transform_config": {}}


def decoded(folder, settings, tensors):
    save_file(tensors, folder / "w.safetensors")
    _, schemes = split_quantisation({"quantization_config": settings})
    return dequantised(stored_tensors([folder / "w.safetensors"]), schemes)


def assert_any_slice_is(tensor, expected):
    expected, rng = np.asarray(expected, np.float32), np.random.default_rng(0)
    assert tensor.shape == expected.shape
    boxes = [tuple(slice(*sorted(rng.integers(size + 1, size=2))) for size in expected.shape) for _ in range(60)]
    for box in ((), (slice(1, None),), (slice(None), slice(1, None, 2)), *boxes):
        np.testing.assert_array_equal(tensor.read(box), expected[box], strict=True)


def random_fp8(*shape, seed=0):
    return np.random.default_rng(seed).normal(0, 30, shape).astype(E4M3)


def random_scales(*shape, seed=1):
    return np.array(np.random.default_rng(seed).uniform(0.001, 0.01, shape), np.float32)


def by_hand(codes, scales, block):
    weight = codes.astype(np.float32)
    for row, column in np.ndindex(scales.shape):
        weight[row * block[0] :, column * block[1] :][: block[0], : block[1]] *= scales[row, column]
    return weight


def as_fp8(folder, config, block, spelling=0):
    """Writes a model whose projections are FP8. Gives its tensors, decoded."""
    stored = load_file(write_model(folder, config, spelling) / "model.safetensors")
    expected = dict(stored)
    for seed, (name, x) in enumerate(expected.items()):
        if "_proj" in name and x.ndim > 1:
            grid = [-(-size // step) for size, step in zip(x.shape[-2:], block or x.shape[-2:], strict=True)]
            codes, scales = random_fp8(*x.shape, seed=seed), random_scales(*x.shape[:-2], *grid, seed=seed)
            matrices = zip(codes.reshape(-1, *x.shape[-2:]), scales.reshape(-1, *grid), strict=True)
            expected[name] = np.stack([by_hand(*pair, block or x.shape[-2:]) for pair in matrices]).reshape(x.shape)
            stored |= {name: codes, f"{name}_scale_inv": scales if block else scales.reshape(())}
            if not block:
                stored[name.replace(".weight", ".activation_scale")] = random_scales()
    save_file(stored, write_config(folder, config | {"quantization_config": fp8(block)}) / "model.safetensors")
    return expected


def read_all(model):
    weights = {name: model.source.read(name, ()) for name in model.architecture.tensors}
    return {stored: x for name, weight in weights.items() for stored, x in model.as_stored(name, weight).items()}


@pytest.mark.parametrize("block", [[4, 8], None])
def test_an_fp8_model_has_the_weights_that_transformers_gives_it(tmp_path, block):
    import torch
    import transformers

    as_fp8(tmp_path, DENSE | {"intermediate_size": 48}, block)
    settings = transformers.FineGrainedFP8Config(dequantize=True)
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.float32, quantization_config=settings
    )
    expected = {name: x.detach().numpy() for name, x in reference.named_parameters()}
    chex.assert_trees_all_equal(read_all(jengine.load_model(tmp_path)), expected, strict=True)


@pytest.mark.parametrize(
    ("settings", "suffix", "shape", "block"),
    [
        (fp8([4, 8]), "_scale_inv", (3, 3), (4, 8)),  # The last block of each axis is short.
        (fp8([128, 128]), "_scale_inv", (1, 1), (9, 21)),
        (fp8(None), "_scale_inv", (), (9, 21)),
        ({"quant_method": "fp8"}, "_scale", (), (9, 21)),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "_scale", (), (9, 21)),
        (compressed(FLOAT8 | {"strategy": "tensor"}, form="float-quantized"), "_scale", (1,), (9, 21)),
        (compressed(FLOAT8 | {"strategy": "channel"}, form="float-quantized"), "_scale", (9, 1), (1, 21)),
        (compressed(FLOAT8 | {"strategy": "block", "block_structure": [4, 8]}, INT4), "_scale", (3, 3), (4, 8)),
    ],
)
def test_fp8_is_scaled_by_block_channel_or_tensor(tmp_path, settings, suffix, shape, block):
    codes, scales = random_fp8(9, 21), random_scales(*shape).astype(BF16)
    others = {f"a.{name}": random_scales() for name in ("input_scale", "activation_scale", "k_scale", "v_scale")}
    found = decoded(tmp_path, settings, {"a.weight": codes, f"a.weight{suffix}": scales} | others)
    assert found.keys() == {"a.weight"}
    assert_any_slice_is(found["a.weight"], by_hand(codes, np.atleast_2d(np.float32(scales)), block))


@pytest.mark.parametrize("dtype", [np.uint8, ml_dtypes.float8_e8m0fnu])
def test_a_ue8m0_scale_is_a_power_of_two(tmp_path, dtype):
    tensors = {"w": np.array([[1.5, -448, 3], [2, 0.25, 1]], E4M3), "w_scale_inv": np.uint8([[126, 130]]).view(dtype)}
    found = decoded(tmp_path, fp8([2, 2]) | {"scale_fmt": "ue8m0"}, tensors)
    assert_any_slice_is(found["w"], [[0.75, -224, 24], [1, 0.125, 8]])


@pytest.mark.parametrize("shape", [(), (3,), (3, 1, 1), (3, 2, 1)])
def test_fused_experts_have_one_scale_in_all_or_for_each_expert_or_projection(tmp_path, shape):
    codes, scales = random_fp8(3, 8, 5), random_scales(*shape)
    found = decoded(tmp_path, fp8(None), {"gate_up_proj": codes, "gate_up_proj_scale_inv": scales})
    expected = np.float32(codes).reshape(scales.size, -1) * scales.reshape(-1, 1)
    assert_any_slice_is(found["gate_up_proj"], expected.reshape(codes.shape))


@pytest.mark.parametrize("spelling", [0, 1])
def test_experts_may_be_one_matrix_each_or_fused(tmp_path, spelling):
    expected = as_fp8(tmp_path, TINY | DEEPSEEK | {"model_type": "deepseek_v3"}, [8, 16], spelling)
    assert ("model.layers.1.mlp.experts.gate_up_proj" in expected) == bool(spelling)
    chex.assert_trees_all_equal(read_all(jengine.load_model(tmp_path)), expected, strict=True)


def test_mxfp4_is_what_transformers_decodes(tmp_path):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    rng = np.random.default_rng(0)
    blocks, scales = rng.integers(256, size=(3, 5, 4, 16), dtype=np.uint8), rng.integers(100, 140, (3, 5, 4), np.uint8)
    expected = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales), dtype=torch.float32).numpy()
    found = decoded(tmp_path, MXFP4, {"down_proj_blocks": blocks, "down_proj_scales": scales})
    assert found.keys() == {"down_proj"}
    assert_any_slice_is(found["down_proj"], expected)

    settings = compressed({"type": "float", "num_bits": 4, "group_size": 32}, form="mxfp4-pack-quantized")
    found = decoded(tmp_path, settings, {"weight_packed": blocks[0].reshape(5, 64), "weight_scale": scales[0]})
    assert_any_slice_is(found["weight"], expected[0].T)


def int4_tensors():
    """The codes are the values plus 8, from the lowest bits up: -8 to 1 in the first row, and 7 to -2 in the second."""
    words = np.uint32([[0x76543210, 0x98], [0x89ABCDEF, 0x67]]).view(np.int32)
    scales = np.array([[1, 0.5, 2], [-1, 4, 0.25]], BF16)
    return {"w_packed": words, "w_scale": scales, "w_shape": np.int64([2, 10])}


def test_int4_is_unpacked_and_scaled_by_group(tmp_path):
    found = decoded(tmp_path, compressed(INT4), int4_tensors())
    assert found.keys() == {"w"}
    expected = [[-8, -7, -6, -5, -2, -1.5, -1, -0.5, 0, 2], [-7, -6, -5, -4, 12, 8, 4, 0, -0.25, -0.5]]
    assert_any_slice_is(found["w"], expected)


@pytest.mark.parametrize("zeros", [np.int32([[0x79, 0x88, 0xA0]]), np.int8([[1, 0, -8], [-1, 0, 2]])])
def test_int4_subtracts_its_zero_points(tmp_path, zeros):
    found = decoded(tmp_path, compressed(INT4 | {"symmetric": False}), int4_tensors() | {"w_zero_point": zeros})
    expected = [[-9, -8, -7, -6, -2, -1.5, -1, -0.5, 16, 18], [-8, -7, -6, -5, 12, 8, 4, 0, -0.75, -1]]
    assert_any_slice_is(found["w"], expected)


def test_a_slice_decodes_no_more_than_itself(tmp_path):
    tensors = {"w_blocks": np.zeros((64, 256, 8, 16), np.uint8), "w_scales": np.zeros((64, 256, 8), np.uint8)}
    tensor = decoded(tmp_path, MXFP4, tensors)["w"]
    tracemalloc.start()
    shard = tensor.read((slice(None), slice(32, 64)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * shard.nbytes < 4 * np.prod(tensor.shape) / 2


@pytest.mark.parametrize(
    ("settings", "change", "message"),
    [
        (INT4, {"w_scale": None}, "lacks tensor 'w_scale', to decode 'w'"),
        (INT4, {"w_shape": None}, "lacks tensor 'w_shape'"),
        (INT4, {"w_shape": np.int32([2, 17])}, r"'w_shape'.*\(2, 2\), got \(2, 17\)"),
        (INT4, {"w_scale": np.ones((2, 2), BF16)}, r"'w_scale': expected the shape \(2, 3\).*got \(2, 2\)"),
        (INT4, {"w_packed": np.ones((2, 2), np.float32)}, "'w_packed': expected the type I32, got F32"),
        (INT4, {"w": np.ones((2, 10), np.float32)}, "both 'w' and 'w_packed'"),
        (INT4, {"w_zero_point": np.ones((2, 3), np.int32)}, r"'w_zero_point': expected the shape \(1, 3\)"),
        (INT4 | {"symmetric": False}, {}, "lacks tensor 'w_zero_point'"),
    ],
)
def test_bad_int4_files_name_the_tensor(tmp_path, settings, change, message):
    with pytest.raises(jengine.ConfigError, match=message):
        decoded(tmp_path, compressed(settings), {k: x for k, x in (int4_tensors() | change).items() if x is not None})


def test_scales_that_fit_two_of_the_configs_blocks_are_refused(tmp_path):
    tensors = int4_tensors() | {"w_scale": np.ones((2, 2), BF16)}
    with pytest.raises(jengine.ConfigError, match=r"'w_scale'.*both \(1, 5\) and \(1, 8\)"):
        decoded(tmp_path, compressed(INT4 | {"group_size": 5}, INT4 | {"group_size": 8}), tensors)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, f"lacks tensor '{UP}_scale_inv'"),
        ({"_scale_inv": random_scales(4, 12)}, rf"'{UP}_scale_inv': expected the shape \(12, 4\).*got \(4, 12\)"),
        ({"_scale_inv": np.ones((12, 4), np.int32)}, f"'{UP}_scale_inv': expected the type .* got I32"),
        ({"_scale_inv": random_scales(12, 4), "_g_idx": np.int32([0])}, f"unused.*'{UP}_g_idx'"),
        ({"_scale_inv": random_scales(12, 4), "": random_scales(45, 32)}, f"unused.*'{UP}_scale_inv'"),
        ({"_scale_inv": np.full((12, 4), np.nan, np.float32)}, f"'{UP}' holds NaN"),
        ({"_scale_inv": random_scales(12, 4), "": np.full((45, 32), np.nan, E4M3)}, f"'{UP}' holds NaN"),
    ],
)
def test_bad_fp8_files_name_the_tensor(tmp_path, change, message):
    tensors = load_file(write_model(tmp_path, DENSE) / "model.safetensors") | {UP: random_fp8(45, 32)}
    write_config(tmp_path, DENSE | {"quantization_config": fp8([4, 8])})
    save_file(tensors | {UP + suffix: x for suffix, x in change.items()}, tmp_path / "model.safetensors")
    with pytest.raises(jengine.ConfigError, match=message):
        make_engine(jengine.load_model(tmp_path)).init()


def test_quantised_files_need_their_config_and_plain_ones_outlive_it(tmp_path):
    expected = as_fp8(tmp_path, DENSE, [4, 8])
    with pytest.raises(jengine.ConfigError, match="look quantised.*unquantised twin"):
        jengine.load_model(tmp_path, quantization_config=None)
    save_file(expected, tmp_path / "model.safetensors")
    chex.assert_trees_all_equal(read_all(jengine.load_model(tmp_path)), expected, strict=True)


NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        ({"quant_method": "awq", "bits": 4}, "awq"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
        ({"group_size": 64, "bits": 4}, "quant_method None"),
        (fp8([128, 128]) | {"expert_dtype": "fp4"}, "expert_dtype 'fp4'"),
        (compressed(NVFP4, form="nvfp4-pack-quantized"), "nvfp4"),
        (compressed(INT4, NVFP4, form="mixed-precision"), "NVFP4"),
        (compressed(INT4, form="marlin-24"), "marlin-24"),
        (compressed(INT4 | {"num_bits": 8}), "num_bits 8"),
        (compressed(INT4 | {"actorder": "group"}), "g_idx"),
        (compressed(FLOAT8 | {"symmetric": False}), "asymmetric"),
        (compressed(INT4) | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform_config"),
        (compressed(INT4) | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
    ],
)
def test_other_forms_are_refused_from_the_config_alone(tmp_path, settings, named):
    with pytest.raises(jengine.ConfigError, match=f"quantization_config: .*{named}.*unquantised twin"):
        jengine.load_model(write_config(tmp_path, DENSE | {"quantization_config": settings}))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("fp8", "quantization_config: expected a dict"),
        (fp8([128]), "weight_block_size: expected two sizes"),
        (fp8([128, 0]), "weight_block_size: expected a positive integer"),
        (compressed(INT4 | {"group_size": "32"}), "group_size: expected a positive integer"),
        (compressed(INT4) | {"config_groups": ["Linear"]}, "config_groups: expected a dict"),
    ],
)
def test_a_malformed_config_names_the_key(tmp_path, settings, message):
    with pytest.raises(jengine.ConfigError, match=message):
        jengine.load_model(write_config(tmp_path, DENSE | {"quantization_config": settings}))


def test_model_optimizers_own_file_stands_in_for_the_config(tmp_path):
    expected = as_fp8(tmp_path, DENSE, None)
    file = write_config(tmp_path, DENSE) / "hf_quant_config.json"
    file.write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    chex.assert_trees_all_equal(read_all(jengine.load_model(tmp_path)), expected, strict=True)
    file.write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    with pytest.raises(jengine.ConfigError, match="NVFP4.*unquantised twin"):
        jengine.load_model(tmp_path, pretrained=False)


def test_the_config_may_lie_in_text_config(tmp_path):
    expected = as_fp8(tmp_path, TINY_QWEN3_VL, [4, 8])
    text = TINY_QWEN3_VL["text_config"]
    write_config(tmp_path, TINY_QWEN3_VL | {"text_config": text | {"quantization_config": fp8([4, 8])}})
    model = jengine.load_model(tmp_path)
    chex.assert_trees_all_equal(read_all(model), expected, strict=True)
    assert "quantization_config" not in json.dumps(model.config)
    with pytest.raises(jengine.ConfigError, match="awq"):
        jengine.load_model(tmp_path, text_config={"quantization_config": {"quant_method": "awq"}})


def test_shards_hold_the_decoded_weights_and_an_export_is_unquantised(tmp_path):
    expected = as_fp8(tmp_path / "base", DENSE, [4, 12])  # A shard's edge lies within a block.
    engine = make_engine(jengine.load_model(tmp_path / "base"), mesh={"data": 4})
    jengine.export_model(tmp_path / "out", engine, engine.init())
    chex.assert_trees_all_equal(load_file(tmp_path / "out/model.safetensors"), expected, strict=True)
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())


def test_lora_on_a_quantised_base_resumes_and_exports_after_the_base_has_moved(tmp_path, monkeypatch):
    monkeypatch.setattr("jengine.recipes.train.join_mesh", lambda _: make_mesh())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    base, run = tmp_path / "base", tmp_path / "run"
    expected = as_fp8(base, DENSE, [4, 8])
    rows = write_rows(write_tokenizer(base) / "rows.jsonl", [chat("a", "b"), chat("c", "d")])
    settings = {"model.name": base, "data.train": rows, "train.batch_size": 2, "output_dir": run}
    settings |= {"model.lora": {"rank": 2, "alpha": 4, "targets": ["up_proj"]}, "optimizer.learning_rate": 0.1}
    steps = []
    for last in (1, 2):
        jengine.train(settings | {"train.steps": last}, [lambda info: steps.append(info.step)])
    assert steps == [1, 2]

    shutil.move(base, tmp_path / "moved")
    assert main(["export", str(run), str(tmp_path / "out"), "--base", str(tmp_path / "moved")]) == 0
    a, b = (x for _, x in sorted(load_file(run / "adapter/adapter_model.safetensors").items()))
    assert b.any()
    expected[UP] = expected[UP] + np.float32(2) * (b @ a)
    for folder in (run / "model", tmp_path / "out"):
        chex.assert_trees_all_equal(load_file(folder / "model.safetensors"), expected, strict=True)
        assert "quantization_config" not in (folder / "config.json").read_text()


def test_plan_needs_only_the_config(tmp_path, capsys):
    plans = []
    for extra in ({}, {"quantization_config": fp8([128, 128])}):
        assert main(["plan", f"model.name={write_config(tmp_path, DENSE | extra)}", "--devices", "1", "--json"]) == 0
        plans.append(json.loads(capsys.readouterr().out))
    assert plans[0] == plans[1]
