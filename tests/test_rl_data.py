"""The host's side of RL: rows of prompts, the tokens between turns, and the built-in checker."""

import json
from fractions import Fraction
from pathlib import Path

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
        "The answer is 12.": "12",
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
    answers = ["So 1,250.\n#### 1,250", 1250, 1250.0, "2500/2", 125, "-1250"]
    assert [numeric_answer({"answer": x}, "It costs $1,250.00.") for x in answers] == [1, 1, 1, 1, 0, 0]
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
