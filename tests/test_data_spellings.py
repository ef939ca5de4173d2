"""Rows as other trainers write them, and the report of what is not read. All rows are model-written."""

import json

import numpy as np
import pytest

import jengine
from data_support import datums_of, exchange, renderer_of, reply, shown, texts, user
from support import CHATML, chat, write_rows, write_tokenizer

WITH_TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}" + CHATML.replace(
    "{{ m.content }}",
    "{{ '(' ~ m.reasoning_content ~ ')' if m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls %}[{{ call.function.name }} {{ call.function.arguments | tojson }}]{% endfor %}",
)
CITY = {"city": "Oslo"}
CALLED = '[rain {"city": "Oslo"}]'
SCHEMA = {"name": "rain", "parameters": {"type": "object"}}


@pytest.fixture(scope="module")
def render(tmp_path_factory):
    return renderer_of(write_tokenizer(tmp_path_factory.mktemp("tools"), WITH_TOOLS))


def untrained(text):
    return text.replace("«", "").replace("»", "")


def weights_of(render, row, **settings):
    [datum] = datums_of(render, row, **settings)
    return [weight for weight in datum.loss_fn_inputs["weights"].tolist() if weight]


@pytest.mark.parametrize(
    "flag",
    [
        *({key: False} for key in ("train", "training", "trainable", "loss")),
        *({key: 0} for key in ("weight", "loss_scale", "loss_weight", "loss_mask", "step_loss_mask")),
        {"masked": True},
        {"label": False},
        {"Mask": "true"},
        {"train": True, "loss_weight": 0.0},
    ],
    ids=str,
)
def test_a_turn_that_is_marked_in_any_spelling_is_only_context(render, caplog, flag):
    row = {"messages": [user("a"), reply("b", **flag), user("c"), reply("d", masked=False)]}
    assert shown(render, row) == [untrained(exchange("a", "b")) + exchange("c", "d")] and not caplog.text


def test_the_weights_of_a_turn_and_of_a_row_multiply(render):
    row = {"messages": [user("a"), reply("b", weight=0.5), user("c"), reply("d", loss_scale=3)]}
    assert weights_of(render, row) == [0.5, 0.5, 3, 3]
    assert weights_of(render, row | {"sample_weight": "2"}, weighting="sample") == [0.25, 0.25, 1.5, 1.5]


@pytest.mark.parametrize(
    "bad", [{"label": False}, {"kto_tag": "False"}, {"kto_tag": 0}, {"train": False}, {"weight": 0}], ids=str
)
def test_a_row_that_is_labelled_bad_is_skipped_by_name(render, caplog, bad):
    rows = [{"prompt": "a", "completion": "no"} | bad, chat("a", "no") | bad, chat("a", "yes") | {"label": True}]
    assert shown(render, *rows) == [exchange("a", "yes")]
    assert "rows 1, 2: skipped, as its" in caplog.text and next(iter(bad)) in caplog.text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [user("a"), reply("b", loss_scale="last_round")]}, r"\[1\].loss_scale: expected true, false"),
        ({"messages": [user("a"), reply("b", train_detail=[{"train": False}])]}, "train_detail: .*not supported"),
        ({"messages": [user("a"), reply([{"text": "b", "loss_weight": 0}])]}, "a part's own 'loss_weight'"),
        ({"messages": [user([{"type": "file", "text": "a"}]), reply("b")]}, "a part of type 'file'"),
        ({"messages": [user("a"), reply("", tool_calls=[{"name": "f", "payload": "{}"}])]}, "under 'payload'"),
        ({"input_ids": [1, 2, 3, 4], "position_ids": [0, 1, 0, 1]}, "position_ids: the row packs several"),
        ({"input_ids": [1, 2, 3, 4], "seq_lengths": [2, 2]}, "seq_lengths: the row packs several"),
        (chat("a", "b") | {"weight": -1}, "weight: expected a number"),
        (chat("a", "b") | {"sample_weight": "n/a"}, "sample_weight: expected a number"),
        (chat("a", "b") | {"chat_template_kwargs": "none"}, "chat_template_kwargs: expected an object"),
    ],
)
def test_what_says_how_to_train_and_cannot_be_honoured_is_refused_by_name(render, row, message):
    with pytest.raises(jengine.DatumError, match=message):
        shown(render, row)


@pytest.mark.parametrize(
    ("row", "report"),
    [
        ({"instruction": "a", "text": "t", "output": "b", "note": None}, "instruction, output; passed over: text"),
        ({"text": "a", "output": "b", "label": False}, "text; passed over: label, output"),
        ({"question": "a", "reasoning": "r", "answer": "b"}, "answer, question; passed over: reasoning"),
        ({"input_ids": [1, 2], "position_ids": [0, 1], "id": 7}, "input_ids, position_ids; passed over: id"),
        (chat("a", "b") | {"label": 0, "weight": "heavy"}, "messages; passed over: label, weight"),
        ({"messages": [user("a", name="n"), reply("b")]}, "messages; passed over: a message's name"),
        ({"messages": [user([{"text": "a", "lang": "en"}]), reply("b")]}, "messages; passed over: a part's lang"),
        (chat("a", "b") | {"enable_thinking": False}, "enable_thinking, messages; passed over: enable_thinking"),
        (
            {"messages": [user("a"), reply("b", reasoning="r", thinking="t")]},
            "messages; passed over: a message's thinking",
        ),
        ({"problem": "a", "answer": "b", "text": "ab"}, "text; passed over: answer, problem"),
        ({"problem": 3, "input": "a", "output": "b"}, "input, output; passed over: problem"),
        (chat("a", "b") | {"documents": "[1] A book"}, "documents, messages; passed over: documents"),
        (chat("a", "b") | {"a\nb": 1}, r"messages; passed over: 'a\nb'"),
    ],
)
def test_whatever_is_not_read_is_named_once(render, caplog, row, report):
    shown(render, row, row)
    assert caplog.messages == [f"rows: read: {report}"]


def test_a_mapped_column_is_reported_under_the_files_own_name(render, caplog):
    row = {"Task": "a", "why": "r", "answer": "b", "question": "other"}
    assert shown(render, row, columns={"prompt": "task", "reasoning_content": "why"}) == [exchange("a", "(r)b")]
    assert caplog.messages == ["rows: read: answer, task, why; passed over: question"]


@pytest.mark.parametrize(
    ("row", "note"),
    [
        ({"text": "a kettle", "weight": "250"}, "its targets are scaled by its column 'weight'"),
        ({"prompt": "a", "completion": ""}, "a reply is empty"),
        ({"instruction": None, "input": "", "output": "b"}, "a prompt is empty"),
        ({"messages": [user("a", train=True), reply("b")]}, "a user turn is marked to be trained"),
    ],
)
def test_a_row_that_is_likely_a_mistake_is_named(render, caplog, row, note):
    assert len(shown(render, row)) == 1 and f"row 1: {note}" in caplog.text


@pytest.mark.parametrize(
    "turns",
    [
        *([reply(None, tool_calls=[{"name": "rain", key: CITY}])] for key in ("arguments", "parameters", "args")),
        [reply(None, tool_calls=[{"function": {"name": "rain", "arguments": json.dumps(json.dumps(CITY))}}])],
        [reply(None, tool_calls=[{"function": {"name": "rain"}, "arguments": CITY}])],
        [reply([{"type": "tool_use", "name": "rain", "input": CITY}])],
        [reply([{"type": "tool_call", "value": json.dumps({"name": "rain", "arguments": CITY})}])],
        [{"role": "tool_call", "content": json.dumps({"name": "rain", "arguments": CITY})}],
    ],
)
def test_a_call_keeps_its_arguments_in_any_spelling(render, turns):
    assert shown(render, {"messages": [user("a"), *turns]}) == [exchange("a", CALLED)]


@pytest.mark.parametrize(
    "tools",
    [
        {"tools": [SCHEMA]},
        {"functions": json.dumps([SCHEMA])},
        {"tools": [{"type": "function"} | SCHEMA]},
        {"tools": [{"name": "rain", "input_schema": SCHEMA["parameters"]}]},
    ],
)
def test_a_tool_reaches_the_template_as_a_server_gives_it(render, tools):
    expected = json.dumps({"type": "function", "function": SCHEMA}) + exchange("a", "b")
    assert shown(render, chat("a", "b") | tools) == [expected]


CALL = json.dumps({"name": "rain", "arguments": CITY})


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"messages": [user([{"type": "text", "value": "a"}]), {"role": "model", "parts": [{"text": "b"}]}]}, "b"),
        ({"messages": [user("a"), reply([{"type": "reasoning", "text": "r"}, {"type": "text", "text": "b"}])]}, "(r)b"),
        ({"messages": [user("a"), reply([{"type": "thinking", "thinking": "r"}, "b"])]}, "(r)b"),
        (
            {"messages": [user("a"), {"from": "function_call", "value": f"<think>\nr\n</think>\n{CALL}"}]},
            f"(r){CALLED}",
        ),
        ({"messages": [user("a"), reply("b"), *[{"role": "tool_call", "content": CALL}] * 2]}, f"b{CALLED}{CALLED}"),
        ({"conversation": [{"human": "a", "assistant": "b"}]}, "b"),
        ({"conversation": [{"input": "a", "output": "b"}]}, "b"),
        ({"query": "a", "response": "b", "rejected_response": ""}, "b"),
        ({"messages": [user("a"), reply("b", weight=float("nan"))]}, "b"),
        ({"prompt": json.dumps([user("a")]), "completion": json.dumps([reply("b")])}, "b"),
        ({"prompt": "a", "completion": '[{"content": "b"}]'}, '[{"content": "b"}]'),
    ],
)
def test_an_exchange_reads_alike_in_any_spelling(render, caplog, row, answer):
    assert shown(render, row) == [exchange("a", answer)] and not caplog.text


@pytest.mark.parametrize(
    ("result", "text"),
    [
        ([{"url": "u", "text": "one"}], '[{"url": "u", "text": "one"}]'),
        ([{"type": "harbour"}], '[{"type": "harbour"}]'),
        ([{"type": "text", "text": "one"}, {"text": "two"}], "onetwo"),
    ],
)
def test_a_tools_result_is_json_unless_it_is_parts(render, result, text):
    [found] = shown(render, {"messages": [user("a"), {"role": "tool_response", "content": result}, reply("b")]})
    assert f"<|start|>tool\n{text}<|end|>" in found


@pytest.mark.parametrize(
    "row",
    [
        chat("a", "yes") | {"rejected_response": "no"},
        chat("a", "yes") | {"rejected_messages": chat("a", "no")["messages"]},
        {"query": "a", "response": "yes", "rejected_response": "no"},
        {"input": {"messages": [user("a")]}, "preferred_output": [reply("yes")], "non_preferred_output": [reply("no")]},
        {
            "prompt": json.dumps([user("a")]),
            "chosen": json.dumps([reply("yes")]),
            "rejected": json.dumps([reply("no")]),
        },
        {"prompt": "a", "chosen": chat("a", "yes")["messages"], "rejected": chat("a", "no")["messages"]},
    ],
)
def test_a_pair_reads_alike_in_any_spelling(render, caplog, row):
    assert shown(render, row) == [exchange("a", "yes"), exchange("a", "no")] and not caplog.text


def test_a_pair_keeps_its_prompt_where_its_replies_hold_a_user_turn(render):
    sides = {"chosen": [reply("b"), user("c"), reply("yes")], "rejected": [reply("b"), user("c"), reply("no")]}
    start = untrained(exchange("a", "b"))
    for prompt in ("a", [user("a")]):
        assert shown(render, {"prompt": prompt} | sides) == [start + exchange("c", "yes"), start + exchange("c", "no")]


def test_a_pairs_prompt_that_its_sides_replace_is_named(render, caplog):
    shown(render, {"prompt": "other", "chosen": chat("a", "yes")["messages"], "rejected": chat("a", "no")["messages"]})
    assert "passed over: prompt" in caplog.text


@pytest.mark.parametrize("text", [json.dumps(chat("q", "r")["messages"]), '[{"role": "admin"}]', '[{"from": "A"}]'])
def test_json_text_that_cannot_be_the_prompts_or_the_replys_own_turns_stays_text(render, text):
    rows = {"instruction": "a", "output": text}, {"prompt": text, "completion": "b"}, {"input": text, "output": "b"}
    assert shown(render, *rows) == [exchange("a", text), exchange(text, "b"), exchange(text, "b")]


def test_a_result_among_a_users_parts_is_a_tools_turn(render):
    parts = [{"type": "tool_result", "tool_use_id": "1", "content": "7"}, {"type": "text", "text": "a"}]
    assert shown(render, {"messages": [user(parts), reply("b")]}) == ["<|start|>tool\n7<|end|>\n" + exchange("a", "b")]


def test_rows_from_pandas_read_as_lists_and_numbers_do(render):
    rows = [
        {"messages": np.array(chat("a", "b")["messages"]), "tools": np.array([]), "label": np.True_},
        {"question": "a", "answer": np.int64(7), "history": np.array([["c", "d"]])},
        {"text": "never", "train": np.False_},
    ]
    assert shown(render, *rows) == [exchange("a", "b"), exchange("c", "d") + exchange("a", "7")]


def test_two_texts_that_begin_with_their_prompt_differ_from_a_whole_word_on(render):
    row = {"chosen": "It is raining.", "rejected": "It is rather dry."}
    assert shown(render, row) == ["It is« raining.<|end|>»", "It is« rather dry.<|end|>»"]
    assert shown(render, {"chosen": "天是蓝的", "rejected": "天是绿的"}) == ["天是«蓝的<|end|>»", "天是«绿的<|end|>»"]


@pytest.mark.parametrize(
    ("body", "pairs"),
    [
        ('"Hi\tb\nc\td"\ne\tf\n', [('"Hi', "b"), ("c", 'd"'), ("e", "f")]),
        ('"Hi," I said\tb\n', [('"Hi," I said', "b")]),
        ('"say ""a"""\t"b\nc"\n', [('say "a"', "b\nc")]),
        ('"say ""a"""\tb\n', [('say "a"', "b")]),
    ],
    ids=["plain, with quotes that would pair up", "plain", "quoted over two lines", "quoted"],
)
def test_a_tsv_reads_whole_whether_it_quotes_its_cells_or_not(tmp_path, render, body, pairs):
    (tmp_path / "rows.tsv").write_text("prompt\tcompletion\n" + body)
    assert texts(tmp_path / "rows.tsv", render) == [exchange(*pair) for pair in pairs]


@pytest.mark.parametrize(
    ("body", "pairs"),
    [('a\t"Hi\nc\t6"\n', [("a", '"Hi'), ("c", '6"')]), ('a\t"def f():\n\tpass"\n', [("a", "def f():\n\tpass")])],
)
def test_a_tsv_that_reads_in_two_ways_says_which_was_taken(tmp_path, render, caplog, body, pairs):
    (tmp_path / "rows.tsv").write_text("prompt\tcompletion\n" + body)
    assert texts(tmp_path / "rows.tsv", render) == [exchange(*pair) for pair in pairs]
    assert "can be read in two ways" in caplog.text


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_a_text_file_is_one_document_however_it_was_saved(tmp_path, render, encoding, newline):
    (tmp_path / "book.TXT").write_bytes("[1] é\n\nb\n".replace("\n", newline).encode(encoding))
    assert texts(tmp_path / "book.TXT", render) == ["[«1] é\n\nb<|end|>»"]


def test_json_rows_in_a_text_file_are_still_rows(tmp_path, render):
    assert texts(write_rows(tmp_path / "rows.txt", [chat("a", "b")] * 2), render) == [exchange("a", "b")] * 2
