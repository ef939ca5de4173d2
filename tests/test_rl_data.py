"""The host's side of RL: rows of prompts, the tokens between turns, and the built-in checker."""

import json
import re
import types
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from data_support import renderer_of, reply, user
from jengine import DatumError, losses
from jengine.cli.main import main
from jengine.cli.plan import plan
from jengine.data import preflight
from jengine.data.next_turn import as_messages, next_turn
from jengine.parallel.group import Group
from jengine.recipes.config.load import load_config
from jengine.recipes.config.rl import RlConfig
from jengine.recipes.loader import DataLoader
from jengine.recipes.rl.rollouts import Rollout
from jengine.recipes.rl.updates import policy_loss
from jengine.rewards import final_number, numeric_answer
from support import CHATML, VOCAB, write_rows, write_tokenizer

END, CALL = 257, 259
ASKED = "<|start|>user\nq<|end|>\n<|start|>assistant\n"
# As gpt-oss: a call has an end token of its own, and a result is refused without one.
WITH_CALLS = (
    "{% for m in messages %}<|start|>{% if m.role == 'tool' %}{{ loop.previtem.tool_calls[0].function.name }}"
    "{% else %}{{ m.role }}{% endif %}:{% if m.tool_calls %}{{ m.tool_calls[0].function.arguments | tojson }}<|call|>"
    "{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}<|start|>assistant:"
)
# A result takes its name from one of the calls that are shown.
FROM_CALLS = (
    "{% set seen = namespace(calls=[]) %}{% for m in messages %}<|start|>{% if m.role == 'tool' %}"
    "{% for x in seen.calls if MATCHES %}{{ x.function.name }}{% endfor %}{% else %}{{ m.role }}{% endif %}{{ '\\n' }}"
    "{% if m.tool_calls %}{% set seen.calls = CALLS %}{% for x in seen.calls %}{{ x.function.arguments.text }}"
    "{% endfor %}<|call|>{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}<|start|>assistant{{ '\\n' }}"
)


@pytest.fixture
def prompts(tiny_folder, tmp_path):
    def prompts(*rows, folder=tiny_folder, **settings):
        """In the order of their rows, each with its text."""
        given = {"model.name": folder, "data.train": write_rows(tmp_path / "rows.jsonl", rows), "rl.reward": "a:b"}
        config = load_config(given | {key.replace("__", "."): x for key, x in settings.items()})
        render = renderer_of(folder)
        found = sorted(next(DataLoader(config, render, VOCAB, Group((0,), 0)).batches(1, 1)), key=lambda x: x.number)
        return [(x, render.tokenizer.decode(x.model_inputs["input_ids"])) for x in found]

    return prompts


def test_each_form_of_row_gives_a_servers_prompt_and_keeps_its_columns(prompts):
    rows = [
        {"prompt": "q", "answer": 4, "weight": 0, "label": False, "tests": ["a"]},
        {"question": "q", "answer": "So 4.\n#### 4"},
        {"prompt": [user("q")], "chosen": "a", "rejected": "b"},
        {"messages": [user("q")]},
        {"prompt": "q", "messages": [user("q"), reply("an answer")]},
        {"prompt": ASKED},
    ]
    found = prompts(*rows)
    assert [text for _, text in found] == [ASKED] * 6
    assert [(x.row, x.location.number) for x, _ in found] == list(zip(rows, range(1, 7), strict=True))


def test_the_runs_system_prompt_and_tools_are_for_rows_without_their_own(prompts, tmp_path):
    folder = write_tokenizer(tmp_path, "{% for x in tools or [] %}{{ x.function.name }}:{% endfor %}" + CHATML)
    environment = type("Environment", (), {"tools": [{"name": "add"}]})
    rows = [{"prompt": "q"}, {"prompt": "q", "system": "own", "tools": [{"name": "sub"}]}]
    found = prompts(*rows, folder=folder, rl__system_prompt="run's", rl__environment=environment)
    assert [text for _, text in found] == [
        f"{x}:<|start|>system\n{y}<|end|>\n{ASKED}" for x, y in [("add", "run's"), ("sub", "own")]
    ]


def test_a_model_without_a_template_continues_the_text(prompts, tmp_path):
    assert prompts({"prompt": "2 + 2 ="}, folder=write_tokenizer(tmp_path, None))[0][1] == "2 + 2 ="


def test_mapped_columns_reach_the_reward_under_both_names(prompts):
    row = {"Chat": [user("q")], "gold": "4"}
    [(prompt, text)] = prompts(row, data__columns={"messages": "chat", "answer": "gold"})
    assert (text, prompt.row) == (ASKED, row | {"messages": row["Chat"], "answer": "4"})


def test_a_prompt_keeps_what_comes_before_it_in_an_answered_chat(prompts):
    system = {"role": "system", "content": "s"}
    chats = [[user("q")], [user("other")], [user("p"), reply("b"), user("q")]]
    found = prompts(*({"prompt": "q", "messages": [system, *chat, reply("a")]} for chat in chats))
    earlier = ["", "", "<|start|>user\np<|end|>\n<|start|>assistant\nb<|end|>\n"]
    assert [text for _, text in found] == [f"<|start|>system\ns<|end|>\n{x}{ASKED}" for x in earlier]


def test_a_null_keeps_a_column_out_of_the_prompt_and_the_reward_still_gets_it(prompts):
    row = {"prompt": "q", "Input": [1, 2], "context": "secret"}
    [(prompt, text)] = prompts(row, data__columns__input=None, data__columns__context=None)
    assert (text, prompt.row) == (ASKED, row)
    assert prompts({"input": "q"}, data__columns={"input": None, "prompt": "input"})[0][1] == ASKED


@pytest.mark.parametrize("large", [False, True])
def test_the_built_in_checkers_answers_are_checked_at_the_start(prompts, monkeypatch, large):
    if large:
        monkeypatch.setattr(preflight, "RENDER_ALL", (0, 0))
    rows = [{"prompt": "q", "gold": x} for x in (1, "none", 3)]
    settings = {"rl__reward": ["a:b", "jengine.rewards:numeric_answer"], "data__columns__answer": "gold"}
    with pytest.raises(DatumError, match=r"line 2: answer: expected one number .*'none' \(data.skip_broken"):
        prompts(*rows, **settings)
    assert [x.row["answer"] for x, _ in prompts(*rows, **settings, data__skip_broken=True)] == [1, 3]


@pytest.mark.parametrize("large", [False, True])
def test_a_long_prompt_is_skipped_and_rows_keep_their_lines(prompts, monkeypatch, caplog, large):
    if large:
        monkeypatch.setattr(preflight, "RENDER_ALL", (0, 0))
    rows = [{"prompt": "q" * (9 if n == 2 else 1), "line": n} for n in range(1, 9)]
    found = prompts(*rows, data__max_length=21, data__eval_share=0.25)
    assert len(found) == 5 and all(x.row["line"] == x.location.number != 2 and text == ASKED for x, text in found)
    assert "line 2: skipped, as longer than max_length=21" in caplog.text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "q"}, "expected a 'prompt', or 'messages' that end with the user"),
        ({"messages": [user("q"), reply("a")]}, "messages: with rl.reward the model writes the reply"),
        ({"prompt": 1.5}, "prompt: expected a string"),
        ({"prompt": "q", "image": "cat.png"}, "this model takes no images"),
    ],
)
def test_a_row_without_a_usable_prompt_is_named(prompts, row, message):
    with pytest.raises(DatumError, match=f"rows.jsonl, line 2: {message}"):
        prompts({"prompt": "q"}, row)


def test_inspect_shows_a_prompt_with_an_empty_reply(tiny_folder, tmp_path, capsys):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "q"}])
    assert main(["inspect", f"model.name={tiny_folder}", f"data.train={rows}", "rl.reward=[a.py:b,c:d]"]) == 0
    assert f"{ASKED}⟦<|end|>⟧" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("template", "answer", "last_token", "expected"),
    [
        (CHATML, "4", END, "\n<|start|>tool\n4<|end|>\n<|start|>assistant\n"),
        (CHATML, user("q"), END, f"\n{ASKED}"),
        (CHATML, user("q"), 70, f"<|end|>\n{ASKED}"),  # A stop string ended the reply.
        (CHATML, [user("<|end|>"), user("q")], END, f"\n<|start|>user\n<|end|><|end|>\n{ASKED}"),
        (
            WITH_CALLS,
            {"role": "tool", "name": "add", "content": "4"},
            CALL,
            "<|start|>add:4<|end|><|start|>assistant:",
        ),
        (None, "4", END, "4"),
    ],
    ids=["tool", "user", "unclosed", "quoted", "calls", "no-template"],
)
def test_the_tokens_between_two_replies(tmp_path, template, answer, last_token, expected):
    render = renderer_of(write_tokenizer(tmp_path, template))
    ids = next_turn(render, {"tools": None}, as_messages(answer), last_token, [END, CALL])
    assert render.tokenizer.decode(ids) == expected


@pytest.mark.parametrize(
    ("template", "shown"),
    [
        (FROM_CALLS.replace("CALLS", "m.tool_calls").replace("MATCHES", "x.id == m.tool_call_id"), ["add", "mul"]),
        (FROM_CALLS.replace("CALLS", "m.tool_calls[:1]").replace("MATCHES", "true"), ["add", "mul"]),
        (CHATML.replace("m.role", "(m.tool_call_id or m.role)"), ["call00000", "call00001"]),
    ],
    ids=["by-id-as-gemma-4", "first-call-as-gpt-oss", "ids-as-mistral"],
)
def test_each_of_several_results_has_its_own_name_and_id(tmp_path, template, shown):
    render = renderer_of(write_tokenizer(tmp_path, template))
    results = [{"role": "tool", "name": name, "content": x} for name, x in [("add", "5"), ("mul", "6")]]
    text = render.tokenizer.decode(next_turn(render, {"tools": None}, as_messages(results), CALL, [END, CALL]))
    assert re.findall(r"<\|start\|>(\w+)\n(\d?)", text) == [*zip(shown, "56", strict=True), ("assistant", "")]


def test_each_turn_keeps_the_routes_that_sampled_it():
    def sampled(length, expert):
        inputs = {"input_ids": np.arange(length), "routed_experts": np.full((length, 1, 1), expert)}
        return types.SimpleNamespace(model_inputs=inputs)

    prompt = types.SimpleNamespace(model_inputs={"input_ids": np.arange(2)})
    rollout = Rollout(prompt, (), 9, [sampled(2, 7), sampled(5, 8), sampled(6, 9)])
    assert rollout.model_inputs["routed_experts"].ravel().tolist() == [7, 7, 8, 8, 8, 9]


def test_a_template_that_drops_a_tools_result_is_refused(tmp_path):
    render = renderer_of(write_tokenizer(tmp_path, CHATML.replace("in messages", "in messages if m.role != 'tool'")))
    with pytest.raises(DatumError, match="does not show a tool message after a reply"):
        next_turn(render, {"tools": None}, as_messages("4"), END, [END])


@pytest.mark.parametrize(
    ("text", "expected"),
    {
        "48/2 = <<48/2=24>>24 clips.\n#### 72": "72",
        "#### 72\nQuestion: Tom has 5": "72",
        "#### Step 1\nSo it is 9.": "9",
        "#### 1. Add\nSo it is 9.": "9",
        "#### -$1,200.50": "-1200.5",
        r"First \boxed{3}, then \boxed{1{,}000} of 7": "1000",
        r"\boxed{x = -\dfrac{3}{4}}": "-3/4",
        r"\boxed{\frac12}": "1/2",
        r"\boxed{\$18 \text{ a day}}": "18",
        r"\boxed{12 \text{ cm}^2}": "12",
        r"\boxed{45^\circ}": "45",
        r"\boxed{50\%}": "50",
        r"\boxed{2\sqrt{3}}": None,
        r"\boxed{2^{10}}": None,
        r"\boxed{3 or 4}": None,
        r"\boxed{12": None,
        r"\boxed{2\frac{1}{2}}": "5/2",
        r"\boxed{-2\,\tfrac12}": "-5/2",
        "So 1 3/4 cups": "7/4",
        r"\boxed{5 cm}": "5",
        r"\boxed{5\,\mathrm{m/s}}": "5",
        r"\boxed{\text{5 apples}}": "5",
        r"\boxed{x_{1} = 5}": "5",
        r"\boxed{2 + 3 = 5}": "5",
        r"\boxed{\$ 1\,000}": "1000",
        "#### 72 clips.": "72",
        r"#### 2\sqrt{3}": None,
        "The answer is 12.": "12",
        "The area is 25 cm^2.": "25",
        r"It holds $8 \text{ m}^{3}$.": "8",
        "2^3 = 8": "8",
        r"The side is $2\sqrt{3}$.": None,
        "It is √ 2": None,
        "It is 10^{-3}": None,
        "It is x^20": None,
        "It is 3,4 or 5,6": "6",
        "1,2345": "2345",
        "10-4": "4",
        "10 - 14 = \N{MINUS SIGN}4": "-4",
        "about .5": "1/2",
        "wait...5": "5",
        "3 / 4 of it": "3/4",
        "1.5e3": "1500",
        "1/0": None,
        "9" * 5000: None,
        "no idea": None,
    }.items(),
    ids=lambda x: str(x)[:20],
)
def test_the_final_number(text, expected):
    assert final_number(text) == (expected and Fraction(expected))


def test_the_checker_compares_values_and_refuses_a_row_without_one():
    answers = ["So 1,250.\n#### 1,250", 1250, 1250.0, "2500/2", " $1250$ ", 125, "-1250"]
    assert [numeric_answer({"answer": x}, "It costs $1,250.00.") for x in answers] == [1, 1, 1, 1, 1, 0, 0]
    assert numeric_answer({"Answer": 1e-5}, "0.00001") == 1 and numeric_answer({"answer": 0}, "none") == 0
    for row in (
        {},
        {"answer": "yes"},
        {"answer": True},
        {"answer": float("nan")},
        {"answer": "0,5"},
        {"answer": "1 250"},
    ):
        with pytest.raises(DatumError, match="answer: expected"):
            numeric_answer(row, "1")


@pytest.mark.parametrize(
    "text",
    [
        *(
            r"2\sqrt{3}",
            r"\frac{\pi}{2}",
            r"\frac{2}{x}",
            r"\frac{1}{2}3",
            "(1, 2)",
            "10^{3}",
            "5!",
            "3:30",
            "1/2/2020",
        ),
        *("x^2+1", "x+1", "1 - x", "3i", "2 x", "2 a", "2π", "x=1, y=2", "x + y = 5", "x < 5", "5 million", "#DIV/0!"),
    ],
)
def test_what_is_not_one_number_is_no_answer_in_a_row_or_in_a_box(text):
    assert final_number(rf"\boxed{{{text}}}") is None
    for answer in (text, rf"So \boxed{{{text}}}"):
        with pytest.raises(DatumError, match="answer: expected one number"):
            numeric_answer({"answer": answer}, "1")


def test_the_quickstarts_rows_are_right_and_held_out():
    folder = Path(__file__).parent.parent / "examples/sums"
    train, held_out = (
        [json.loads(x) for x in (folder / name).read_text().splitlines()] for name in ("train.jsonl", "eval.jsonl")
    )
    assert all(eval(x["prompt"].removeprefix("What is")[:-1]) == x["answer"] for x in train + held_out)
    assert not {x["prompt"] for x in train} & {x["prompt"] for x in held_out}


def test_plan_counts_an_updates_completions(tiny_folder):
    common = {"model.name": tiny_folder, "data.train": "rows.jsonl"}
    rl = {"rl.reward": "a:b", "rl.max_tokens": 4001, "rl.minibatches": 2, "train.batch_size": 4, "data.max_length": 97}
    assert plan(load_config(common | rl)) == plan(
        load_config(common | {"train.batch_size": 16, "data.max_length": 4097})
    )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"loss": "dro", "dro_beta": 0.5, "kl_coef": 0.1}, losses.dro.replace(beta=0.5, kl_coef=0.1)),
        ({"loss": "importance_sampling", "entropy_coef": 0.2}, losses.importance_sampling.replace(entropy_coef=0.2)),
        ({"clip_low": 0, "temperature": 0.5}, losses.ppo.replace(clip_low=0, temperature=0.5)),
    ],
)
def test_the_configs_keys_set_the_policy_loss(settings, expected):
    assert policy_loss(RlConfig(**settings)) == expected
