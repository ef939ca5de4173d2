"""Trained rows, LoRA on the embedding and the head, and new tokens, against PEFT and transformers."""

import json
import shutil

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file

import jengine
from jengine import Lora
from jengine.cli.main import main
from jengine.recipes.config.load import load_config
from jengine.recipes.config.parse import parse_assignments
from jengine.recipes.open_model import changes_tokenizer, open_model, open_tokenizer
from support import assert_matches, logprobs_by_datum, make_engine, write_tokenizer
from transformers_reference import load, save_random_model, score

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
EMBEDDING, HEAD, PAD = "model.embed_tokens.weight", "lm_head.weight", 7
ROWS = [257, PAD, 30]
DATUMS = [jengine.Datum.from_tokens(ids) for ids in ([5, 257, 30, PAD, 9, 257, 31, 30], [30, PAD, 260, 257, 4])]
# The tokenizer has 260 tokens and the tables 263 rows, so the last two need new rows.
NEW = ["<a>", "<b>", "<c>", "<d>", "xy"]


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """By whether the head is tied."""
    settings = {"num_hidden_layers": 1, "pad_token_id": PAD}
    return {
        tied: write_tokenizer(
            save_random_model(tmp_path_factory.mktemp("base"), "llama", tie_word_embeddings=tied, **settings)
        )
        for tied in (True, False)
    }


def save_adapter(base, folder, *, save_embedding_layers="auto", **settings):
    """By PEFT, with every trained tensor moved from its start."""
    torch.manual_seed(1)
    model = peft.get_peft_model(load(base), peft.LoraConfig(r=2, lora_alpha=3, **settings))
    with torch.no_grad():
        for tensor in (x for x in model.parameters() if x.requires_grad):
            tensor += 0.1 * torch.randn_like(tensor)
    model.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return folder


def in_our_names(gradients):
    found = {}
    for name, x in gradients.items():
        module, _, end = name.removeprefix("base_model.model.").replace(".default", "").rpartition(".")
        if end == "trainable_tokens_delta":
            found[module.replace("token_adapter", "lora_rows.weight")] = x[np.argsort(ROWS)]
        elif end.startswith("lora_embedding"):
            found[f"{module}.lora_{'B' if end.endswith('A') else 'A'}.weight"] = x.T
        else:
            found[f"{module}.{end}"] = x
    return found


def plain_logprobs(model, weights, datums=DATUMS):
    @jax.jit
    def run(weights):
        logits = [jengine.apply(model, weights, one.model_inputs["input_ids"]) for one in datums]
        targets = [one.loss_fn_inputs["target_tokens"] for one in datums]
        return {n: jax.nn.log_softmax(x)[np.arange(len(x)), targets[n]] for n, x in enumerate(logits)}

    return run(weights)


def first_weights(model):
    """Without an engine, which would compile."""
    names = model.architecture.tensors
    return {name: model.preset[name] if name in model.preset else model.source.read(name, ()) for name in names}


@pytest.mark.parametrize(
    ("tied", "settings", "mesh"),
    [
        (True, {"target_modules": ["q_proj"], "trainable_token_indices": ROWS}, {"data": 2}),
        (False, {"target_modules": ["q_proj"], "trainable_token_indices": {"embed_tokens": ROWS, "lm_head": ROWS}}, {}),
        (True, {"target_modules": ["embed_tokens", "lm_head"]}, {}),
    ],
    ids=["tied-rows", "untied-rows", "tied-adapters"],
)
def test_gradients_and_trained_exports_match_peft(bases, tmp_path, tied, settings, mesh):
    base = bases[tied]
    adapter = save_adapter(base, tmp_path / "start", **settings)
    engine = make_engine(jengine.load_model(base, lora=adapter), optax.sgd(0.01), mesh, max_grad_norm=None)
    state, result = engine.forward_backward(engine.init(), DATUMS)
    logprobs, gradients = score(base, DATUMS, adapter=adapter)
    assert_matches(logprobs_by_datum(result.outputs), logprobs, 1e-4)
    assert_matches(engine.gradients(state), gradients := in_our_names(gradients), 1e-4)

    before = engine.weights(state)
    state, _ = engine.optim_step(state)
    moved = {name: (before[name] - x) / 0.01 for name, x in engine.weights(state).items() if name in gradients}
    assert_matches(moved, {name: x * (16 if "lora_rows" in name else 1) for name, x in gradients.items()}, 1e-3)
    found = plain_logprobs(engine.model, engine.weights(state))
    jengine.export_adapter(tmp_path / "adapter", engine, state)
    jengine.export_model(tmp_path / "merged", engine, state)
    assert_matches(found, score(base, DATUMS, backward=False, adapter=tmp_path / "adapter")[0], 1e-4)
    assert_matches(found, score(tmp_path / "merged", DATUMS, backward=False)[0], 1e-4)
    assert (HEAD in load_file(tmp_path / "merged/model.safetensors")) == ("lm_head" in str(settings))


@pytest.mark.parametrize(
    ("tied", "settings"),
    [
        (True, {"save_embedding_layers": True}),
        (True, {"save_embedding_layers": True, "trainable_token_indices": ROWS}),
        (True, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (True, {"modules_to_save": ["embed_tokens"]}),
        (True, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        (True, {"trainable_token_indices": {"embed_tokens": ROWS, "lm_head": [31]}}),
        (True, {"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}),
        (False, {"trainable_token_indices": ROWS}),
        (False, {"target_modules": ["lm_head"], "modules_to_save": ["embed_tokens"]}),
    ],
    ids=str,
)
def test_the_ways_in_which_peft_saves_tables_score_as_in_peft(bases, tmp_path, tied, settings):
    adapter = save_adapter(bases[tied], tmp_path, **{"target_modules": ["q_proj"]} | settings)
    model = jengine.load_model(bases[tied], lora=adapter)
    expected, _ = score(bases[tied], DATUMS[:1], backward=False, adapter=adapter)
    assert_matches(plain_logprobs(model, first_weights(model), DATUMS[:1]), expected, 1e-4)
    if settings == {"save_embedding_layers": True}:
        assert all("q_proj" in name for name in model.architecture.trainable)


@pytest.mark.parametrize("tied", [True, False])
def test_new_tokens_take_spare_rows_then_new_ones_and_start_from_their_pieces(bases, tied):
    model = jengine.load_model(bases[tied], new_tokens=[*NEW, "<|end|>"])
    tokenizer, stored = (
        transformers.AutoTokenizer.from_pretrained(bases[tied]),
        load_file(bases[tied] / "model.safetensors"),
    )
    assert model.config["vocab_size"] == 265
    for name in {EMBEDDING, HEAD} & stored.keys():
        expected = np.concatenate([stored[name][:260], [stored[name][tokenizer.encode(x)].mean(axis=0) for x in NEW]])
        np.testing.assert_array_equal(model.source.read(name, ()), expected)
        for index in (slice(259, 264), slice(8, 16)), (slice(264, 265), slice(None)), (slice(None), slice(0, 8)):
            np.testing.assert_array_equal(model.source.read(name, index), expected[index])
    assert jengine.load_model(bases[tied], new_tokens=NEW[:2]).config["vocab_size"] == 263


@pytest.mark.parametrize(
    ("tied", "lora"),
    [(False, None), (True, Lora(2, 3, ["q_proj"], tokens=["<|end|>"])), (True, Lora(2, 3, ["lm_head"]))],
    ids=["whole", "rows", "rows-and-adapter"],
)
def test_new_tokens_reach_checkpoints_and_exports_after_the_base_is_gone(bases, tmp_path, tied, lora):
    base = shutil.copytree(bases[tied], tmp_path / "base")
    (base / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 3}))
    engine = make_engine(jengine.load_model(base, new_tokens=NEW, lora=lora))
    shutil.rmtree(base)
    state, rng = engine.init(), np.random.default_rng(0)
    trained = engine.model.architecture.trainable
    state.params.update({name: state.params[name] + rng.normal(0, 0.1, state.params[name].shape) for name in trained})
    jengine.save_checkpoint(tmp_path / "saved", engine, state)
    chex.assert_trees_all_equal(
        engine.weights(jengine.load_checkpoint(tmp_path / "saved", engine)), engine.weights(state)
    )
    jengine.export_model(tmp_path / "model", engine, state)
    if lora:
        jengine.export_adapter(tmp_path / "adapter", engine, state)

    datums = [jengine.Datum.from_tokens([5, 264, 260, 257, 263, 264])]
    found = plain_logprobs(engine.model, engine.weights(state), datums)
    assert_matches(found, score(tmp_path / "model", datums, backward=False)[0], 1e-4)
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "model").top_k == 3
    shutil.copytree(bases[tied], base)
    assert main(["export", str(tmp_path / "saved"), str(tmp_path / "again")]) == 0
    chex.assert_trees_all_equal(*(load_file(tmp_path / x / "model.safetensors") for x in ("model", "again")))
    for folder in ("model", "again", *(["adapter"] if lora else [])):
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / folder)
        assert tokenizer.encode("".join(NEW)) == [260, 261, 262, 263, 264]
        assert not tokenizer.decode([260, 264], skip_special_tokens=True)
    if lora is None:
        return

    assert sorted(engine.model.lora.tokens) == [*([257] if lora.tokens else []), 260, 261, 262, 263, 264]
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    ids = torch.tensor(datums[0].model_inputs["input_ids"]).long()
    picked = theirs(ids[None]).logits[0].log_softmax(-1)[range(5), datums[0].loss_fn_inputs["target_tokens"]]
    assert_matches(found, {0: picked.detach().numpy()}, 1e-4)
    config = load_config({"model.name": base, "model.adapter": tmp_path / "adapter", "data.train": "rows.jsonl"})
    again = open_model(config.model, pretrained=True)
    assert_matches(plain_logprobs(again, first_weights(again), datums), found, 1e-4)
    assert changes_tokenizer(config) and open_tokenizer(config, again).encode("xy") == [264]


def test_a_token_that_only_the_tokenizer_has_gets_a_row_and_so_do_those_before_it(bases):
    model = jengine.load_model(bases[True], pretrained=False, vocab_size=257, new_tokens="<|call|>", lora=Lora())
    assert (model.config["vocab_size"], model.lora.tokens) == (260, (257, 258, 259))


def test_an_export_refuses_a_tokenizer_without_the_new_tokens(bases, tmp_path):
    engine = make_engine(jengine.load_model(bases[True], new_tokens="<a>", lora=Lora(targets="q_proj")))
    state, tokenizer = engine.init(), transformers.AutoTokenizer.from_pretrained(bases[True])
    for export in jengine.export_model, jengine.export_adapter:
        with pytest.raises(jengine.ConfigError, match="tokenizer: it lacks the model's new tokens"):
            export(tmp_path, engine, state, tokenizer=tokenizer)
    tokenizer.add_tokens(["<a>"], special_tokens=True)
    jengine.export_model(tmp_path, engine, state, tokenizer=tokenizer)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).encode("<a>") == [260]


def test_a_checkpoint_of_other_tokens_rows_is_refused(bases, tmp_path):
    first, second = (
        make_engine(jengine.load_model(bases[True], lora=Lora(targets="q_proj", tokens=x))) for x in (3, 4)
    )
    jengine.save_checkpoint(tmp_path, first, first.init())
    with pytest.raises(jengine.CheckpointError, match="lora 'tokens': expected"):
        jengine.load_checkpoint(tmp_path, second)


@pytest.mark.meshes
def test_the_gradient_on_a_large_mesh_and_samples_match_the_plain_pass(tmp_path):
    base = save_random_model(tmp_path, "llama", pad_token_id=PAD)
    model = jengine.load_model(base, lora=Lora(2, 3, ["embed_tokens", "lm_head"], tokens=[*ROWS, 9]))
    rng, shapes = np.random.default_rng(0), model.architecture.tensors
    model.preset.update({x: rng.normal(0, 0.1, shapes[x].shape).astype("f4") for x in model.architecture.trainable})
    engine = make_engine(model, mesh={"pipeline": 2, "context": 2, "data": 2})
    state, _ = engine.forward_backward(engine.init(), DATUMS)
    weights = first_weights(model)

    def loss(trained):
        return -jnp.concatenate(list(plain_logprobs(model, weights | trained).values())).mean()

    assert_matches(engine.gradients(state), jax.grad(loss)(dict(model.preset)))
    [reply] = jengine.sample(engine, state, [[5, 257, 30]], max_tokens=3, key=0)
    expected = plain_logprobs(model, weights, [jengine.Datum.from_tokens([5, 257, 30, *reply.tokens])])[0]
    assert_matches({0: reply.logprobs}, {0: expected[2:]})


def test_tokens_are_read_from_a_command_line(bases):
    for text, ids in ("[<|end|>]", (257,)), ("<|end|>", (257,)), ("[3, '3', ' ']", (3, 18, 220)), ("[]", None):
        settings = parse_assignments([f"model.lora.tokens={text}"]) | {"model.name": bases[True], "data.train": "rows"}
        assert open_model(load_config(settings).model, pretrained=False).lora.tokens == ids


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"new_tokens": [""]}, "new_tokens: expected a list of texts"),
        ({"new_tokens": [3]}, "new_tokens: expected a list of texts"),
        ({"new_tokens": ["<a>"], "lora": "adapter"}, "an adapter brings its own tokens"),
    ],
)
def test_bad_new_tokens_are_refused(bases, settings, message):
    with pytest.raises(jengine.ConfigError, match=message):
        jengine.load_model(bases[True], **settings)
