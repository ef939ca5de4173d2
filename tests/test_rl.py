"""`jengine train` with `rl.reward`, on a tiny model with one token a byte. The runs share an engine."""

import gc
import json
import re
import sys
import threading
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import yaml

import jengine
from image_support import IMAGE, noise
from image_support import write_model as write_vision_config
from jengine import ConfigError, DatumError
from jengine.cli import eval as eval_command
from jengine.cli.main import main
from jengine.data import preflight
from jengine.io.tokenizer import load_tokenizer
from jengine.recipes import setup
from jengine.recipes import train as recipe
from jengine.recipes.config.load import read_settings
from jengine.recipes.monitoring import loss_plot
from jengine.recipes.rl.figures import advantages
from jengine.recipes.rl.shapes import OneShape
from jengine.recipes.watchdog import Watchdog
from resharding import write_model
from support import TINY, assert_matches, compilations, make_mesh, write_rows, write_tokenizer
from test_processes import flags, run_two

ROWS = [{"prompt": "n" * n, "number": n} for n in range(1, 9)]
END = 257
STOPS = [END, *range(200, 232)]  # So many that a random model's replies have all lengths.
REWARDS = """
def low(row, completion, tokens):
    return sum(token < 128 for token in tokens) / len(tokens)
"""
FAULTY = """
calls = []

def score(row, completion):
    calls.append(row["number"])
    if calls.count(3) > 4:
        {}
    return len(completion)
"""
COUNTED = """
import itertools, os, pathlib

count = itertools.count()

class Again:
    def __init__(self, row):
        self.answers = iter([str(row["number"])])

    def step(self, reply):
        return next(self.answers, None)

def score(row, completion, tokens):
    if next(count) == int(os.environ.get("FAIL_AFTER", -1)):
        raise OSError("full")
    with pathlib.Path(__file__).with_name("calls").open("a") as file:
        file.write(f"{row} {tokens}\\n")
    return sum(tokens) / len(tokens)
"""
TIMED = ("_per_second", "data_wait_share", "tflops_per_device", "host_memory_gib")


def write_policy(folder):
    write_tokenizer(write_model(folder, TINY | {"num_hidden_layers": 1, "eos_token_id": STOPS}))
    (folder / "rewards.py").write_text(REWARDS)
    return {
        "model.name": folder,
        "data.train": write_rows(folder / "rows.jsonl", ROWS),
        "rl": {"reward": f"{folder}/rewards.py:low", "group_size": 4, "max_tokens": 10, "sampler_batch_size": 16},
        "train": {"steps": 1, "batch_size": 4},
        "optimizer": {"learning_rate": 0.01, "warmup_steps": 0, "decay": "constant"},
    }


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    base, engines = tmp_path_factory.mktemp("base"), {}

    def build_once(config, *args):
        if (key := repr((config.model, config.optimizer, config.train.microbatch_tokens))) not in engines:
            engines[key] = setup.build_engine(config, *args)
        return engines[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recipe, "build_engine", build_once)
        patch.setattr(recipe, "plot_loss", lambda *_: None)
        for module in (recipe, eval_command):
            patch.setattr(module, "join_mesh", lambda _: make_mesh())
        patch.setattr(sys, "path", sys.path.copy())
        patch.setenv("XDG_CACHE_HOME", str(base / "cache"))
        yield write_policy(base)


@pytest.fixture
def run(settings, tmp_path):
    def run(*hooks, folder="run", **changes):
        """The lines of the metrics. In a keyword, __ stands for a dot."""
        changes = {key.replace("__", "."): value for key, value in changes.items()}
        jengine.train(settings | {"output_dir": tmp_path / folder} | changes, hooks)
        return read(tmp_path / folder / "metrics.jsonl")

    return run


@pytest.fixture(scope="module")
def tokenizer(settings):
    return load_tokenizer(settings["model.name"])


@pytest.fixture
def updates(monkeypatch):
    """The weights and the raw gradient at each update."""
    found, optim_step = [], jengine.Engine.optim_step

    def watched(engine, state):
        found.append(types.SimpleNamespace(weights=engine.weights(state), gradients=engine.gradients(state)))
        return optim_step(engine, state)

    monkeypatch.setattr(jengine.Engine, "optim_step", watched)
    return found


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def untimed(lines):
    return [{name: x for name, x in line.items() if not name.endswith(TIMED)} for line in lines]


def asked(text):
    return f"<|start|>user\n{text}<|end|>\n<|start|>assistant\n"


@pytest.fixture(scope="module")
def plain(settings):
    """TRL's `_compute_loss` over the plain forward pass, on sequences that are padded to one length."""
    model = jengine.load_model(settings["model.name"], dtype="float32")

    @jax.jit
    def logprobs(weights, ids, temperature):
        logits = jax.vmap(lambda row: jengine.apply(model, weights, row))(ids[:, :-1])
        return jnp.take_along_axis(jax.nn.log_softmax(logits / temperature), ids[:, 1:, None], axis=2)[..., 0]

    def loss(p, old, reference, mask, advantage, name="ppo", clip=(0.8, 1.2), kl_coef=0.0, weighting="token"):
        log_ratio = (p - old) * mask
        if name == "gspo":
            log_ratio = log_ratio.sum(1, keepdims=True) / mask.sum(1, keepdims=True)
        ratio, advantage = jnp.exp(log_ratio), advantage[:, None]
        each = -jnp.minimum(ratio * advantage, jnp.clip(ratio, *clip) * advantage)
        if name == "cispo":
            each = -jax.lax.stop_gradient(jnp.minimum(ratio, clip[1])) * advantage * p
        each += kl_coef * (jnp.exp(reference - p) - (reference - p) - 1)
        if weighting == "sample":
            return ((each * mask).sum(1) / mask.sum(1)).mean()
        return (each * mask).sum() / mask.sum()

    def gradient(weights, ids, temperature, *args, **kwargs):
        p, backward = jax.vjp(lambda weights: logprobs(weights, ids, temperature), weights)
        value, d_p = jax.value_and_grad(loss)(p, *args, **kwargs)
        return float(value), jax.device_get(backward(d_p)[0])

    return types.SimpleNamespace(logprobs=logprobs, gradient=gradient)


def padded(sequences, length):
    """Each sequence is a list of (ids, whether they are trained)."""
    ids, mask = np.zeros((2, len(sequences), length), np.int32)
    for row, parts in enumerate(sequences):
        tokens = [(token, trained) for part, trained in parts for token in part]
        ids[row, : len(tokens)], mask[row, : len(tokens)] = zip(*tokens, strict=True)
    return ids, mask[:, 1:].astype(np.float32)


def test_advantages_by_hand():
    rewards = np.array([[1.0, 0, 0, 0], [0.1, 0.1, 0.1, 0.1], [2, 0, 2, 0]])
    centred = np.array([[0.75, -0.25, -0.25, -0.25], [0, 0, 0, 0], [1, -1, 1, -1]])
    np.testing.assert_array_equal(advantages(rewards, "none"), centred)
    np.testing.assert_allclose(advantages(rewards, "group"), centred / [[0.5001], [1], [(4 / 3) ** 0.5 + 1e-4]])
    # The squares add up to 9.04, and the mean is 0.45.
    np.testing.assert_allclose(advantages(rewards, "batch"), centred / (((9.04 - 12 * 0.45**2) / 11) ** 0.5 + 1e-4))
    assert not advantages(np.full((1, 3), 0.1), "group").any()


@pytest.mark.parametrize(
    ("changes", "formula"),
    [
        ({"rl__passes": 2, "rl__clip_high": 1.28}, {"clip": (0.8, 1.28)}),
        ({"rl__mask_truncated": True, "rl__temperature": 0.7}, {}),
        ({"rl__minibatches": 2, "data__weighting": "sample"}, {"weighting": "sample"}),
        ({"rl__passes": 2, "rl__loss": "cispo", "rl__clip_high": 1.1}, {"name": "cispo", "clip": (0, 1.1)}),
        ({"rl__kl_coef": 0.5, "rl__temperature": 0.7, "train__steps": 2}, {"kl_coef": 0.5}),
        (
            {"rl__loss": "gspo", "rl__minibatches": 2, "rl__passes": 2, "rl__clip_low": 0.5, "rl__clip_high": 2.0},
            {"name": "gspo", "clip": (0.5, 2.0), "weighting": "sample"},
        ),
    ],
    ids=["ppo", "masked", "by-sample", "cispo", "kl", "gspo"],
)
def test_every_update_has_the_gradient_of_trls_formula(run, plain, tokenizer, updates, changes, formula):
    seen = []

    def reward(row, completion, tokens, stopped):
        value = 0.3 if row["number"] % 4 == 0 else np.mean(tokens) / 100  # Some groups have no signal.
        seen.append((tokenizer.encode(asked(row["prompt"])), tokens, stopped, value))
        return value

    line = run(rl__reward=reward, **changes)[-1]
    prompts, replies, stopped, rewards = zip(*seen[-16:], strict=True)
    trained = [x or not changes.get("rl__mask_truncated") for x in stopped]
    ids, mask = padded([[(a, False), (b, on)] for a, b, on in zip(prompts, replies, trained, strict=True)], 40)
    groups = np.reshape(rewards, (4, 4))
    deviations = groups.std(axis=1, ddof=1)
    advantage = ((groups - groups.mean(axis=1)[:, None]) / (deviations[:, None] + 1e-4)).ravel().astype(np.float32)
    parts = np.split(np.arange(16), changes.get("rl__minibatches", 1)) * changes.get("rl__passes", 1)
    assert len(updates) == len(parts) * line["step"] and 0 < np.mean(stopped) < 1 and 0 < np.mean(deviations == 0) < 1

    temperature, losses = changes.get("rl__temperature", 1.0), []
    old, reference = (plain.logprobs(updates[n].weights, ids, temperature) for n in (-len(parts), 0))
    for part, update in zip(parts, updates[-len(parts) :], strict=True):
        given = (x[part] for x in (old, reference, mask, advantage))
        loss, expected = plain.gradient(update.weights, ids[part], temperature, *given, **formula)
        assert_matches(update.gradients, {name: expected[name] for name in update.gradients})
        losses.append(loss)
    lengths, gap = list(map(len, replies)), np.asarray(reference - old)[mask > 0]
    figures = {
        "loss": np.mean(losses),
        "reward": groups.mean(),
        "reward_std": deviations.mean(),
        "no_signal_share": np.mean(deviations == 0),
        "completion_tokens": np.mean(lengths),
        "longest_completion": max(lengths),
        "truncated_share": 1 - np.mean(stopped),
        **({"entropy": -np.asarray(old)[mask > 0].mean()} if all(trained) else {}),
        **({"kl": np.mean(np.exp(gap) - gap - 1)} if "kl_coef" in formula else {}),
    }
    assert {name: line[name] for name in figures} == pytest.approx(figures, abs=1e-5)
    assert line.get("kl", 1) > 0.01
    if len(parts) > 1:
        assert 0 < line["clip_share"] < 1 and line["ratio_min"] < 0.9 and line["skipped_updates"] == 0
    else:
        assert [line["ratio_min"], line["ratio_max"]] == pytest.approx([1, 1], abs=1e-4)


def test_the_reward_rises_and_200_steps_compile_nothing_and_hold_no_more_memory(run):
    """The replies' lengths drift, and so does the number of groups that are trained."""
    counts, step = [], [0]

    def reward(row, completion, tokens):
        wanted = -1 if 60 < step[0] <= 130 else 1
        return wanted * len(tokens) * (row["number"] <= 1 + step[0] % 9)

    def count(info):
        step[0] = info.step
        if info.step in (3, 200):
            gc.collect()
            counts.append((len(compiled), sum(x.nbytes for x in jax.live_arrays()), len(gc.get_objects())))

    with compilations() as compiled:
        lines = run(count, rl__reward=reward, train__steps=200, train__batch_size=8, rl__group_size=2)
    (programs, held, objects), after = counts
    assert after[:2] == (programs, held) and after[2] < objects + 2000
    lengths, tokens = ([line[name] for line in lines] for name in ("completion_tokens", "step_consumed_tokens"))
    assert np.mean(lengths[:5]) + 2 < np.mean(lengths[55:60]) and max(tokens) > 8 * min(tokens)


def test_rollouts_that_overfill_the_planned_shape_give_the_same_gradient(run, updates, monkeypatch):
    calls, forward_backward = [], jengine.Engine.forward_backward

    def counted(engine, state, batch, *args, **kwargs):
        calls.append(batch.tokens.input_ids.shape)
        return forward_backward(engine, state, batch, *args, **kwargs)

    def planned_for_one(self, engine, count, *lengths, plan=OneShape.__init__):
        plan(self, engine, 1, *lengths)

    monkeypatch.setattr(jengine.Engine, "forward_backward", counted)
    whole = run(rl__group_size=48)
    monkeypatch.setattr(OneShape, "__init__", planned_for_one)
    halves = run(rl__group_size=48, folder="halves")
    assert len(calls) == 3 and calls[1] == calls[2]
    assert_matches(updates[1].gradients, updates[0].gradients)
    assert halves[0]["step_consumed_tokens"] == whole[0]["step_consumed_tokens"]


def test_equal_rewards_never_end_the_run(run, caplog):
    lines = run(rl__reward=lambda row, completion: True, train__steps=11, train__max_skipped_steps=1)
    assert [(x["skipped"], x["grad_norm"], x["no_signal_share"], x["reward"]) for x in lines] == [(False, 0, 1, 1)] * 11
    assert caplog.text.count("have had equal rewards") == 1


def test_several_rewards_add_up_and_each_has_a_metric(run, settings, tmp_path):
    threads = set()

    def size(row, completion):
        threads.add(threading.current_thread().name)
        return np.float32(len(row.pop("prompt")))  # No other call sees the change.

    rewards = [settings["rl"]["reward"], size, size]
    [line] = run(
        rl__reward=rewards, rl__reward_weights=[2, -1, 0.5], train__batch_size=8, rl__threads=3, log__samples=2
    )
    assert line["rewards/size"] == line["rewards/size_2"] == 4.5 and 0 < line["rewards/low"] < 1
    assert line["reward"] == pytest.approx(2 * line["rewards/low"] - 2.25)
    assert all(name.startswith("jengine-reward") for name in threads)
    samples = read(tmp_path / "run/samples.jsonl")
    assert [x["step"] for x in samples] == [1, 1]
    for sample in samples:
        number = int(sample["row"].removeprefix(f"{settings['data.train']}, line "))
        assert (sample["prompt"], sample["rewards/size"]) == (asked("n" * number), number)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("return 1 / 0", r" raised ZeroDivisionError: division by zero \(.*faulty.py, line 7\)"),
        ("raise SystemExit(3)", " raised SystemExit: 3"),
        ("return float('nan')", ": expected a finite number, got nan for the completion "),
        ("return", ": expected a finite number, got None"),
        ("return '1'", ": expected a finite number, got '1'"),
    ],
    ids=["raises", "exits", "nan", "none", "text"],
)
def test_a_reward_that_fails_names_its_row_and_the_last_step_is_saved(run, tmp_path, fault, message):
    (tmp_path / "faulty.py").write_text(FAULTY.format(fault))
    with pytest.raises(DatumError, match=f"rows.jsonl, line 3: the reward score{message}"):
        run(rl__reward=f"{tmp_path}/faulty.py:score", train__steps=3, train__batch_size=8)
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-1"]


def test_a_stopped_run_resumes_to_the_same_figures_samples_and_weights(run, settings, tmp_path, capsys):
    changes = {"train__steps": 6, "train__eval_every": 2, "rl__kl_coef": 0.1, "rl__passes": 2, "log__samples": 2}
    changes |= {"data__eval": settings["data.train"], "rl__eval_samples": 2, "checkpoint__keep_best": True}

    def stop(info):
        if info.step == 3:
            raise KeyError

    unbroken = run(folder="unbroken", **changes)
    with pytest.raises(KeyError):
        run(stop, **changes)
    assert untimed(run(**changes)) == untimed(unbroken)
    for name in ("samples.jsonl", "model/model.safetensors"):
        assert (tmp_path / "run" / name).read_bytes() == (tmp_path / "unbroken" / name).read_bytes()
    assert [x["step"] for x in read(tmp_path / "run/samples.jsonl")] == [0, 0, 2, 2, 4, 4, 6, 6]

    held_out = {line["step"]: line["eval_reward"] for line in unbroken if "eval_reward" in line}
    best = max(held_out, key=held_out.get)
    assert held_out[best] > max(unbroken[0]["initial_eval_reward"] + 0.1, min(held_out.values()))
    assert (tmp_path / "run/checkpoints/best").resolve().name == f"step-{best}"
    training, evaluated = loss_plot.loss_figure(unbroken).axes[0].lines
    assert list(training.get_ydata()) == [x["reward"] for x in unbroken] and len(evaluated.get_ydata()) == 4

    words = [f"checkpoint.weights_from={tmp_path}/run/checkpoints/best", f"data.eval={settings['data.train']}"]
    assert main(["eval", *words]) == 2 and "pass rl.reward" in capsys.readouterr().err
    words.append(f"rl.reward={settings['rl']['reward']}")
    assert main(["eval", *words, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["reward"] == held_out[best]

    with pytest.raises(ConfigError, match=r"a finished run \(rl.kl_coef was 0.1 and is now 0.2\)"):
        run(**changes | {"rl__kl_coef": 0.2})


@pytest.mark.parametrize("large", [False, True])
def test_a_run_resumes_with_a_mended_row_and_not_with_other_prompts(run, tmp_path, monkeypatch, caplog, large):
    if large:
        monkeypatch.setattr(preflight, "RENDER_ALL", (0, 0))
    rows = write_rows(tmp_path / "rows.jsonl", ROWS)
    changes = {"data__train": rows, "rl__reward": lambda row, completion: row["number"], "train__batch_size": 8}
    run(**changes)
    write_rows(rows, [row | {"number": 2} for row in ROWS])
    assert [line["reward"] for line in run(**changes, train__steps=2)] == [4.5, 2]
    assert "may differ after a change to the rows of data.train\n" in caplog.text
    write_rows(rows, [*ROWS[:-1], {"prompt": "other"}])
    with pytest.raises(ConfigError, match=r"a different run \(the tokens and weights of data.train"):
        run(**changes, train__steps=3)


def test_an_edited_reward_starts_the_best_anew_and_keeps_the_earlier_one(run, settings, tmp_path, caplog):
    changes = {"rl__reward": f"{tmp_path}/edited.py:score", "data__eval": settings["data.train"]}
    changes |= {"train__eval_every": 1, "checkpoint__keep_best": True, "checkpoint__keep": 1}
    for steps, reward, best, kept in [(1, 100, 1, [1]), (2, 100, 1, [1, 2]), (3, 1, 3, [1, 3]), (4, 1, 3, [1, 3, 4])]:
        (tmp_path / "edited.py").write_text(f"def score(row, completion):\n    return {reward}\n")
        caplog.clear()
        run(**changes, train__steps=steps)
        assert ("a change to the source of rl.reward" in caplog.text) == (steps == 3)
        assert (tmp_path / "run/checkpoints/best").resolve().name == f"step-{best}"
        assert sorted(x.name for x in (tmp_path / "run/checkpoints").glob("step-*")) == [f"step-{n}" for n in kept]


def test_eval_takes_an_rl_runs_settings_and_none_of_its_code(run, settings, tmp_path):
    reward = settings["rl"]["reward"]
    once = types.SimpleNamespace(step=lambda reply: None)
    run(rl__environment=lambda row: once, rl__reward_weights=[2], rl__system_prompt="s", rl__clip_low=0.5)

    def read_with(*words):
        given = {"checkpoint.weights_from": str(tmp_path / "run"), "data.eval": "rows.jsonl"}
        return eval_command.eval_config(read_settings(given, words)).rl

    with pytest.raises(ConfigError, match="pass rl.environment"):
        read_with(f"rl.reward={reward}")
    rl = read_with(f"rl.reward={reward}", "rl.environment=null", "rl.loss=dro")
    assert (rl.max_tokens, rl.system_prompt, rl.reward_weights, rl.environment) == (10, "s", [2], None)
    rl = read_with("rl.reward=a:other", "rl.environment=a:b", "rl.max_tokens=5")
    assert (rl.max_tokens, rl.reward_weights) == (5, [])
    assert not read_with("loss.name=cross_entropy").reward


def test_steps_whose_completions_are_all_masked_name_the_limit(run):
    endless = types.SimpleNamespace(step=lambda reply: "more")
    with pytest.raises(jengine.JengineError, match="every completion was cut off.*raise rl.max_tokens or rl.max_turns"):
        run(rl__mask_truncated=True, rl__environment=lambda row: endless)


def test_the_seed_the_step_and_the_place_each_change_the_samples(run, tmp_path, monkeypatch):
    replies, doing = [], []
    monkeypatch.setattr(Watchdog, "move_on", lambda _, what, **__: doing.append(what))
    rows = write_rows(tmp_path / "same.jsonl", [ROWS[0]] * 4)
    for seed in range(2):
        same = {"rl__reward": lambda row, completion, tokens: replies.append(tokens) or 0, "data__train": rows}
        run(folder=str(seed), train__steps=2, train__seed=seed, **same)
    long = [tuple(x) for x in replies if len(x) > 2]
    assert len(set(long)) == len(long) > 32
    assert doing.count("sampling") >= 4 and doing.count("the rewards") == 4


def test_the_schedule_counts_steps_whatever_their_updates(run):
    rising = {"optimizer": {"learning_rate": 0.01, "warmup_steps": 2, "decay": "linear", "final_ratio": 0.5}}
    lines = run(train__steps=4, rl__minibatches=3, **rising)
    assert [line["learning_rate"] for line in lines] == pytest.approx([0.005, 0.01, 0.0075, 0.005])


def test_turns_keep_the_sampled_ids_and_train_none_of_the_environments(run, plain, tokenizer, updates):
    episodes = []

    class Counter:
        def __init__(self, row):
            self.row, self.replies, self.closed = row, [], 0

        def step(self, reply):
            self.replies.append(reply)
            if len(self.replies) == 1:
                return "<|end|>"  # A result may quote anything.
            return {"role": "user", "content": "more"} if self.row["number"] % 2 else None

        def close(self):
            self.closed += 1

    def reward(row, completion, environment, tokens, stopped, messages):
        episodes.append(types.SimpleNamespace(**locals(), value=np.mean(tokens) / 100))
        return episodes[-1].value

    [line] = run(rl__reward=reward, rl__environment=Counter, rl__max_turns=3, rl__max_tokens=80)
    answers = ["\n<|start|>tool\n<|end|><|end|>\n<|start|>assistant\n", f"\n{asked('more')}"]
    sequences, retokenised = [], 0
    for episode in episodes:
        ends = [at + 1 for at, token in enumerate(episode.tokens[:-1]) if token in STOPS]
        replies = [x.tolist() for x in np.split(episode.tokens, ends)]
        between = [tokenizer.encode(text) for text in [asked(episode.row["prompt"]), *answers]]
        sequences.append([x for pair in zip(between, replies, strict=False) for x in zip(pair, (0, 1), strict=True)])
        texts = [tokenizer.decode(x[:-1]) for x in replies if x[-1] in STOPS]
        retokenised += tokenizer.encode(tokenizer.decode(episode.tokens)) != episode.tokens
        assert (episode.environment.replies, episode.environment.closed) == (texts, 1)
        assert episode.stopped == (len(texts) == 2 and episode.row["number"] % 2 == 0)
        roles = ["user", "assistant", "tool", "assistant", "user", "assistant"][: 2 * len(replies)]
        assert [x["role"] for x in episode.messages] == roles and episode.messages[-1]["content"] == episode.completion
        assert sum(len(ids) for ids, _ in sequences[-1][1:]) <= 80
    assert retokenised > 8 and {4, 6} <= set(map(len, sequences)) <= {2, 4, 6}
    assert line["turns"] == np.mean([len(x) / 2 for x in sequences])

    ids, mask = padded(sequences, 112)
    advantage = advantages(np.reshape([x.value for x in episodes], (4, 4)), "group").ravel().astype(np.float32)
    old = plain.logprobs(updates[0].weights, ids, 1.0)
    _, expected = plain.gradient(updates[0].weights, ids, 1.0, old, old, mask, advantage)
    assert_matches(updates[0].gradients, {name: expected[name] for name in updates[0].gradients})


@pytest.mark.parametrize(
    ("answer", "message"),
    [(lambda: {}["x"], " raised KeyError"), (lambda: 5, ": expected a text, a message, a list of messages or None")],
    ids=["raises", "number"],
)
def test_an_environment_that_fails_names_its_row_and_all_are_closed(run, answer, message):
    open_rows = []

    def start(row):
        open_rows.append(row)
        step = lambda reply: answer() if row["number"] == 5 else None  # noqa: E731
        return types.SimpleNamespace(step=step, close=lambda: open_rows.remove(row))

    with pytest.raises(DatumError, match=f"rows.jsonl, line 5: the environment{message}"):
        run(rl__environment=start, train__batch_size=8)
    assert not open_rows


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rl__reward": "reward"}, "rl.reward.0: expected FILE.py:NAME or MODULE:NAME"),
        ({"rl__reward": "absent.py:f"}, "rl.reward: cannot load absent.py: FileNotFoundError"),
        ({"rl__reward": "absent:f"}, "rl.reward: cannot load absent: ModuleNotFoundError"),
        ({"rl__reward": "jengine.rewards:numeric"}, "has no 'numeric'; did you mean 'numeric_answer'"),
        ({"rl__reward": "math:pi"}, "expected math:pi to be a function or a class"),
        ({"rl__reward": lambda prompts, completions, answer: 0}, "expected <lambda>(row, completion), optionally"),
        ({"rl__reward": lambda prompts, completions, **kwargs: 0}, "unlike in TRL, a reward scores one completion"),
        ({"rl__reward": lambda row, completion, environment: 0}, "takes `environment`, so set rl.environment"),
        ({"rl__reward": None}, "rl.group_size needs rl.reward"),
        ({"rl__reward_weights": [1, 2]}, "rl.reward_weights: expected 1, like rl.reward, got 2"),
        ({"rl__group_size": 1}, "rl.group_size: Input should be greater than or equal to 2"),
        ({"rl__temperature": 0}, "rl.temperature: Input should be greater than 0"),
        ({"rl__clip_high": 0.28}, "rl.clip_high: Input should be greater than or equal to 1"),
        ({"rl__loss": "dro", "rl__clip_low": 0.5}, "rl.clip_low is not a setting of rl.loss=dro"),
        ({"loss__name": "kto"}, "loss.name does not go with rl.reward"),
        ({"rl__num_generations": 4}, "did you mean 'rl.group_size'"),
        ({"rl__minibatches": 17}, "rl.minibatches: expected at most a step's rollouts"),
        ({"train__microbatch_tokens": 32}, "may have 36 tokens, which would not fit train.microbatch_tokens=32"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(run, tmp_path, changes, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        run(**changes)
    assert not (tmp_path / "run").exists()


def test_the_guides_rewards_config_and_environment_run(run, tmp_path, monkeypatch):
    guide = (Path(__file__).parent.parent / "docs/guides/rl.md").read_text()
    [row], [rewards, game], [config] = (re.findall(rf"```{x}\n(.*?)```", guide, re.S) for x in ("jsonl", "py", "yaml"))
    monkeypatch.chdir(tmp_path)
    Path("rewards.py").write_text(rewards)
    Path("game.py").write_text(game)
    rows = write_rows(tmp_path / "prompts.jsonl", [json.loads(row) | {"secret": 5}] * 4)
    named = {key: x for key, x in yaml.safe_load(config)["rl"].items() if key.startswith("reward")}
    [line] = run(data__train=rows, **{f"rl__{key}": x for key, x in named.items()})
    assert line["reward"] == pytest.approx(0.2 * (1 - line["truncated_share"])) and line["rewards/correct"] == 0
    playing = {"rl__reward": "game.py:won", "rl__environment": "game.py:Guess", "rl__max_tokens": 80}
    [line] = run(folder="game", data__train=rows, rl__group_size=16, **playing)
    assert line["turns"] > 1 and 0 < line["reward"] < 1


def test_a_step_whose_rows_are_all_skipped_is_skipped(run, tmp_path, monkeypatch):
    monkeypatch.setattr(preflight, "RENDER_ALL", (0, 0))
    rows = write_rows(tmp_path / "long.jsonl", [ROWS[0], {"prompt": "n" * 99}])
    lines = run(data__train=rows, data__max_length=40, train__steps=2, train__batch_size=1)
    assert {(x.get("skip_reason_name"), x["reward"] is None) for x in lines} == {(None, False), ("ZERO_WEIGHT", True)}


@pytest.mark.meshes
def test_rows_with_images_and_an_moes_routes_train_at_a_ratio_of_1(run, tmp_path):
    """A random model also writes the images' placeholders."""
    (folder := tmp_path / "vision").mkdir()
    write_model(folder, jengine.load_model(write_vision_config(folder, "gemma4"), pretrained=False).config)
    noise(12, 12).save(tmp_path / "cat.png")
    rows = write_rows(tmp_path / "pictures.jsonl", [{"prompt": "What?", "image": "cat.png"}, {"prompt": "None?"}])
    seen, again = [], types.SimpleNamespace(step=lambda reply: "more")

    def reward(row, completion, tokens, stopped):
        seen.append((tokens[-1], stopped))
        return np.mean(tokens)

    changes = {"data__train": rows, "data__max_pixels": 144, "rl__group_size": 32}
    changes |= {
        "model__lora": {},
        "rl__environment": lambda row: again,
        "rl__stop_strings": list("abcdefghij"),
        "rl__max_tokens": 48,
    }
    [line] = run(model__name=folder, rl__reward=reward, **changes)
    assert [line["ratio_min"], line["ratio_max"]] == pytest.approx([1, 1], abs=1e-4)
    assert line["step_consumed_img_tokens"] > 0 and line["grad_norm"] > 0 and line["turns"] > 1
    assert (IMAGE, False) in seen and (IMAGE, True) not in seen


@pytest.mark.meshes
def test_two_processes_give_the_figures_of_one_and_both_hear_of_a_failure(run, settings, tmp_path):
    (tmp_path / "task.py").write_text(COUNTED)
    changes = {"rl.reward": f"{tmp_path}/task.py:score", "rl.environment": f"{tmp_path}/task.py:Again"}
    changes |= {"rl.max_tokens": 40, "rl.loss": "gspo", "rl.passes": 2, "rl.clip_low": 0.5, "rl.clip_high": 2}
    changes |= {"rl.kl_coef": 0.1, "data.eval": str(settings["data.train"]), "log.samples": 2, "train.steps": 2}
    alone = run(**changes)
    calls = sorted((tmp_path / "calls").read_text().splitlines())
    (tmp_path / "calls").unlink()

    # The third step's first reward fails, on the second process alone.
    config = json.loads(json.dumps(settings | changes, default=str)) | {"train.steps": 3, "train.eval_every": 2}
    (tmp_path / "two.yaml").write_text(json.dumps(config | {"output_dir": str(tmp_path / "two")}))
    statuses, logs = run_two(
        tmp_path,
        lambda *place: ["-m", "jengine", "train", tmp_path / "two.yaml", *flags(*place)],
        lambda _, own: {"FAIL_AFTER": str(len(calls) // 2)} if own else {},
        devices=1,
    )
    assert statuses == [2, 2], "\n".join(logs)
    for log in logs:
        assert re.search(r"error: process 1: .*rows.jsonl, line \d: the reward score raised OSError: full", log)
    assert [path.name for path in (tmp_path / "two/checkpoints").iterdir()] == ["step-2"]
    together = (tmp_path / "calls").read_text().splitlines()
    assert sorted(together[: len(calls)]) == calls and len(together) == len(calls) + 8
    assert read(tmp_path / "two/samples.jsonl") == read(tmp_path / "run/samples.jsonl")
    for found, expected in zip(read(tmp_path / "two/metrics.jsonl"), untimed(alone), strict=True):
        same = {name: x for name, x in expected.items() if not re.search("padding|microbatch|attn", name)}
        assert {name: found[name] for name in same} == pytest.approx(same, rel=1e-4, abs=1e-5)
