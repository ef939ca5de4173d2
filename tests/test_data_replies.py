"""A reply follows a server's prompt, stands as written, and ends in a token that stops. Templates are model-written."""

import json
import shlex

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, processors

import jengine
from data_support import exchange, reply, shown, user
from jengine.data.chat import Renderer
from jengine.io.generation import generation_settings
from jengine.io.tokenizer import load_tokenizer
from jengine.recipes.config.load import load_config
from jengine.recipes.setup import load_inputs
from support import CHATML, TINY, chat, make_mesh, write_config, write_rows, write_tokenizer

# It cuts the reasoning from every reply, and its prompt opens the reasoning.
CUTS = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content.split('</think>')[-1] }}"
    "{{ '<|end|>' if m.role == 'assistant' }}{% endfor %}{{ 'a:<think>\\n' if add_generation_prompt }}"
)
# It keeps the reasoning of the last turn alone, and has a switch.
KEEPS_LAST = (
    "{% for m in messages %}{{ m.role[0] }}:{% if m.role == 'assistant' %}"
    "{{ '<think>' ~ m.reasoning_content | default('') ~ '</think>' if loop.last }}{% endif %}{{ m.content }}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}a:{{ '<think></think>' if enable_thinking is false }}{% endif %}"
)
REASONED = {"messages": [user("q"), reply("b", reasoning="r"), user("p"), reply("d", reasoning="s")]}


def renderer(folder, template=CHATML, bos=False, **settings):
    write_tokenizer(folder, template, eos="<|eos|>")
    if bos:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.post_processor = processors.TemplateProcessing("<|call|> $A", special_tokens=[("<|call|>", 259)])
        tokenizer.save(str(folder / "tokenizer.json"))
    tokenizer = load_tokenizer(folder)
    tokenizer.bos_token = "<|call|>" if bos else None
    return Renderer(tokenizer, **settings)


@pytest.mark.parametrize(
    "turn", [reply("<think>\nr\n</think>\n\nb"), reply("b", reasoning="r"), reply("r\n</think>\n\nb")]
)
def test_reasoning_that_the_template_cuts_from_the_last_reply_is_trained(tmp_path, caplog, turn):
    assert shown(renderer(tmp_path, CUTS), {"messages": [user("q"), turn]}) == [
        "u:qa:<think>\n«r\n</think>\n\nb<|end|>»"
    ]
    assert not caplog.text


def test_without_the_tag_in_the_prompt_the_reply_opens_its_reasoning_itself(tmp_path):
    render = renderer(tmp_path, CUTS.replace("a:<think>\\n", "a:"))
    assert shown(render, chat("q", "<think>r</think>b")) == ["u:qa:«<think>r</think>b<|end|>»"]


def test_a_reply_without_reasoning_closes_the_tag_that_the_prompt_opens(tmp_path, caplog):
    assert shown(renderer(tmp_path, CUTS), chat("q", "b")) == ["u:qa:<think>\n«</think>\n\nb<|end|>»"]
    assert "the reply has no reasoning" in caplog.text


def test_a_system_prompt_that_only_a_prompt_shows_is_kept(tmp_path, caplog):
    template = (
        "{% for m in messages[1:] if messages[0].role == 'system' %}{% if m.role == 'user' %}"
        "[{{ messages[0].content ~ '|' if loop.last }}{{ m.content }}]{% else %} {{ m.content }}<|end|>{% endif %}"
        "{% else %}{% for m in messages %}"
        "{{ '[' ~ m.content ~ ']' if m.role == 'user' else ' ' ~ m.content ~ '<|end|>' }}"
        "{% endfor %}{% endfor %}"
    )
    assert shown(renderer(tmp_path, template), chat("q", "b") | {"system": "s"}) == ["[s|q] «b<|end|>»"]
    assert not caplog.text


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        ("all", ["u:q<|end|>a:«b<|end|>»u:p<|end|>a:«<think>s</think>d<|end|>»"]),
        (
            "each",
            ["u:q<|end|>a:«<think>r</think>b<|end|>»", "u:q<|end|>a:b<|end|>u:p<|end|>a:«<think>s</think>d<|end|>»"],
        ),
        ("last", ["u:q<|end|>a:b<|end|>u:p<|end|>a:«<think>s</think>d<|end|>»"]),
    ],
)
def test_where_earlier_turns_are_rewritten_the_warning_names_the_setting_that_mends_it(
    tmp_path, caplog, turns, expected
):
    render = renderer(tmp_path, KEEPS_LAST)
    assert shown(render, REASONED, turns=turns) == expected
    assert ("data.turns=each" in caplog.text) == bool(caplog.text) == (turns == "all")
    prompt = render.tokenizer.apply_chat_template(REASONED["messages"][:3], add_generation_prompt=True, tokenize=False)
    assert turns == "all" or expected[-1].startswith(prompt + "«")


def test_template_arguments_of_a_row_win_over_the_runs(tmp_path, caplog):
    off, on = "u:q<|end|>a:<think></think>«b<|end|>»", "u:q<|end|>a:«<think></think>b<|end|>»"
    rows = [chat("q", "b") | x for x in ({}, {"enable_thinking": "True"}, {"chat_template_kwargs": '{"x": null}'})]
    assert shown(renderer(tmp_path, KEEPS_LAST, arguments={"enable_thinking": False}), *rows) == [off, on, off]
    switched = [chat("q", "b") | {"chat_template_kwargs": {"enable_thinking": x}} for x in (False, 0, "false")]
    assert shown(renderer(tmp_path, KEEPS_LAST), *switched, rows[0]) == [off, off, off, on] and not caplog.text


def test_reasoning_after_a_prompt_that_closes_it_is_named(tmp_path, caplog):
    row = {"messages": REASONED["messages"][:2], "enable_thinking": False}
    [text] = shown(renderer(tmp_path, KEEPS_LAST), row)
    assert text.count("</think>") == 1 and "data.template_args.enable_thinking=true" in caplog.text


def test_a_row_cannot_reach_the_arguments_of_transformers_and_an_unknown_argument_is_named(tmp_path, caplog):
    render = renderer(tmp_path, "{# chat_template tokenize #}" + CHATML, arguments={"enable_thinkin": False})
    row = chat("q", "b") | {"template_args": {"chat_template": "{{ 7 }}", "tokenize": True}}
    assert shown(render, row) == [exchange("q", "b")]
    assert "no argument 'enable_thinkin'" in caplog.text and "passed over: chat_template, tokenize" in caplog.text


def test_a_template_that_counts_turns_takes_a_tool_chat(tmp_path):
    template = (
        "{% for m in messages | rejectattr('tool_calls') | rejectattr('role', 'eq', 'tool') %}"
        "{{ raise_exception('take turns') if m.role != loop.cycle('user', 'assistant') }}{% endfor %}"
        "{% for m in messages %}{% if m.role != 'assistant' %}{{ '*' if m.role == 'user' and loop.revindex < 3 }}"
        "({{ m.content }}){% else %}"
        "{{ m.tool_calls[0].function.name if m.tool_calls else m.content }}<|end|>{% endif %}"
        "{% endfor %}"
    )
    messages = [user("q"), reply("", tool_calls=[{"name": "f"}]), {"role": "tool", "content": "7"}, reply("b")]
    assert shown(renderer(tmp_path, template), {"messages": messages}) == ["(q)«f<|end|>»(7)«b<|end|>»"]


def test_a_syntax_error_names_the_template_and_its_line_and_not_a_row(tmp_path):
    broken = "{% for m in messages %}\n{{ m.content }\n{% endfor %}"
    render = renderer(tmp_path, broken)
    with pytest.raises(jengine.ConfigError, match=f"^the chat template of {tmp_path} has a syntax error in line 2"):
        shown(render, chat("q", "b"), skip_broken=True)
    assert shown(render, {"text": "ab"}) == ["a«b<|eos|>»"]
    (tmp_path / "own.jinja").write_text(broken)
    with pytest.raises(jengine.ConfigError, match="own.jinja has a syntax error in line 2"):
        load_tokenizer(tmp_path, tmp_path / "own.jinja")


RENDERED_PROMPT = "<|call|><|start|>user\nq<|end|>\n<|start|>assistant\n"


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": "ab"}, "<|call|>«ab<|eos|>»"),
        ({"text": "<|call|>ab<|eos|>"}, "<|call|>«ab<|eos|>»"),
        ({"text": "<|start|>b<|end|>\n"}, "<|call|>«<|start|>b<|end|>»"),
        ({"prompt": RENDERED_PROMPT, "completion": "b"}, RENDERED_PROMPT + "«b<|end|>»"),
        ({"prompt": RENDERED_PROMPT[8:], "completion": "b<|end|>\n"}, RENDERED_PROMPT + "«b<|end|>»"),
        ({"prompt": RENDERED_PROMPT[:-19], "completion": RENDERED_PROMPT[-19:] + "b"}, RENDERED_PROMPT + "«b<|end|>»"),
        (chat("<|call|>q", "<|start|>assistant\nb<|end|>"), RENDERED_PROMPT + "«b<|end|>»\n"),
    ],
)
def test_text_that_is_already_rendered_gets_one_bos_one_header_and_one_end_token(tmp_path, row, expected):
    assert shown(renderer(tmp_path, "{{ bos_token }}" + CHATML, bos=True), row) == [expected]


def test_a_prompt_without_a_template_gets_one_bos(tmp_path):
    rows = [{"prompt": start + "q", "completion": "b"} for start in ("", "<|call|>")]
    assert shown(renderer(tmp_path, None, bos=True), *rows) == ["<|call|>q«b<|eos|>»"] * 2


def test_where_the_template_closes_no_reply_eos_is_trained_and_stops_the_export(tmp_path, caplog):
    render = renderer(tmp_path, "{% for m in messages %}<|start|>{{ m.content }}{% endfor %}")
    assert shown(render, chat("q", "b")) == ["<|start|>q<|start|>«b<|eos|>»"] and not caplog.text
    shown(render, chat(*"qbpd"))
    assert "closes earlier replies with no special token" in caplog.text
    model = jengine.load_model(write_config(tmp_path, TINY | {"eos_token_id": 5}), pretrained=False)
    assert generation_settings(model, render.tokenizer)["eos_token_id"] == [5, 258]


def test_where_the_model_stops_by_opening_the_next_message_that_token_is_trained(tmp_path, caplog):
    """As GLM does."""
    opener = "{{ {'user': '<|start|>', 'tool': '<|call|>', 'assistant': '<|end|>'}[m.role] }}"
    calls = "{% for call in m.tool_calls %}{{ call.function.name }}{% endfor %}"
    template = "{% for m in messages %}" + opener + "{{ m.content }}" + calls + "{% endfor %}"
    render = renderer(tmp_path, template, stop_tokens=[256, 259])
    assert shown(render, chat(*"qbpd")) == ["<|start|>q<|end|>«b<|start|>»p<|end|>«d<|start|>»"]
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    messages = [*chat("q")["messages"], call, {"role": "tool", "content": "r"}, call]
    assert shown(render, {"messages": messages}) == ["<|start|>q<|end|>«f<|call|>»r<|end|>«f<|call|>»"]
    assert not caplog.text
    write_config(tmp_path, TINY | {"eos_token_id": [258, 256]})
    for model in (tmp_path, jengine.load_model(tmp_path, pretrained=False)):
        assert jengine.chat_datums(model, [chat("q", "b")])[0].loss_fn_inputs["target_tokens"][-1] == 256


def test_an_end_token_that_the_tokenizer_lacks_is_named(tmp_path, caplog):
    shown(renderer(tmp_path, CHATML.replace("<|end|>", "<|im_end|>")), chat("q", "b"))
    assert "ends a reply with <|im_end|>, which is no token; see model.new_tokens" in caplog.text


def test_an_end_token_whose_row_is_a_copy_is_named_until_the_run_trains_it(model, tmp_path, caplog):
    weights = {name: x.copy() for name, x in model.preset.items()}
    table = weights["model.embed_tokens.weight"]
    table[[257, 261]] = table[257] + np.float32(1e-3) * np.random.default_rng(0).standard_normal((2, 32), np.float32)
    save_file(weights, write_tokenizer(write_config(tmp_path, TINY)) / "model.safetensors")
    settings = {"model.name": tmp_path, "data.train": write_rows(tmp_path / "rows.jsonl", [chat("q", "b")])}

    def warnings(*words):
        caplog.clear()
        load_inputs(load_config(settings, words), make_mesh())
        return [message for message in caplog.messages if "'<|end|>' is untrained" in message]

    [warning] = warnings("model.lora.rank=2")
    assert not warnings("model.lora.rank=2", *shlex.split(warning.partition("Train it with ")[2])) and not warnings()
    assert warnings("model.lora.tokens=257")[0].endswith("Train it with optimizer.learning_rate=2e-4")
    assert "model.freeze" in warnings("model.freeze=embed_tokens")[0]


def test_a_calls_own_end_token_at_which_the_export_would_not_stop_is_named(tmp_path, caplog):
    template = CHATML.replace(
        "<|end|>", "{{ m.tool_calls[0].function.name ~ '<|call|>' if m.tool_calls else '<|end|>' }}"
    )
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": [user("q"), reply("", tool_calls=[{"name": "f"}])]}])
    folder = write_tokenizer(write_config(tmp_path, TINY), template)
    load_inputs(load_config({"model.name": folder, "model.pretrained": False, "data.train": rows}), make_mesh())
    assert "end in '<|call|>', at which the export will not stop; add id(s) 259" in caplog.text


# As gpt-oss's: one token ends both reasoning and earlier replies, and another the last reply.
CHANNELS = (
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.thinking and loop.last %}<|call|>{{ m.thinking }}<|end|>"
    "<|start|>{{ m.role }}{% endif %}<|call|>{{ m.content }}"
    "{{ '<|eos|>' if loop.last and m.role == 'assistant' else '<|end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)


@pytest.mark.parametrize("turns", ["all", "each"])
def test_a_token_that_ends_only_earlier_replies_is_not_advised_as_a_stop_token(tmp_path, caplog, turns):
    folder = write_tokenizer(write_config(tmp_path, TINY), CHANNELS, eos="<|eos|>")
    rows = write_rows(tmp_path / "rows.jsonl", [chat("q", "a", "r", "b")])
    settings = {"model.name": folder, "model.pretrained": False, "data.train": rows, "data.turns": turns}
    load_inputs(load_config(settings), make_mesh())
    assert ("earlier replies end in '<|end|>'" in caplog.text) == (turns == "all") and "add id" not in caplog.text


@pytest.mark.parametrize(
    ("template", "sampled", "answer"),
    [
        (CHANNELS, "<|call|>hmm<|end|><|start|>assistant<|call|>Yes", "Yes"),
        (CHANNELS, "<|call|>Yes", "Yes"),
        (CHATML, "A<|call|>B", "A<|call|>B"),
    ],
)
def test_a_sampled_replys_answer_starts_after_its_reasoning(tmp_path, template, sampled, answer):
    tokenizer = load_tokenizer(write_tokenizer(tmp_path, template))
    ids = tokenizer.encode(sampled)
    assert tokenizer.decode(ids[Renderer(tokenizer).template.answer_start(ids) :]) == answer


def test_an_old_transformers_that_drops_a_tokenizers_spaces_is_refused(tmp_path, monkeypatch):
    file = write_tokenizer(tmp_path) / "tokenizer.json"
    monkeypatch.setattr("transformers.__version__", "5.17.0")  # By name, as transformers replaces its module.
    load_tokenizer(tmp_path)
    file.write_text(json.dumps(json.loads(file.read_text()) | {"pre_tokenizer": None}))
    with pytest.raises(jengine.ConfigError, match="5.17.0 drops this tokenizer's spaces; install 5.22"):
        load_tokenizer(tmp_path)
