"""A row costs in proportion to what is kept of it, and a template that would never finish is refused."""

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

import jengine
from data_support import datums_of, exchange, renderer_of, reply, shown, user
from jengine.data import encoding
from jengine.data.chat import Renderer
from jengine.io import template_check
from jengine.io.tokenizer import load_tokenizer
from support import CHATML, chat, write_tokenizer


@pytest.fixture
def render(tiny_folder):
    return renderer_of(tiny_folder)


def spy_on(monkeypatch, tokenizer, method):
    """A list that gains the length of the first argument of each call."""
    lengths, inner = [], getattr(type(tokenizer), method)

    def counting(self, given, **settings):
        lengths.append(len(given))
        return inner(self, given, **settings)

    monkeypatch.setattr(type(tokenizer), method, counting)
    return lengths


@pytest.mark.parametrize("form", ["text", "reply", "many turns"])
def test_a_huge_row_is_tokenised_only_near_its_start(render, monkeypatch, caplog, form):
    words = "ab " * 400_000
    row, expected = {
        "text": ({"text": words}, "a«" + words[1:64] + "»"),
        "reply": (chat("q", words), exchange("q", "").partition("«")[0] + "«" + words[:44] + "»"),
        "many turns": (chat(*["q", words[:3000]] * 400), exchange("q", "").partition("«")[0] + "«" + words[:44] + "»"),
    }[form]
    characters = spy_on(monkeypatch, render.tokenizer, "__call__")
    assert shown(render, row, max_length=64) == [expected]
    assert sum(characters) <= 2 * 2**17 and "cut to max_length=64, which loses most of the row" in caplog.text


def test_a_huge_prompt_is_skipped_or_refused_like_any_long_one(render, caplog):
    rows = chat("ab " * 100_000, "b"), chat("q", "b")
    assert len(shown(render, *rows, max_length=64)) == 1 and "skipped, with no target within" in caplog.text
    with pytest.raises(jengine.DatumError, match=r"more than \d+ tokens, over max_length=64"):
        shown(render, *rows, max_length=64, overlong="error")


@pytest.mark.parametrize(
    "kind", [pre_tokenizers.ByteLevel(), pre_tokenizers.Metaspace(prepend_scheme="first")], ids=type
)
def test_chunks_give_the_whole_texts_tokens(monkeypatch, kind):
    words = np.random.default_rng(0).choice(["the ", "tide", "s ", "é", "𝄞", "\n\n", "  ", "12", "a" * 30], 3000)
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer = kind
    inner.train_from_iterator([text := "".join(words)], trainers.BpeTrainer(vocab_size=40, show_progress=False))
    monkeypatch.setattr(encoding, "_CHUNK", 700)
    monkeypatch.setattr(encoding, "_OVERLAP", 200)
    found, expected = encoding.encode(PreTrainedTokenizerFast(tokenizer_object=inner), text), inner.encode(text)
    assert found.ids.tolist() == expected.ids and found.ends.tolist() == [end for _, end in expected.offsets]


def long_chat(exchanges):
    return chat(*(f"{side}{number}" for number in range(exchanges) for side in "qa"))


def test_twice_the_turns_render_about_twice_the_messages(render, monkeypatch):
    messages, totals = spy_on(monkeypatch, render.tokenizer, "apply_chat_template"), []
    for count in (60, 120):
        assert shown(render, long_chat(count), max_length=9999) == [
            "".join(exchange(f"q{n}", f"a{n}") for n in range(count))
        ]
        totals.append(sum(messages) - sum(totals))
    assert totals[1] < 2.3 * totals[0]


def test_a_long_chat_is_right_under_a_template_that_numbers_its_turns(tmp_path):
    render = Renderer(load_tokenizer(write_tokenizer(tmp_path, CHATML.replace("<|end|>\n", "<|end|>{{ loop.index }}"))))
    [text] = shown(render, long_chat(30), max_length=9999)
    assert [piece.partition("»")[0] for piece in text.split("«")[1:]] == [f"a{n}<|end|>" for n in range(30)]


def test_a_sample_for_each_turn_stops_at_the_limit(render, monkeypatch, caplog):
    messages = spy_on(monkeypatch, render.tokenizer, "apply_chat_template")
    assert len(shown(render, long_chat(500), max_length=64, turns="each")) == 2
    assert sum(messages) < 500 and "its last turns are skipped" in caplog.text


@pytest.mark.parametrize("limit", [2, 5, 11, 12])
def test_a_split_document_trains_each_target_once(render, caplog, limit):
    datums = datums_of(render, {"text": "abcdefghijk"}, max_length=limit, overlong="split")
    assert max(len(x.model_inputs["input_ids"]) for x in datums) == limit - 1 and not caplog.text
    targets = np.concatenate([x.loss_fn_inputs["target_tokens"][x.loss_fn_inputs["weights"] > 0] for x in datums])
    assert render.tokenizer.decode(targets) == "bcdefghijk<|end|>"


def test_split_keeps_the_masks_of_token_rows_and_only_cuts_a_chat(render, caplog):
    row = {"input_ids": [1, 2, 3, 4, 5, 6, 7], "loss_mask": [1, 0, 1, 0, 0, 1, 1]}
    datums = datums_of(render, row, max_length=3, overlong="split")
    assert [(x.model_inputs["input_ids"].tolist(), x.loss_fn_inputs["weights"].tolist()) for x in datums] == [
        ([1, 2], [0, 1]),
        ([5, 6], [1, 1]),
    ]
    assert len(shown(render, {"messages": [user("q"), reply("b" * 99)]}, max_length=32, overlong="split")) == 1
    assert "cut to max_length=32" in caplog.text


@pytest.mark.parametrize(
    "template",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% set x = namespace(s='ab') %}{% for _ in range(64) %}{% set x.s = x.s ~ x.s %}{% endfor %}",
    ],
    ids=["time", "memory"],
)
def test_a_template_that_would_never_finish_is_refused(tmp_path, monkeypatch, template):
    monkeypatch.setattr(template_check, "_SECONDS", 1)
    with pytest.raises(jengine.ConfigError, match=f"the chat template of {tmp_path} takes over .* look for a loop"):
        load_tokenizer(write_tokenizer(tmp_path, template))
