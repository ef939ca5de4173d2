"""Sampling against transformers, and against the engine's own scores."""

import dataclasses
import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jengine
from jengine.cli.main import main
from jengine.sampling.choose import Draws, choose
from support import DEEPSEEK, VOCAB, compilations, make_engine, rollouts, write_tokenizer
from transformers_reference import load, save_random_model

PROMPTS = [np.random.default_rng(n).integers(VOCAB, size=n).tolist() for n in (40, 1, 33, 7, 70)]


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    engine = make_engine(
        jengine.load_model(write_tokenizer(save_random_model(tmp_path_factory.mktemp("dense"), "qwen3")))
    )
    return engine, engine.init()


def assert_greedy_equals_transformers(engine, state):
    reference = load(engine.model.folder)
    completions = jengine.sample(engine, state, PROMPTS, max_tokens=12, temperature=0, stop_tokens=[])
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        ids = torch.tensor([prompt])
        expected = reference.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=12, eos_token_id=None)
        assert completion.tokens.tolist() == expected[0, len(prompt) :].tolist() and not completion.stopped
    return completions


def assert_rescored_alike(engine, state, completions, temperature):
    loss = jengine.losses.importance_sampling.replace(temperature=temperature)
    statistics = engine.forward(state, list(rollouts(completions)), loss).statistics
    assert [statistics["ratio_min"], statistics["ratio_max"]] == pytest.approx([1, 1], abs=1e-4)


def test_greedy_samples_equal_transformers_and_end_at_a_stop_token(dense):
    whole = assert_greedy_equals_transformers(*dense)
    stop = int(whole[0].tokens[3])
    for before, after in zip(
        whole, jengine.sample(*dense, PROMPTS, max_tokens=12, temperature=0, stop_tokens={stop}), strict=True
    ):
        tokens = before.tokens.tolist()
        assert after.tokens.tolist() == (tokens[: tokens.index(stop) + 1] if stop in tokens else tokens)
        assert after.stopped == (stop in tokens)


def test_samples_are_rescored_alike_and_depend_on_the_key_but_not_on_the_batch(dense):
    def tokens(**settings):
        return [one.tokens.tolist() for one in jengine.sample(*dense, PROMPTS, max_tokens=20, **settings)]

    completions = jengine.sample(*dense, PROMPTS, max_tokens=20, temperature=0.7, top_p=0.8, key=1)
    assert [one.model_inputs["input_ids"].tolist() for one in completions] == [
        [*prompt, *one.tokens[:-1]] for prompt, one in zip(PROMPTS, completions, strict=True)
    ]
    assert_rescored_alike(*dense, completions, 0.7)
    with compilations() as compiled:
        assert tokens(key=1) != tokens(key=2)
    assert not compiled
    assert tokens(key=1) == tokens(key=jax.random.key(1), batch_size=2)
    boxed = {"key": np.array(1), "temperature": jax.numpy.float32(1), "stop_tokens": np.array(3)}
    assert tokens(**boxed, batch_size=np.int64(2)) == tokens(key=1, stop_tokens=[3])


def test_sampling_works_with_64_bit_types_on(dense):
    with jax.enable_x64():
        assert_greedy_equals_transformers(*dense)


def test_an_moe_with_latent_attention_is_served_on_every_axis_and_gives_its_routes(tmp_path):
    model = jengine.load_model(save_random_model(tmp_path, "deepseek_v3", **DEEPSEEK))
    engine = make_engine(model, mesh={"expert": 2, "pipeline": 2, "context": 2})
    completions = assert_greedy_equals_transformers(engine, engine.init())
    with torch.no_grad():
        reference, chosen = load(tmp_path), []
        reference.model.layers[1].mlp.experts.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1]))
        reference(torch.tensor(completions[0].model_inputs["input_ids"])[None])
    routes = completions[0].model_inputs["routed_experts"]
    np.testing.assert_array_equal(np.sort(routes), np.sort(chosen[0].numpy())[:, None].astype(np.int32), strict=True)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "expected"),
    [
        (1.0, 0, 1.0, [0.1, 0.4, 0.2, 0.3]),
        (0.5, 0, 1.0, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        (1.0, 0, 0.65, [0, 4 / 7, 0, 3 / 7]),
        (1.0, 0, 0.75, [0, 4 / 9, 2 / 9, 3 / 9]),
        (1.0, 0, 1e-9, [0, 1, 0, 0]),
        (1.0, 3, 1.0, [0, 4 / 9, 2 / 9, 3 / 9]),
        (1.0, 9, 1.0, [0.1, 0.4, 0.2, 0.3]),
        (1.0, 3, 0.75, [0, 4 / 7, 0, 3 / 7]),  # Of the three, the first two have 7/9.
    ],
)
def test_tokens_are_drawn_as_often_as_the_settings_say(temperature, top_k, top_p, expected):
    shares, draws = np.array([0.1, 0.4, 0.2, 0.3]), 20_000
    logits, keys = jnp.asarray(np.tile(np.log(shares), (draws, 1))), jax.random.split(jax.random.key(0), draws)
    tokens, (logprobs, *_) = jax.jit(choose)(
        logits, keys, Draws(*(np.full(draws, x) for x in (temperature, top_k, top_p)))
    )
    counts = np.bincount(tokens, minlength=4)
    assert counts / draws == pytest.approx(expected, abs=0.015) and (counts > 0).tolist() == [x > 0 for x in expected]
    tempered = shares ** (1 / temperature)
    np.testing.assert_allclose(logprobs, np.log(tempered / tempered.sum())[tokens], rtol=1e-5)


@pytest.mark.parametrize(
    ("prompts", "settings", "message"),
    [
        ([1, 2], {}, r"prompts\[0\]: expected a flat sequence"),
        ("Hello", {}, "prompts: expected a list with a list of token ids"),
        ([[1], []], {}, r"prompts\[1\]: expected a flat sequence of at least one id"),
        ([[1, VOCAB]], {}, r"prompts\[0\] at position 1: expected an id from 0 to 262"),
        ([[1]], {"max_tokens": 10**9}, "at most 131,072 tokens"),
        ([[1]], {"max_tokens": 0}, "max_tokens: expected a positive integer"),
        ([[1]], {"temperature": -1}, "temperature: expected 0"),
        ([[1]], {"top_p": 0}, "top_p: expected a number above 0"),
        ([[1]], {"stop_tokens": ["<|end|>"]}, "stop_tokens: expected"),
        ([[1]], {"key": "one"}, "key: expected a JAX random key"),
    ],
)
def test_a_bad_request_is_refused(dense, prompts, settings, message):
    with pytest.raises(jengine.JengineError, match=message):
        jengine.sample(*dense, prompts, **settings)


def test_a_family_that_does_not_say_that_it_can_be_cached_is_refused(dense):
    model = dense[0].model
    model = dataclasses.replace(model, architecture=dataclasses.replace(model.architecture, attends_only=False))
    with pytest.raises(jengine.ConfigError, match="the qwen3 family does not run from a key-value cache"):
        jengine.sample(make_engine(model), dense[1], PROMPTS)


def test_an_adapter_keeps_its_template_and_overrides_and_chats_as_the_merged_model(
    dense, tmp_path, monkeypatch, capsys
):
    from jengine.io.tokenizer import load_tokenizer

    base = dense[0].model.folder
    model, tokenizer = jengine.load_model(base, lora=jengine.Lora(2), rms_norm_eps=0.1), load_tokenizer(base)
    tokenizer.chat_template = "Note:" + tokenizer.chat_template
    new = make_engine(model)
    jengine.export_adapter(tmp_path / "untrained", new, new.init(), tokenizer=tokenizer)
    rng, specs = np.random.default_rng(0), model.architecture.tensors
    trained = {b: np.float32(0.1 * rng.normal(size=specs[b].shape)) for _, b in model.architecture.adapters.values()}
    engine = make_engine(dataclasses.replace(model, preset=trained))
    state = engine.init()
    jengine.export_adapter(tmp_path / "adapter", engine, state, tokenizer=tokenizer)
    jengine.export_model(tmp_path / "merged", engine, state, tokenizer=tokenizer)
    assert jengine.load_model(base, lora=tmp_path / "adapter").config["rms_norm_eps"] == 0.1
    replies = []
    for folder in ("adapter", "merged", "untrained"):
        monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
        assert main(["chat", str(tmp_path / folder), "--temperature=0", "--max-tokens=12"]) == 0
        replies.append(capsys.readouterr().out)
    assert replies[0] == replies[1] != replies[2]


def test_chat_answers_each_line_with_the_history_before_it(dense, monkeypatch, capsys):
    from jengine.cli.terminal import plain
    from jengine.io.tokenizer import load_tokenizer

    folder = dense[0].model.folder
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n\nMore\n"))
    assert main(["chat", str(folder), "--temperature=0", "--max-tokens=6", "--system=Be"]) == 0
    tokenizer, messages = load_tokenizer(folder), [{"role": "system", "content": "Be"}]
    for text in ("Hi", "More"):
        messages.append({"role": "user", "content": text})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        ids = load(folder).generate(**prompt, max_new_tokens=6, eos_token_id=tokenizer.eos_token_id)
        reply = tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": reply})
    assert capsys.readouterr().out == "".join(plain(message["content"]) + "\n" for message in messages[2::2])
