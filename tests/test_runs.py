"""Runs that are stopped, damaged, continued and watched. One device, and an engine that the runs share."""

import dataclasses
import gzip
import json
import os
import shutil
import signal
import struct
import sys
import threading
import types

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jengine
from jengine.cli.main import main
from jengine.data import preflight
from jengine.io import arrays
from jengine.io.manifest import Checkpoint
from jengine.parallel import launch
from jengine.recipes import batches as batches_module
from jengine.recipes import compilation_cache, loop, setup
from jengine.recipes import train as recipe
from jengine.recipes.config.load import load_config
from jengine.recipes.loader import DataLoader
from jengine.recipes.monitoring import compile_timer, loss_plot, usage
from jengine.recipes.objectives import Supervised
from jengine.recipes.output import lines
from resharding import write_model
from support import TINY, chat, make_mesh, write_rows, write_tokenizer

ROWS = [chat("n" * n, "yes " * (1 + n % 3)) for n in range(1, 12)]


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    base = write_tokenizer(write_model(tmp_path_factory.mktemp("base"), TINY | {"num_hidden_layers": 1}))
    rows, engines = write_rows(base / "rows.jsonl", ROWS), {}

    def build_once(config, *args):
        # With a constant rate, the number of steps does not matter.
        key = repr((config.optimizer, config.train.offload))
        if key not in engines:
            engines[key] = setup.build_engine(config, *args)
        return engines[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recipe, "build_engine", build_once)
        patch.setattr(recipe, "join_mesh", lambda _: make_mesh())
        patch.setenv("XDG_CACHE_HOME", str(base / "cache"))
        optimizer = {"learning_rate": 0.02, "warmup_steps": 6, "decay": "constant"}
        yield {"model.name": base, "data.train": rows, "train.steps": 9, "train.batch_size": 4, "optimizer": optimizer}


@pytest.fixture(scope="module")
def unbroken(settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    jengine.train(settings | {"output_dir": folder, "checkpoint.every": 4, "log.peak_tflops": 0.5})
    return folder


@pytest.fixture
def run(settings, tmp_path):
    def run(*hooks, **changes):
        """The steps that were run. In a keyword, __ stands for a dot."""
        steps, changes = [], {key.replace("__", "."): value for key, value in changes.items()}
        jengine.train(settings | {"output_dir": tmp_path} | changes, [lambda info: steps.append(info.step), *hooks])
        return steps

    return run


@pytest.fixture
def finished(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path, dirs_exist_ok=True)


def metrics(folder, *names):
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return [[line[name] for name in names] for line in lines] if names else lines


def kept(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def assert_same(folder, other):
    assert metrics(folder, "step", "loss", "learning_rate") == metrics(other, "step", "loss", "learning_rate")
    assert (folder / "model/model.safetensors").read_bytes() == (other / "model/model.safetensors").read_bytes()


def at(step, act):
    return lambda info: info.step == step and act()


class Total:
    value = 0

    def __call__(self, info):
        self.value += info.step

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


@pytest.mark.quick
def test_signals_save_their_step_and_the_run_and_its_hooks_go_on_from_it(run, unbroken, tmp_path):
    handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)]
    with pytest.raises(SystemExit, match="143"):
        run(at(2, lambda: [signal.raise_signal(signal.SIGTERM) for _ in range(2)]), Total())
    with pytest.raises(KeyboardInterrupt):  # In the warm-up, and inside the second epoch.
        run(at(5, lambda: signal.raise_signal(signal.SIGINT)), Total())
    assert kept(tmp_path) == ["step-2", "step-5"] and not (tmp_path / "model").exists()
    assert handlers == [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)]
    assert run(total := Total()) == [6, 7, 8, 9] and total.value == 45
    assert_same(tmp_path, unbroken)


def test_more_steps_continue_a_finished_run_and_changes_are_reported(run, unbroken, tmp_path, caplog):
    run(train__steps=4)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "loss": 1.0}\n{"step": 6, "lo')
    assert run(checkpoint__keep=1) == [5, 6, 7, 8, 9] and kept(tmp_path) == ["step-9"]
    assert "train.steps was 4 and is now 9; checkpoint.keep was 3 and is now 1" in caplog.text
    assert_same(tmp_path, unbroken)
    assert run() == [] and len(metrics(tmp_path)) == 9


def test_damaged_checkpoints_are_set_aside_and_the_last_whole_one_is_used(run, finished, unbroken, caplog):
    (finished / "checkpoints/step-9/jengine.json").unlink()
    file = max(finished.glob("checkpoints/step-8/*/optimizer/**/d/*"), key=os.path.getsize)
    file.write_bytes(file.read_bytes()[::-1])
    assert run() == [5, 6, 7, 8, 9] and "going back to step-4" in caplog.text
    assert kept(finished) == ["damaged-step-8", "damaged-step-9", "step-4", "step-9"]
    assert_same(finished, unbroken)

    for name in ("step-4", "step-9"):
        (finished / "checkpoints" / name / "jengine.json").write_text("")
    with pytest.raises(jengine.CheckpointError, match="no older one is whole"):
        run()
    assert len(metrics(finished)) == 9 and len(kept(finished)) == 4


def test_a_full_disk_stops_the_run_and_costs_no_checkpoint(run, unbroken, tmp_path, monkeypatch):
    def fill():
        def fail(writer):
            wait(writer)
            if "step-4" in str(writer._folders[0]):
                raise OSError(28, "No space left on device")

        wait = arrays.Writer.wait
        patch.setattr(arrays.Writer, "wait", fail)

    with monkeypatch.context() as patch, pytest.raises(jengine.CheckpointError, match="No space.*resumes after step 2"):
        run(at(1, fill), checkpoint__every=2, checkpoint__keep=1)
    assert kept(tmp_path) == ["step-2"]
    assert run(checkpoint__every=4)[0] == 3 and "step-4" in kept(tmp_path)
    assert_same(tmp_path, unbroken)


def test_the_best_checkpoint_outlives_newer_ones_and_a_restart(run, settings, tmp_path, monkeypatch):
    losses = [9.0, 5.0, 2.0, 3.0, float("nan"), 4.0, 2.5]
    monkeypatch.setattr(loop.Loop, "_evaluate", lambda _, state, step, stop=None: {"eval_loss": losses[step]})
    best = {"checkpoint__keep_best": True, "checkpoint__keep": 1, "train__eval_every": 1}
    with pytest.raises(jengine.ConfigError, match="keep_best needs data.eval"):
        run(**best)
    with pytest.raises(jengine.ConfigError, match="and train.eval_every or checkpoint.every"):
        run(checkpoint__keep_best=True, data__eval=settings["data.train"])
    for steps in (4, 6):
        run(train__steps=steps, data__eval=settings["data.train"], **best)
        assert kept(tmp_path) == ["best", "step-2", f"step-{steps}"]
        assert (tmp_path / "checkpoints/best").resolve().name == "step-2"
    run(train__steps=6, checkpoint__keep=1)  # A forgotten setting deletes nothing.
    assert "step-2" in kept(tmp_path)


def test_a_run_saves_when_enough_time_has_passed(run, tmp_path):
    run(train__steps=3, checkpoint__minutes=1e-9, checkpoint__keep=None)
    assert kept(tmp_path) == ["step-1", "step-2", "step-3"]


def test_a_second_run_cannot_use_the_folder(run, unbroken, tmp_path):
    def second():
        with pytest.raises(jengine.ConfigError, match="in use by another run"):
            run()

    assert len(run(at(3, second))) == 9
    assert_same(tmp_path, unbroken)


def test_skipped_steps_in_a_row_stop_the_run_with_the_reason_and_are_not_saved(run, settings, unbroken, tmp_path):
    engine = recipe.build_engine(recipe.load_config(settings))
    state = engine.init()
    state.params["model.norm.weight"] *= np.nan
    jengine.save_checkpoint(tmp_path / "spoilt", engine, state)
    with pytest.raises(
        jengine.JengineError, match="at step 3, after 3 skipped.*NON_FINITE.*not finite.*check the weights"
    ):
        run(checkpoint__weights_from=tmp_path / "spoilt", train__max_skipped_steps=3, checkpoint__every=1)
    assert metrics(tmp_path, "skip_reason", "skip_reason_name") == [[1, "NON_FINITE"]] * 3
    assert metrics(tmp_path, "skipped") == [[True]] * 3 and not (tmp_path / "checkpoints").exists()


def test_the_step_before_a_broken_row_or_a_failing_hook_is_saved(run, tmp_path, monkeypatch):
    def broken(loader, first, last):
        yield from batches(loader, first, 3)
        raise jengine.DatumError("rows.jsonl, line 7")

    batches = DataLoader.batches
    with monkeypatch.context() as patch, pytest.raises(jengine.DatumError, match="line 7"):
        patch.setattr(DataLoader, "batches", broken)
        run()
    with pytest.raises(ZeroDivisionError):
        run(at(9, lambda: 1 / 0))
    assert kept(tmp_path) == ["step-3", "step-9"]


def test_batches_without_weight_stop_the_run_and_cost_no_update(run, tmp_path, monkeypatch):
    def empty(loader, first, last):
        yield from batches(loader, first, 2)
        yield from [[(jengine.Datum.from_tokens([1, 2], [0]),)]] * 7

    batches = DataLoader.batches
    monkeypatch.setattr(DataLoader, "batches", empty)
    with pytest.raises(jengine.JengineError, match="at step 4, after 2 skipped.*ZERO_WEIGHT"):
        run(train__max_skipped_steps=2)
    assert kept(tmp_path) == ["step-4"]


def failing(number, error, real, *, after=False):
    """`real`, whose call of this number raises."""
    calls = []

    def call(*arguments):
        calls.append(None)
        if len(calls) != number:
            return real(*arguments)
        if after:
            real(*arguments)
        raise error

    return call


FULL_DEVICE = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")


@pytest.mark.parametrize(
    ("owner", "name", "number", "error", "after"),
    [
        (Supervised, "prepare", 6, OSError(5, "Input/output error"), False),  # One call is the first evaluation's.
        (Supervised, "score", 2, FULL_DEVICE, False),
        (Supervised, "backward", 5, FULL_DEVICE, True),  # The accumulator has been donated by then.
        (Total, "__call__", 4, SystemExit(7), True),
    ],
    ids=["reading", "evaluating", "the next step", "a hook"],
)
def test_any_error_saves_the_last_step_and_the_run_ends_as_an_unbroken_one(
    run, settings, unbroken, tmp_path, monkeypatch, owner, name, number, error, after
):
    evaluated = {"data__eval": settings["data.train"], "train__eval_every": 4}
    with monkeypatch.context() as patch, pytest.raises(type(error)) as caught:
        patch.setattr(owner, name, failing(number, error, getattr(owner, name), after=after))
        run(Total(), **evaluated)
    assert caught.value is error and kept(tmp_path) == ["step-4"] and len(metrics(tmp_path)) == 4
    assert run(total := Total(), **evaluated) == [5, 6, 7, 8, 9] and total.value == 45
    assert [line["step"] for line in metrics(tmp_path) if "eval_loss" in line] == [4, 8, 9]
    assert_same(tmp_path, unbroken)


def test_an_error_after_the_weights_were_donated_keeps_the_older_checkpoint(run, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(jengine.Engine, "optim_step", failing(4, FULL_DEVICE, jengine.Engine.optim_step, after=True))
    with pytest.raises(RuntimeError, match="RESOURCE_EXHAUSTED"):
        run(checkpoint__every=2)
    assert kept(tmp_path) == ["step-2"] and "the last step was not saved" in caplog.text


@pytest.mark.parametrize(("key", "step"), [("data__train", None), ("data__eval", 9)])
def test_a_large_file_that_is_moved_in_mid_run_costs_no_step(run, tmp_path, monkeypatch, key, step):
    monkeypatch.setattr(preflight, "RENDER_ALL", (4, *preflight.RENDER_ALL[1:]))
    rows = write_rows(tmp_path / "large.jsonl", ROWS * 4)
    with pytest.raises((jengine.JengineError, OSError), match="large.jsonl"):
        run(at(1, lambda: rows.rename(tmp_path / "moved")), **{key: rows})
    assert kept(tmp_path) == [f"step-{step or len(metrics(tmp_path))}"]
    (tmp_path / "moved").rename(rows)
    run(**{key: rows})
    assert metrics(tmp_path, "step") == [[n] for n in range(1, 10)] and (tmp_path / "model/config.json").exists()


def test_the_last_step_is_on_disk_before_its_evaluation(run, settings, unbroken, tmp_path, monkeypatch):
    def score(*arguments):
        if (tmp_path / "run/checkpoints").exists():  # What a kill would leave.
            shutil.copytree(tmp_path / "run", tmp_path / "killed")
        return real(*arguments)

    real = Supervised.score
    best = {"data__eval": settings["data.train"], "checkpoint__keep_best": True, "train__eval_every": 9}
    with monkeypatch.context() as patch:
        patch.setattr(Supervised, "score", score)
        run(Total(), output_dir=tmp_path / "run", **best)
    assert jengine.load_user_state(tmp_path / "run") == {"Total": {"value": 45}}
    assert kept(tmp_path / "killed") == ["step-9"] and run(output_dir=tmp_path / "killed", **best) == []
    for folder in (tmp_path / "run", tmp_path / "killed"):
        assert_same(folder, unbroken)
        assert (folder / "checkpoints/best").resolve().name == "step-9"
        assert (
            Checkpoint.find(folder).manifest["run"]["best"]["eval_loss"] == metrics(tmp_path / "run")[-1]["eval_loss"]
        )


def test_a_signal_does_not_wait_for_an_evaluation(run, settings, tmp_path, monkeypatch):
    def score(*arguments):
        scored.append(None)
        if len(scored) == 3:  # In the first of two files, after step 2.
            signal.raise_signal(signal.SIGHUP)
        return real(*arguments)

    real, scored = Supervised.score, []
    files = [settings["data.train"], shutil.copy(settings["data.train"], tmp_path)]
    monkeypatch.setattr(Supervised, "score", score)
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        with pytest.raises(SystemExit, match="129"):
            run(data__eval=files, train__eval_every=2)
        assert len(scored) == 3 and kept(tmp_path) == ["step-2"] and "eval_loss" not in metrics(tmp_path)[-1]
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # As under nohup.
        assert run(at(3, lambda: signal.raise_signal(signal.SIGHUP)), data__eval=files, train__eval_every=2)[-1] == 9
    finally:
        signal.signal(signal.SIGHUP, before)
    assert "eval_loss" in metrics(tmp_path)[1]


def test_metrics_that_cannot_be_written_cost_neither_the_step_nor_its_line(run, unbroken, tmp_path):
    def fill():
        file.rename(tmp_path / "so far")
        file.symlink_to("/dev/full")

    file = tmp_path / "metrics.jsonl"
    with pytest.raises(jengine.JengineError, match="metrics.jsonl.*No space left"):
        run(at(2, fill))
    assert kept(tmp_path) == ["step-3"]
    (tmp_path / "so far").replace(file)
    assert run()[0] == 4
    assert_same(tmp_path, unbroken)


def test_a_hook_whose_state_cannot_be_saved_does_not_cost_the_weights(run, tmp_path, caplog):
    total = Total()
    with pytest.raises(jengine.JengineError):
        run(total, at(2, lambda: setattr(total, "value", object())), checkpoint__every=2)
    assert kept(tmp_path) == ["step-2"] and "the hooks' state is not saved" in caplog.text


@pytest.mark.parametrize(
    "damaged",
    [b'{"step": 2, "lo\n', b'{"step": 2, "lo', b"\0\xff\n", b"[2]\n", b'{"step": "2"}\n', b'{"step": 92}\n', b"\n"],
)
def test_a_damaged_line_of_the_metrics_costs_no_other(tmp_path, damaged):
    whole = [b'{"step": %d, "loss": 1.5}\n' % step for step in range(6)]
    (file := tmp_path / "metrics.jsonl").write_bytes(b"".join([whole[1], damaged, *whole[3:]]))
    lines.keep_up_to(file, 4)
    assert file.read_bytes() == whole[1] + whole[3] + whole[4] and list(tmp_path.iterdir()) == [file]


def test_a_run_resumes_past_a_damaged_line_and_by_another_path(run, settings, finished, monkeypatch, caplog):
    file = finished / "metrics.jsonl"
    file.write_text(file.read_text().replace('{"step": 2,', '{"step": 2;'))
    (finished / "link").symlink_to(settings["model.name"])
    monkeypatch.chdir(finished)
    assert run(model__name="./link/", train__steps=10) == [10] and "line 2 is damaged" in caplog.text
    monkeypatch.chdir(settings["model.name"])
    assert run(model__name=".", train__steps=11) == [11]
    assert metrics(finished, "step") == [[step] for step in range(1, 12) if step != 2]
    with pytest.raises(jengine.ConfigError, match="a different run .model.name was"):
        run(model__name=shutil.copytree(".", finished / "copy", ignore=shutil.ignore_patterns("cache")))


def test_a_run_with_bfloat16_moments_resumes_to_the_bit_when_offload_is_turned_on(run, tmp_path):
    same = {"optimizer__name": "adamw_bf16", "optimizer__decay": "constant", "optimizer__warmup_steps": 1}
    run(train__steps=3, output_dir=tmp_path / "plain", **same)
    run(train__steps=1, output_dir=tmp_path / "moved", **same)
    assert run(train__steps=3, output_dir=tmp_path / "moved", train__offload="optimizer", **same) == [2, 3]
    assert metrics(tmp_path / "moved", "loss", "grad_norm") == metrics(tmp_path / "plain", "loss", "grad_norm")
    assert "bfloat16[" in json.dumps(Checkpoint.find(tmp_path / "moved/checkpoints/step-3").contents["optimizer"])


def test_a_run_deletes_only_what_it_wrote(run, tmp_path):
    def add():
        for name in ("step-1/notes.txt", "best"):
            (tmp_path / "checkpoints" / name).write_text("mine")

    for name in ("metrics.jsonl", "run.json"):
        (tmp_path / name).write_text("mine")
    run(train__steps=1)
    add()
    run(train__steps=3, checkpoint__every=1, checkpoint__keep=1)
    assert kept(tmp_path) == ["best", "files-from-step-1", "step-3"]
    assert os.listdir(tmp_path / "checkpoints/files-from-step-1") == ["notes.txt"]
    assert [(tmp_path / name).read_text() for name in ("old-metrics.jsonl", "old-run.json")] == ["mine"] * 2


def test_a_hook_gets_the_engine_and_the_state_only_if_it_asks(run, tmp_path):
    def weights(info, engine, state):
        seen[info.step] = engine.weights(state)

    def released(info, state="its own"):
        assert state == "its own" and dataclasses.asdict(info)["step"] == info.step

    seen = {}
    run(weights, released, lambda info, *, state: seen.update(step=int(state.step)), train__steps=2)
    np.testing.assert_equal(seen[2], load_file(tmp_path / "model/model.safetensors"))
    assert seen["step"] == 2
    with pytest.raises(jengine.ConfigError, match="may take `engine` and `state`, but not 'model'"):
        run(lambda info, model: None)


def test_the_wait_for_data_is_a_share_of_the_steps_alone(run, settings, monkeypatch, caplog):
    def taking(seconds, real):
        def call(*arguments):
            clock[0] += seconds
            return real(*arguments)

        return call

    def slow(loader, first, last):
        return (taking(1, list)(samples) for samples in batches(loader, first, last))

    clock, batches = [0.0], DataLoader.batches
    monkeypatch.setattr(batches_module, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(DataLoader, "batches", slow)
    monkeypatch.setattr(Supervised, "score", taking(4, Supervised.score))
    with caplog.at_level("INFO", "jengine"):
        run(train__steps=2, data__eval=settings["data.train"])
    assert "waiting for data took 20.0% of the time" in caplog.messages  # One batch, and the last evaluation.


def test_weights_from_starts_a_new_run_from_anothers_weights(run, unbroken, tmp_path):
    assert run(checkpoint__weights_from=unbroken, train__steps=2) == [1, 2]
    assert metrics(tmp_path, "learning_rate") == metrics(unbroken, "learning_rate")[:2]
    assert metrics(tmp_path)[0]["loss"] < 0.7 * metrics(unbroken)[0]["loss"]


def test_a_key_that_has_no_effect_is_reported(settings, caplog):
    unused = {"train.eval_every": 2, "train.dpo_beta": 0.5, "data.max_pixels": 999}
    for given in ({}, unused):
        setup.load_inputs(load_config(load_config(settings | given)), make_mesh())  # Twice, as the command does.
        assert [key for key in unused if f"{key} has no effect" in caplog.text] == list(given)


def test_a_changed_model_is_refused_with_the_difference(run, settings, finished):
    with pytest.raises(jengine.ConfigError, match="config: rms_norm_eps was None and is now 0.001"):
        run(model__overrides={"rms_norm_eps": 1e-3})
    with pytest.raises(jengine.ConfigError, match="optimizer.name was 'adamw' and is now 'muon'"):
        run(optimizer={"name": "muon"})
    file = settings["model.name"] / "model.safetensors"
    content = file.read_bytes()
    try:
        save_file({name: 2 * x for name, x in load_file(file).items()}, file)
        with pytest.raises(jengine.ConfigError, match="the checksum of the model's weights was"):
            run()
    finally:
        file.write_bytes(content)


def test_export_takes_a_runs_folder_for_its_newest_checkpoint(unbroken, tmp_path):
    assert main(["export", str(unbroken), str(tmp_path)]) == 0
    for file in (unbroken / "model").iterdir():
        assert (tmp_path / file.name).read_bytes() == file.read_bytes()


def test_the_metrics_give_mfu_memory_and_the_wait_for_data(run, unbroken, tmp_path, monkeypatch):
    line = metrics(unbroken)[-1]
    # Six FLOPs for each weight of a matrix, and 12 for each key and each of the queries' 32 features.
    weights = 32 * (32 + 16 + 16 + 32) + 3 * 32 * 45 + 263 * 32
    flops = 6 * weights + 12 * 32 * line["squared_datum_lengths"] / 2 / line["step_consumed_tokens"]
    assert line["mfu"] == pytest.approx(flops * line["tokens_per_second"] / 0.5e12)
    assert 0.05 < line["host_memory_gib"] < 64 and "device_memory_gib" not in line

    def slow(loader, first, last):
        for samples in batches(loader, first, last):
            threading.Event().wait(0.2)
            yield samples

    batches = DataLoader.batches
    monkeypatch.setattr(DataLoader, "batches", slow)
    run(train__steps=2)
    line = metrics(tmp_path)[0]
    assert 1 > line["data_wait_share"] >= 0.2 * line["tokens_per_second"] / line["step_consumed_tokens"]


@pytest.mark.parametrize(
    ("kind", "mfu"),
    [
        ("NVIDIA H100 80GB HBM3", 400 / 989),
        ("NVIDIA H100 PCIe", 400 / 756),
        ("cpu", None),
        ("NVIDIA A100 80GB PCIe", 400 / 312),
        ("NVIDIA B200", 400 / 2250),
        ("NVIDIA L40S", 400 / 362),
        ("NVIDIA GeForce RTX 4090", 400 / 165),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
    ],
)
def test_a_gpus_peak_and_memory_are_looked_up(kind, mfu):
    devices = [
        types.SimpleNamespace(device_kind=kind, memory_stats=lambda n=n: {"peak_bytes_in_use": n << 30}) for n in (3, 5)
    ]
    mesh = types.SimpleNamespace(devices=np.array(devices), size=2)
    assert usage.speed(800e12, mesh, None) == {"tflops_per_device": 400, "mfu": mfu}
    assert usage.memory(devices)["device_memory_gib"] == 5


def test_the_plot_has_both_losses(unbroken):
    lines = [{"step": 1, "loss": 3, "initial_eval_loss": 4}, {"step": 2, "loss": None, "eval_loss": 2}]
    curves = [curve.get_xydata().tolist() for curve in loss_plot.loss_figure(lines).axes[0].lines]
    np.testing.assert_equal(curves, [[[1, 3], [2, np.nan]], [[0, 4], [2, 2]]])
    assert (unbroken / "loss.png").read_bytes().startswith(b"\x89PNG")


def events(file):
    from tensorboardX.proto.event_pb2 import Event

    content = file.read_bytes()
    while content:
        (size,) = struct.unpack("<Q", content[:8])
        yield Event.FromString(content[12 : 12 + size])
        content = content[16 + size :]


def test_tensorboard_and_wandb_get_each_step_of_a_resumed_run_and_cannot_end_it(run, tmp_path, monkeypatch, caplog):
    pytest.importorskip("tensorboardX")
    starts, sent, ends = [], [], []

    def log(figures, step, commit):
        if step == 4:
            raise ConnectionError("gone")
        sent.append([step, figures["loss"]])

    def init(**settings):
        starts.append(settings)
        return types.SimpleNamespace(log=log, finish=lambda exit_code: ends.append(exit_code))

    monkeypatch.setitem(sys.modules, "wandb", types.SimpleNamespace(init=init))
    with pytest.raises(SystemExit):
        run(at(2, lambda: signal.raise_signal(signal.SIGTERM)), log__tensorboard=True, log__wandb="mine")
    run(train__steps=5, log__tensorboard=True, log__wandb="mine")
    assert sent == metrics(tmp_path, "step", "loss")[:3] and "log.wandb failed" in caplog.text
    assert starts[0]["id"] == starts[1]["id"] and starts[0]["project"] == "mine"
    found = [event for file in sorted((tmp_path / "tensorboard").iterdir()) for event in events(file)]
    losses = [[event.step, x.simple_value] for event in found for x in event.summary.value if x.tag == "loss"]
    assert losses == metrics(tmp_path, "step", "loss")
    assert [event.step for event in found if event.HasField("session_log")] == [1, 3]
    run(train__steps=6, log__wandb="mine")
    with pytest.raises(ZeroDivisionError):
        run(lambda _: 1 / 0, log__wandb="mine")
    assert ends == [143, 0, 1]  # The tracker that failed is left alone.

    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(jengine.ConfigError, match="log.wandb needs jengine's wandb extra"):
        run(log__wandb="mine")


def test_the_profile_holds_the_chosen_steps(run, unbroken, tmp_path):
    run(train__steps=5, log__profile=[2, 3, 5])
    found = {}
    for file in tmp_path.glob("profile/*/plugins/profile/*/*.trace.json.gz"):
        traced = json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]
        found[file.parts[-5]] = sorted(int(x["args"]["step_num"]) for x in traced if "step_num" in x.get("args", ()))
    assert found == {"step-2": [2, 3], "step-5": [5]}


def test_compiled_programs_are_cached_only_where_that_is_safe(tmp_path, monkeypatch):
    safe = [("gpu", 16, 2, (0, 11, 2)), ("cpu", 1, 1, (0, 10, 2)), ("cpu", 2, 1, (0, 12, 0))]
    unsafe = [("cpu", 2, 1, (0, 11, 2)), ("cpu", 2, 2, (0, 12, 1))]
    assert [case for case in safe + unsafe if compilation_cache.is_safe(*case)] == safe
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    for data, folder in ((1, str(tmp_path / "jengine/compiled")), (2, None)):
        with compilation_cache.cached_compilation(make_mesh(data=data)):
            assert jax.config.jax_compilation_cache_dir == folder
        assert jax.config.jax_compilation_cache_dir is None


@pytest.mark.quick
def test_other_numbers_for_the_optimizer_compile_nothing_and_take_effect(settings, tmp_path, monkeypatch):
    def train(name, steps, **optimizer):
        """How many programs were asked for, and how many of them the persistent cache had."""
        events.clear()
        jengine.train(settings | {"output_dir": tmp_path / name, "train.steps": steps, "optimizer": optimizer})
        return [events.count(f"/jax/compilation_cache/{x}") for x in ("compile_requests_use_cache", "cache_hits")]

    def listener(event, **_):
        events.append(event)

    events = []
    monkeypatch.setattr(recipe, "build_engine", setup.build_engine)  # Each run has an engine of its own.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    numbers = {"beta1": 0.8, "beta2": 0.9, "eps": 1e-6, "weight_decay": 0.1, "max_grad_norm": 2, "skip_grad_norm": 1e3}
    enabled = jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", True)
    jax.monitoring.register_event_listener(listener)
    try:
        _, first_hits = train("first", 2, learning_rate=0.02)
        asked, hits = train("second", 4, learning_rate=0.01, warmup_steps=2, final_ratio=0.5, decay="linear", **numbers)
    finally:
        jax.monitoring.unregister_event_listener(listener)
        jax.config.update("jax_enable_compilation_cache", enabled)
    assert first_hits == 0  # A hit would be a program that was compiled in the background and then asked for again.
    assert hits == asked >= 3
    np.testing.assert_allclose(
        np.ravel(metrics(tmp_path / "second", "learning_rate")), [0.005, 0.01, 0.0075, 0.005], 1e-6
    )


def test_compiling_is_announced_and_left_out_of_the_speed(run, tmp_path, monkeypatch, caplog):
    def backward(objective, state, batch):
        def slow_to_trace(x):
            clock[0] += 100
            return jax.jit(lambda x: x + 1)(x)

        if next(steps) == 2:
            jax.jit(slow_to_trace)(0)
        clock[0] += 2
        return real(objective, state, batch)

    clock, steps, real = [0.0], iter([1, 2, 3]), Supervised.backward
    for module in (loop, batches_module, compile_timer):
        monkeypatch.setattr(module, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(Supervised, "backward", backward)
    with caplog.at_level("INFO", "jengine"):
        run(train__steps=3)
    assert caplog.messages.count("compiling for step 2") == 1 and "compiling for step 3" not in caplog.messages
    assert [tokens / rate for tokens, rate in metrics(tmp_path, "step_consumed_tokens", "tokens_per_second")] == [2] * 3


@pytest.mark.parametrize(
    ("given", "share"),
    [({}, "0.9"), ({"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5"}, "0.5"), ({"XLA_CLIENT_MEM_FRACTION": "0.5"}, None)],
)
def test_the_function_and_the_command_set_the_gpu_up_alike_before_jax_starts(tmp_path, monkeypatch, given, share):
    def start_jax(*_):
        seen.append([os.environ.get(x) for x in ("XLA_PYTHON_CLIENT_MEM_FRACTION", "PJRT_GPU_ENABLE_ASYNC_DISPATCH")])
        raise jengine.ConfigError("far enough")

    seen = []
    monkeypatch.setattr(recipe, "join_mesh", setup.join_mesh)
    for module in (setup, launch):
        monkeypatch.setattr(module, "initialize_distributed", start_jax)
    monkeypatch.setattr(os, "environ", dict(given))
    assert main(["train", "model.name=unread", "data.train=unread"]) == 2
    monkeypatch.setattr(os, "environ", dict(given))
    with pytest.raises(jengine.ConfigError, match="far enough"):
        jengine.train({"model.name": "unread", "data.train": "unread"})
    assert seen == [[share, "1"]] * 2
