"""Qwen4. tests/test_families.py has its text models' gradients against transformers."""

import jax
import numpy as np
import optax
import pytest
import torch
import transformers
from safetensors.numpy import load_file

import jengine
from jengine.planning.memory import memory
from jengine.planning.run import Run
from jengine.testing import check_family
from jengine_models.layers.ngram_hash import HASH_DEFAULTS, NgramHash
from resharding import assert_continues, save_in_a_window, write_model
from support import (
    NGRAMS,
    QWEN4,
    SHARED_EXPERT,
    TINY,
    assert_matches,
    logprobs_by_datum,
    make_engine,
    random_datums,
    write_config,
    write_tokenizer,
)
from test_gemma import assert_fp8_matches_one_datum_at_a_time
from test_hybrid import WITH_IMAGES, assert_both_exports_match_transformers, rewrite
from test_lora import assert_exports_score_alike, save_random_adapter
from test_sampling import assert_greedy_equals_transformers
from transformers_reference import save_random_model, score
from vision_support import TINY_QWEN3_5_MOE

SETTINGS = QWEN4 | SHARED_EXPERT | NGRAMS
CONFIG = TINY | SETTINGS | {"model_type": "qwen4_moe_text"}
DATUMS = random_datums(0, [5, 1, 64, 33, 2, 40])


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("base"), "qwen4_moe_text", **SETTINGS)


def load(folder, config):
    return jengine.load_model(write_config(folder, config), pretrained=False)


def test_with_images_gradients_and_exports_match_transformers(tmp_path):
    """As Qwen3.8-Flash-Next is published: fused experts, the table in parts, and a predictor."""
    text = (
        SETTINGS
        | {"mtp_num_hidden_layers": 1}
        | {"rope_parameters": TINY_QWEN3_5_MOE["text_config"]["rope_parameters"]}
    )
    config = TINY_QWEN3_5_MOE | {"model_type": "qwen4_exp", "text_config": TINY_QWEN3_5_MOE["text_config"] | text}
    source = save_random_model(tmp_path / "source", **config, fused=True)
    table = "model.language_model.layers.0.ple.ple_embedding.ngram_embedding"

    def in_parts(tensors):
        parts = np.split(tensors.pop(f"{table}.weight"), [62, 124])
        return tensors | {f"{table}.shard_{number}.weight": part for number, part in enumerate(parts)}

    rewrite(source, lambda held: in_parts(held) | {"mtp.fc_hidden.weight": np.ones((2, 2), np.float32)})
    engine = make_engine(jengine.load_model(source), optax.sgd(0.5), {"context": 2})
    logprobs, gradients = score(source, WITH_IMAGES, fused=True)
    state, result = engine.forward_backward(engine.init(), WITH_IMAGES)
    assert_matches(logprobs_by_datum(result.outputs), logprobs, 1e-4)
    assert_matches(engine.gradients(state), in_parts(gradients), 1e-4)
    assert_both_exports_match_transformers(engine, state, WITH_IMAGES, tmp_path)


@pytest.mark.parametrize("model_type", ["qwen4", "qwen4_moe"])
def test_a_config_that_gives_no_size_has_transformers_tensors_and_rotation(tmp_path, model_type):
    given = {"text_config": {"ple_layer_ids": [5, 2], "eos_token_id": 0}} if model_type == "qwen4_moe" else {}
    ours = load(tmp_path, {"model_type": model_type, **given}).architecture
    with torch.device("meta"):
        theirs = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.from_pretrained(tmp_path))
    assert {name: x.shape for name, x in ours.tensors.items()} == {
        n: tuple(x.shape) for n, x in theirs.named_parameters()
    }
    assert ours.positional.frequencies.shape == theirs.model.language_model.rotary_emb.inv_freq.shape


def test_the_hash_has_flash_nexts_stored_numbers_and_all_64_bits():
    hashed = NgramHash.read(HASH_DEFAULTS | {"vocab_size": 248320, "eos_token_id": [7, 8]}, table=0)
    assert hashed.multipliers == (23703573157769, 20109073645365, 8052911324071)
    assert (hashed.sizes[:3], sum(hashed.sizes)) == ((20000003, 20000023, 20000033), 320001446)
    ids = np.random.default_rng(0).integers(8, 248320, (100, 3))
    ids[:3] = [248319] * 3, [7, 9, 9], [9, 7, 9]
    products = np.where(ids[:, [1]] == 7, ids * [1, 0, 0] + [0, 7, 7], ids) * np.int64(hashed.multipliers)
    expected = np.bitwise_xor.accumulate(products, axis=1)[:, 1:].repeat(8, axis=1) % hashed.sizes + hashed.offsets
    np.testing.assert_array_equal(jax.jit(hashed.rows)(ids), expected)


def test_a_hash_that_differs_from_the_files_is_refused(base, tmp_path):
    with pytest.raises(jengine.ConfigError, match=r"layer_multipliers' differs from what the config gives"):
        jengine.load_model(base, seed=5)
    write_tokenizer(write_config(tmp_path, CONFIG))
    with pytest.raises(jengine.ConfigError, match="vocabulary cannot grow past 263"):
        jengine.load_model(tmp_path, pretrained=False, new_tokens=[f"<{number}>" for number in range(4)])


def test_an_export_of_random_weights_has_transformers_hash(base, tmp_path):
    engine = make_engine(load(tmp_path, CONFIG))
    jengine.export_model(tmp_path / "export", engine, engine.init())
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (tmp_path / "export", base))
    integers = [{name: x.tolist() for name, x in held.items() if x.dtype == np.int64} for held in (ours, theirs)]
    assert len(integers[0]) == 3 and integers[0] == integers[1]


def test_a_mesh_that_cannot_split_the_table_is_refused(tmp_path):
    with pytest.raises(jengine.ConfigError, match="184 rows of a table and 6 experts do not divide over 3 shards"):
        make_engine(load(tmp_path, CONFIG | {"num_experts": 6}), mesh={"expert": 3})


def test_pefts_adapter_on_all_linears_is_read_and_a_new_one_leaves_the_indexer_alone(base, tmp_path):
    adapter = save_random_adapter(base, tmp_path / "start", target_modules="all-linear")
    engine = make_engine(jengine.load_model(base, lora=adapter), optax.sgd(1.0), max_grad_norm=None, donate=False)
    state, _ = engine.forward_backward(engine.init(), DATUMS)
    assert_exports_score_alike(engine, engine.optim_step(state)[0], tmp_path)
    before, after = (load_file(folder / "adapter_model.safetensors") for folder in (adapter, tmp_path / "adapter"))
    moved = {name.replace(".weight", ".default.weight"): x - after[name] for name, x in before.items()}
    of_indexer = [moved.pop(name) for name in list(moved) if ".indexer." in name]
    assert len(of_indexer) == 2 and not any(x.any() for x in of_indexer)
    assert_matches(moved, score(base, DATUMS, adapter=adapter)[1], 1e-4)
    assert not any(".indexer." in name for name in jengine.load_model(base, lora=jengine.Lora()).architecture.adapters)


def test_greedy_samples_of_prompts_of_many_lengths_equal_transformers(base):
    engine = make_engine(jengine.load_model(base))
    assert_greedy_equals_transformers(engine, engine.init())


@pytest.mark.meshes
def test_the_blocks_pass_check_family(tmp_path):
    """Together these meshes have every axis, both context strategies and every recomputation."""
    base = save_random_model(tmp_path, "qwen4_moe_text", **SETTINGS | {"tie_word_embeddings": False})
    # The n-grams' gate takes the root of a score, which magnifies rounding near 0. A common offset keeps it from there.
    offset = (".embed_tokens.", ".ngram_embedding.", ".key_proj.")
    rewrite(base, lambda held: {n: x + np.float32(0.3) if any(p in n for p in offset) else x for n, x in held.items()})
    meshes = [{"context": 2, "data": 2, "expert": 2}, {"context": 2, "tensor": 2}]
    meshes += [{"pipeline": 2, "replica": 2, "expert": 2}]
    check_family(base, meshes=meshes)


@pytest.mark.meshes
def test_fp8_leaves_the_streams_and_the_indexer_alone_and_matches_one_datum_at_a_time(tmp_path):
    wide = {"hc_lowrank": 16, "indexer_head_dim": 16, "intermediate_size": 48, "initializer_range": 0.05}
    folder = write_model(tmp_path, TINY | QWEN4 | wide | {"model_type": "qwen4_text"})
    casts = jengine.load_model(folder, fp8="delayed").architecture.casts
    assert casts and not any("hyper_connection" in name or "indexer" in name for name in casts)
    assert_fp8_matches_one_datum_at_a_time(folder, {"data": 2})


@pytest.mark.meshes
def test_a_checkpoint_goes_on_under_another_mesh(base, tmp_path):
    assert_continues(save_in_a_window(jengine.load_model(base), tmp_path), {"expert": 2})


def test_the_flop_count_stops_at_the_budget_and_leaves_out_the_table(base):
    flops = jengine.load_model(base).architecture.flops_per_token
    larger = jengine.load_model(base, pretrained=False, ngram_vocab_size_base=4000).architecture
    assert larger.flops_per_token(0) == flops(0)
    # In a Datum of 48 tokens a query sees 10.5 keys on average, and the indexer scores 8 groups, forwards only.
    assert flops(24) - flops(0) == 6 * 10.5 * 2 * 64 + 2 * 8 * 2 * 12


def test_the_plan_counts_a_bit_for_each_query_and_key(base):
    run = Run(jengine.load_model(base, pretrained=False), {}, 1, 8192, 8192)
    assert memory(run)["indexers' selections"] == 3 * 8192**2 // 8


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hc_count": 1}, "hc_count: expected an integer of at least 2"),
        ({"indexer_budget": 10}, "indexer_budget: expected a multiple of indexer_compress_ratio=3"),
        ({"indexer_head_dim": 6}, "indexer_head_dim: expected at least the 8 that RoPE turns"),
        ({"indexer_kv_heads": 2}, "indexer_kv_heads: only 1"),
        ({"output_gate_type": "relu"}, "output_gate_type"),
        ({"layer_types": ["linear_attention", "sliding_attention"]}, "layer_types: expected .* 'indexed_attention'"),
        ({"ple_layer_ids": [0]}, "ple_layer_ids: expected up to 16 layers from 1 to 2"),
        ({"ple_layer_ids": [2]}, "ple_layer_ids: expected only layers of linear attention"),
        ({"ple_layer_ids": 1}, "ple_layer_ids: expected"),
        ({"ple_embed_dim": 10}, "ple_embed_dim: expected a multiple of the 4 n-gram heads"),
        ({"eos_token_id": None}, "eos_token_id: n-gram embeddings need a token's id"),
        ({"ngram_size": 100}, "ngram_size: expected at most 8"),
        ({"ngram_vocab_size_base": 2**27, "heads_per_ngram": 4}, "ngram_vocab_size_base: expected under"),
    ],
)
def test_a_setting_that_the_layers_do_not_implement_is_refused(tmp_path, settings, message):
    with pytest.raises(jengine.ConfigError, match=message):
        load(tmp_path, CONFIG | settings)
