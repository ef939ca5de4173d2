"""The forms of a row. All rows are model-written."""

import numpy as np
import pytest

import jengine
from data_support import exchange, load, renderer_of, texts
from jengine.data.formats import parse_row
from support import chat, write_rows, write_tokenizer

SYSTEM = "<|start|>system\ns<|end|>\n"
MESSAGES = chat("a", "b")["messages"]


@pytest.fixture
def render(tiny_folder):
    return renderer_of(tiny_folder)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"conversations": [{"from": "Human", "value": "a"}, {"from": "GPT", "value": "b"}]}, exchange("a", "b")),
        ({"conversations": MESSAGES, "system": "s", "text": "other"}, SYSTEM + exchange("a", "b")),
        ({"messages": '[{"Role": "user", "content": "a"}, {"role": "model", "content": "b"}]'}, exchange("a", "b")),
        ({"instruction": "a", "input": "", "output": "b", "text": "### a"}, exchange("a", "b")),
        ({"instruction": "a", "input": float("nan"), "output": "b"}, exchange("a", "b")),
        ({"instruction": "a", "input": "c", "output": "b", "system": "s"}, SYSTEM + exchange("a\n\nc", "b")),
        ({"instruction": "a", "context": "c", "response": "b"}, exchange("a\n\nc", "b")),
        ({"instruction": "a", "output": "b", "history": [["c", "d"]]}, exchange("c", "d") + exchange("a", "b")),
        ({"input": "a", "output": "b"}, exchange("a", "b")),
        ({"prompt": "a", "completion": "b", "answer": "c"}, exchange("a", "b")),
        ({" Question": "a", "ANSWER": 72, "system_prompt": "s"}, SYSTEM + exchange("a", "72")),
        (
            {"prompt": chat("c", "d", "a")["messages"], "completion": MESSAGES[1:]},
            exchange("c", "d").replace("«", "").replace("»", "") + exchange("a", "b"),
        ),
        ({"conversation": MESSAGES, "rejected": False}, exchange("a", "b")),
        ({"text": "abc", "answer": "no prompt"}, "a«bc<|end|>»"),
    ],
)
def test_each_form_trains_its_replies(tmp_path, render, row, expected):
    assert texts(write_rows(tmp_path / "rows.jsonl", [row]), render) == [expected]


@pytest.mark.parametrize(
    "prompt", [{"instruction": "a", "history": [["c", "d"]]}, {"conversation": chat("c", "d", "a")["messages"]}]
)
def test_a_pair_keeps_the_turns_before_its_prompt(prompt):
    sides = parse_row(prompt | {"chosen": "y", "rejected": "n"}, {}).examples
    assert ["".join(message["content"] for message in side["messages"]) for side in sides] == ["cday", "cdan"]


def test_named_columns_win_over_those_with_a_usual_name(tmp_path, render):
    path = write_rows(tmp_path / "rows.jsonl", [{"Text": "a", "label": "b", "answer": "c", **chat("d", "e")}])
    assert texts(path, render, columns={"prompt": "text", "completion": "Label"}) == [exchange("a", "b")]
    assert texts(path, render, columns={"text": "answer"}) == ["c«<|end|>»"]
    with pytest.raises(jengine.ConfigError, match="data.columns.system: found no column 'lable'"):
        load(path, render, columns={"system": "lable"})
    with pytest.raises(jengine.DatumError, match="line 1: .*there is no column 'txet'"):
        load(write_rows(path, [{"a": "b"}]), render, columns={"text": "txet"})


def test_without_a_template_a_completion_follows_its_prompt(tmp_path):
    rows = [{"prompt": "1+1=", "completion": "2"}, {"question": "é?", "answer": "b"}]
    found = texts(write_rows(tmp_path / "rows.jsonl", rows), renderer_of(write_tokenizer(tmp_path, None)))
    assert found == ["1+1=«2<|end|>»", "é?\n«b<|end|>»"]


@pytest.mark.parametrize(
    ("row", "weights"),
    [
        ({"input_ids": [5, 257, 7, 8]}, [1, 1, 1]),
        ({"input_ids": [5, 257, 7, 8], "labels": [-100, -100, 7, 8], "text": "other"}, [0, 1, 1]),
        ({"input_ids": "[5.0, 257, 7, 8]", "weights": [9, 0.5, 0, 2]}, [0.5, 0, 2]),
        ({"input_ids": [5, 257, 7, 8], "loss_mask": [False, True, True, False]}, [1, 1, 0]),
        ({"input_ids": [257, 5, 257, 7, 8, 257], "attention_mask": [0, 1, 1, 1, 1, 0]}, [1, 1, 1]),
        ({"input_ids": [5, 257, 7], "target_tokens": [257, 7, 8], "weights": [1, 0, 3]}, [1, 0, 3]),
    ],
)
def test_token_ids_are_trained_as_they_are(tmp_path, render, row, weights):
    [[datum]] = load(write_rows(tmp_path / "rows.jsonl", [row]), render).values()
    np.testing.assert_equal(datum.model_inputs, {"input_ids": [5, 257, 7]})
    np.testing.assert_equal(datum.loss_fn_inputs, {"target_tokens": [257, 7, 8], "weights": weights})


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "a", "answer": "b", "response": "c"}, "either 'response' or 'answer' .* data.columns.completion"),
        ({"instruction": "a", "output": None, "text": "a"}, "output: expected a string, got None"),
        ({"question": None, "answer": "b"}, "question: expected a string"),
        ({"question": "a", "answer": 1.5}, "answer: expected a string"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, "history: expected"),
        ({"text": "a", "Text": "b"}, "differ only in case"),
        ({"messages": MESSAGES, "tools": "none"}, "tools: expected a list"),
        ({"input_ids": [1, 2.5]}, "input_ids: expected a list of integers"),
        ({"input_ids": [1, -2]}, r"input_ids\[1\]: expected a token id"),
        ({"input_ids": [1, 2**32 + 1]}, r"input_ids\[1\]: expected a token id"),
        ({"input_ids": [1, 263]}, "id 263, outside the model's vocabulary of 263"),
        ({"input_ids": [1, 2], "labels": [2, -100]}, r"labels\[0\]: expected the token, not shifted"),
        ({"input_ids": [1, 2], "target_tokens": [1, 2]}, r"target_tokens\[0\]: expected the next"),
        ({"input_ids": [1, 2], "weights": [1]}, "weights: expected 2 values"),
        ({"input_ids": [1, 2], "weights": [1, float("nan")]}, r"weights\[1\]: expected a finite weight"),
    ],
)
def test_a_row_that_could_be_misread_is_refused_or_on_request_skipped(tmp_path, render, caplog, row, message):
    path = write_rows(tmp_path / "rows.jsonl", [{"text": "fine"}, row, row])
    with pytest.raises(jengine.DatumError, match=f"rows.jsonl, line 2: .*{message}"):
        load(path, render, vocab_size=263)
    assert list(load(path, render, vocab_size=263, skip_broken=True)) == [1]
    assert "lines 2, 3: skipped as broken (2 rows); the first: " in caplog.text


def test_each_policy_for_long_rows_says_what_it_loses(tmp_path, render, caplog):
    path = write_rows(tmp_path / "rows.jsonl", [{"text": "a" * n} for n in (7, 8, 20)])
    assert texts(path, render, max_length=8) == ["a«aaaaaa<|end|>»", "a«aaaaaaa»", "a«aaaaaaa»"]
    assert "lines 2, 3: cut to max_length=8, which loses 14 target" in caplog.text
    assert list(load(path, render, max_length=8, overlong="skip")) == [1]
    assert "lines 2, 3: skipped, as longer than max_length=8, which loses 28 target" in caplog.text
    with pytest.raises(jengine.DatumError, match="line 2: 9 tokens, over max_length=8"):
        load(path, render, max_length=8, overlong="error", skip_broken=True)
