"""Chats to Datums. The tokenizer has one token a byte, so trained tokens can be read as text."""

import itertools
import json

import numpy as np
import pytest

import jengine
from data_support import load, renderer_of
from jengine.data.chat import Renderer
from jengine.data.formats import parse_row
from jengine.io.hub import locate
from jengine.io.tokenizer import load_tokenizer
from support import CHATML, chat, write_rows, write_tokenizer

# Model-written templates, each with a habit that real ones have.
PROMPT = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
REASONING = (
    "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and 'user' not in messages[loop.index0:] | map(attribute='role') | list %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}[{{ call.function.name }} {{ call.function.arguments | tojson }}]{% endfor %}"
    "{{ '<|call|>' if m.tool_calls else '<|end|>' }}\n{% endfor %}" + PROMPT
)
TEMPLATES = {
    "chatml": CHATML,
    "no-prompt": CHATML.partition("{% if add")[0],
    "system-moves-to-the-last-user-turn": (
        "{% for m in messages %}{% if m.role == 'user' %}[INST]"
        "{{ 'Be brief. ' if loop.revindex <= 2 }}{{ m.content }}[/INST]"
        "{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
    ),
    "ends-with-eos": CHATML.replace("assistant\n{% endif", "assistant\n{% else %}<|eos|>{% endif"),
}


def renderer(folder, template=CHATML):
    return Renderer(load_tokenizer(write_tokenizer(folder, template)))


def rendered(render, row):
    return render(*parse_row(row, {}).examples)


def trained_text(render, row):
    tokens, trained, *_ = rendered(render, row)
    runs = itertools.groupby(zip(tokens.tolist(), trained, strict=True), key=lambda pair: pair[1])
    return [render.tokenizer.decode([token for token, _ in run]) for on, run in runs if on]


@pytest.fixture(scope="module")
def render(tiny_folder):
    return renderer_of(tiny_folder)


@pytest.mark.parametrize("name", TEMPLATES)
def test_only_assistant_turns_and_their_end_token_are_trained(tmp_path, name):
    render, row = renderer(tmp_path, TEMPLATES[name]), chat("yes", "yes", "é?", " a <|end|> b", "c", "", "d", "ü")
    assert trained_text(render, row) == ["yes<|end|>", " a <|end|> b<|end|>", "<|end|>", "ü<|end|>"]
    assert render(row).tokens.tolist() == render.tokenizer.apply_chat_template(row["messages"], return_dict=False)


def test_a_template_without_a_special_end_token_trains_its_plain_ending_and_then_eos(tmp_path):
    render = renderer(tmp_path, "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}")
    assert trained_text(render, chat("a", "b", "c", "d")) == ["b\n\n", "d\n\n<|end|>"]


@pytest.mark.parametrize(
    ("closing", "expected"),
    [
        ("{{ '<|eos|>' if loop.last else '<|end|>' }}", ["b<|end|>", "d<|end|>", "f<|eos|>"]),
        ("{{ '<|eos|>' if loop.last }}", ["b", "d", "f<|eos|>"]),
        ("<|call|><|end|>", ["b<|call|><|end|>", "d<|call|><|end|>", "f<|call|><|end|>"]),
        ("{{ '.' if loop.last }}\n", ["b", "d", "f.\n<|end|>"]),
    ],
    ids=["the last turn ends otherwise", "only the last turn is closed", "two tokens close a turn", "no end token"],
)
def test_no_user_turn_is_trained_however_turns_are_closed(tmp_path, closing, expected):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}" + closing + "{% endfor %}"
    assert trained_text(renderer(tmp_path, template), chat(*"abcdef")) == expected


def tool_chat(arguments):
    calls = [{"type": "function", "function": {"name": name, "arguments": arguments}} for name in "fg"]
    messages = [
        {"role": "user", "content": "q", "tool_calls": None},
        {"role": "assistant", "reasoning_content": "hm", "tool_calls": calls},
        *[{"role": "tool", "content": "7"}] * 2,
        {"role": "assistant", "reasoning_content": "so", "content": [{"type": "text", "text": "14"}]},
    ]
    return {"messages": messages, "tools": [{"name": "f"}]}


@pytest.mark.parametrize("arguments", [{"x": 1}, '{"x": 1}'])
def test_reasoning_and_tool_calls_are_trained_and_tool_results_are_not(tmp_path, arguments):
    found = trained_text(renderer(tmp_path, REASONING), tool_chat(arguments))
    assert found == ['<think>hm</think>[f {"x": 1}][g {"x": 1}]<|call|>', "<think>so</think>14<|end|>"]


def test_a_file_that_was_once_a_table_teaches_no_other_tools_keys(tmp_path):
    row = tool_chat({"x": None, "y": None, "z": 1})
    row["tools"] = [{"name": name, "parameters": {"properties": {"x": {}, "y": None}}} for name in "fg"]
    render = renderer(tmp_path, REASONING)
    assert '[f {"x": null, "z": 1}][g {"x": null, "z": 1}]' in trained_text(render, row)[0]
    assert '"y"' not in render.tokenizer.decode(rendered(render, row).tokens)


def test_a_parallel_call_that_the_template_leaves_out_is_an_error(tmp_path):
    render = renderer(tmp_path, REASONING.replace("in m.tool_calls", "in m.get('tool_calls', [])[:1]"))
    with pytest.raises(jengine.DatumError, match="does not render parallel calls"):
        rendered(render, tool_chat({}))


def test_a_template_that_wants_arguments_as_text_gets_them_so(tmp_path):
    render = renderer(tmp_path, REASONING.replace("call.function.arguments | tojson", "'' + call.function.arguments"))
    assert trained_text(render, tool_chat({"x": 1}))[0] == '<think>hm</think>[f {"x": 1}][g {"x": 1}]<|call|>'


def test_a_tool_chat_has_the_ids_of_its_whole_rendering_in_each_spelling(tmp_path):
    render, calls = renderer(tmp_path, REASONING), [{"name": name, "arguments": {"x": 1}} for name in "fg"]
    sharegpt = [
        {"from": "human", "value": "q"},
        {"from": "function_call", "value": json.dumps(calls), "reasoning": "hm"},
        {"from": "observation", "value": "7"},
        {"from": "tool", "value": 7},
        {"from": "gpt", "value": "14", "thinking": "so"},
    ]
    expected = (
        '<|start|>tools\n[{"type": "function", "function": {"name": "f"}}]<|end|>\n'
        "<|start|>user\nq<|end|>\n<|start|>assistant\n<think>hm</think>"
        '[f {"x": 1}][g {"x": 1}]<|call|>\n<|start|>tool\n7<|end|>\n<|start|>tool\n7<|end|>\n'
        "<|start|>assistant\n<think>so</think>14<|end|>\n"
    )
    for row in (tool_chat({"x": 1}), {"conversations": sharegpt, "tools": '[{"name": "f", "strict": null}]'}):
        assert rendered(render, row).tokens.tolist() == render.tokenizer.encode(expected)


def test_reasoning_that_the_template_drops_is_reported(tmp_path, caplog):
    render, row = renderer(tmp_path, REASONING), chat("a", "b", "c", "d")
    row["messages"][1]["reasoning_content"] = "lost"
    assert trained_text(render, row) == ["b<|end|>", "<think></think>d<|end|>"]
    load(write_rows(tmp_path / "rows.jsonl", [chat("a", "b"), row]), render, max_length=99)
    assert "line 2: the chat template drops some assistant reasoning_content" in caplog.text


def test_whatever_else_the_template_drops_is_reported(tmp_path):
    template = CHATML.replace("m.content", "m.content.split('</think>')[-1] if m.role != 'developer'")
    row = chat("a", "<think>why</think>b", "c", "d") | {"tools": [{"name": "f"}]}
    row["messages"].insert(0, {"role": "developer", "content": "Be brief."})
    assert renderer(tmp_path, template)(row).dropped == {"tools", "developer content", "assistant content"}
    assert not rendered(renderer(tmp_path, REASONING), tool_chat({})).dropped


def test_a_rewritten_turn_that_closes_with_another_token_stops_there(tmp_path):
    row = tool_chat({})
    row["messages"] += chat("more", "ok")["messages"]
    assert trained_text(renderer(tmp_path, REASONING), row) == [
        "[f {}][g {}]<|call|>",
        "14<|end|>",
        "<think></think>ok<|end|>",
    ]


def test_a_message_of_weight_zero_is_context_only(render):
    row = chat("a", "b", "c", "d")
    row["messages"][1]["weight"] = 0
    assert trained_text(render, row) == ["d<|end|>"]


def test_text_is_trained_whole_and_ends_once(render):
    assert trained_text(render, {"text": "ab"}) == trained_text(render, {"text": "ab<|end|>"}) == ["ab<|end|>"]


@pytest.mark.slow
def test_smollm2_trains_both_assistant_end_tokens_though_pad_equals_eos():
    render = Renderer(load_tokenizer(locate("HuggingFaceTB/SmolLM2-135M-Instruct")))
    row = chat("Hi", "Hello there.", "And 2+2?", "4")
    assert trained_text(render, row) == ["Hello there.<|im_end|>", "4<|im_end|>"]
    tokens, trained, *_ = render(row)
    assert trained[tokens == 2].tolist() == [False, False, True, False, True]


@pytest.mark.parametrize(
    ("encoding", "newline", "role"),
    [
        ("utf-8-sig", "\r\n", "User"),
        ("utf-16", "\r\n\r\n", " USER "),
        ("utf-32", "\n  \n", "user"),
        ("utf-8", "\r", "user"),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_datums(tmp_path, render, encoding, newline, role):
    rows = [chat("é\u2028", "b"), {"text": "ü"}]
    expected = load(write_rows(tmp_path / "clean.jsonl", rows), render, max_length=99)
    text = newline.join(json.dumps(row, ensure_ascii=False) for row in rows).replace('"user"', f'"{role}"')
    (tmp_path / "saved.jsonl").write_bytes(text.encode(encoding))
    found = load(tmp_path / "saved.jsonl", render, max_length=99)
    for [one], [other] in zip(found.values(), expected.values(), strict=True):
        np.testing.assert_equal(vars(one), vars(other))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "a"', "one JSON object a line.*column 13"),
        (b"[1]", "got a list"),
        (b"[" * 100_000, "one JSON object a line"),
        (b'{"text": "a", "text": "b"}', "'text' appears twice"),
        (b'{"text": "\xe9"}', "not valid UTF-8"),
        (b'{"text": "\\ud800"}', "surrogate"),
        (b'{"text": 5}', "text: expected a string"),
        (b'{"question": "a"}', "'input_ids' or 'text', got.*question.*data.columns"),
        (b'{"messages": []}', "at least one message"),
        (b'{"messages": ["a"]}', r"messages\[0\]: expected an object"),
        (b'{"messages": [{"role": "asistant", "content": "a"}]}', "did you mean 'assistant'"),
        (b'{"messages": [{"role": "user"}]}', r"messages\[0\].content"),
        (b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "text parts"),
        (b'{"messages": [{"role": "assistant", "content": "a", "weight": -2}]}', "weight: expected true, false or a"),
        (json.dumps(tool_chat("{")).encode(), "expected JSON arguments"),
        (json.dumps(tool_chat({})).replace('"hm"', '"hm", "content": "f g"').encode(), "does not render tool calls"),
        (b" " * 2**24 + b"1", "longer than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_row_is_reported_with_file_line_and_cause(tmp_path, render, line, message):
    (tmp_path / "rows.jsonl").write_bytes(b'{"text": "fine"}\n\n' + line + b"\n")
    with pytest.raises(jengine.DatumError, match=f"rows.jsonl, line 3: .*{message}"):
        load(tmp_path / "rows.jsonl", render, max_length=99)


def test_samples_that_lose_targets_are_reported_with_their_lines(tmp_path, render, caplog):
    path = write_rows(
        tmp_path / "rows.jsonl", [chat("a", "b"), chat("a" * 40, "b" * 5), chat("a", "b" * 20), chat("a")]
    )
    datums = load(path, render, max_length=32)
    assert {line: int(x.loss_fn_inputs["weights"].sum()) for line, [x] in datums.items()} == {1: 2, 3: 12}
    for report in (
        "line 2: skipped, with no target within max_length=32",
        "line 3: cut",
        "loses 9 target",
        "line 4: skipped",
    ):
        assert report in caplog.text
    with pytest.raises(jengine.DatumError, match="no usable row.*lines 1, 2, 3: skipped"):
        load(path, render, max_length=5)


def test_a_preference_row_in_any_usual_form_weights_only_its_two_replies(tmp_path, render):
    history, good, bad = chat("a", "b", "c")["messages"], *({"role": "assistant", "content": x} for x in ("yes", "no"))
    rows = [
        {"prompt": history, "chosen": "yes", "rejected": "no"},
        {"prompt": history, "chosen": [good], "rejected": bad},
        {"prompt": "c", "chosen": [*history, good], "rejected": [*history, bad], "messages": [*history, good]},
        {"prompt": "a", "chosen": "yes", "rejected": "no"},
    ]
    samples = load(write_rows(tmp_path / "rows.jsonl", rows), render, max_length=99)
    for line, pair in samples.items():
        targets = [(x.loss_fn_inputs["target_tokens"], x.loss_fn_inputs["weights"] > 0) for x in pair]
        assert [render.tokenizer.decode(ids[trained]) for ids, trained in targets] == ["yes<|end|>", "no<|end|>"]
        assert render.tokenizer.decode(targets[0][0]).count("user") == (1 if line == 4 else 2)
    assert len(samples) == 4


def test_a_preference_row_keeps_its_system_prompt_and_greeting_and_equal_sides_are_skipped(tmp_path, render, caplog):
    greeting = [{"role": "assistant", "content": "Hello"}]
    rows = [
        {"system": "Be terse", "prompt": "a", "chosen": "b", "rejected": "c"},
        {side: greeting + chat("a", reply)["messages"] for side, reply in (("chosen", "b"), ("rejected", "c"))},
        {"prompt": "a", "chosen": "b", "rejected": "b"},
    ]
    samples = load(write_rows(tmp_path / "rows.jsonl", rows), render, max_length=99)
    for pair, text in zip(samples.values(), ("Be terse", "Hello"), strict=True):
        assert all(text in render.tokenizer.decode(x.model_inputs["input_ids"]) for x in pair)
        assert [x.loss_fn_inputs["weights"].sum() for x in pair] == [2, 2]
    assert "line 3: skipped, as chosen and rejected are the same" in caplog.text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "chosen": "b"}, "rejected: expected a string or a list of messages, got None"),
        ({"chosen": "b", "rejected": "c"}, "prompt: expected a string"),
        ({"prompt": "a", "chosen": [{"role": "assistant"}], "rejected": "c"}, r"chosen\[0\].content"),
        ({"chosen": chat("a", "b")["messages"], "rejected": chat("c", "d")["messages"]}, "begin with the same prompt"),
        (
            {"chosen": chat("a", "b", "c", "d")["messages"], "rejected": chat("a", "b", "x", "y")["messages"]},
            "the same prompt",
        ),
        (chat("a", "b") | {"rejected": False}, "holds preference pairs, as line 1, or not, as line 2"),
    ],
)
def test_a_broken_preference_row_is_reported(tmp_path, render, row, message):
    path = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}, row])
    with pytest.raises(jengine.DatumError, match=f"rows.jsonl, line 2: .*{message}"):
        load(path, render, max_length=99)


def test_a_chat_needs_a_template(tmp_path):
    with pytest.raises(jengine.ConfigError, match="data.chat_template"):
        renderer(tmp_path, None)(chat("a", "b"))
