"""Runs that are stopped, damaged, continued and watched. One device, and an engine that the runs share."""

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
from jengine.io import arrays
from jengine.parallel import launch
from jengine.recipes import compilation_cache, loop, setup
from jengine.recipes import train as recipe
from jengine.recipes.config.load import load_config
from jengine.recipes.loader import DataLoader
from jengine.recipes.monitoring import compile_timer, loss_plot, usage
from jengine.recipes.objectives import Supervised
from resharding import write_model
from support import TINY, chat, make_mesh, write_rows, write_tokenizer

ROWS = [chat("n" * n, "yes " * (1 + n % 3)) for n in range(1, 12)]


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    base = write_tokenizer(write_model(tmp_path_factory.mktemp("base"), TINY | {"num_hidden_layers": 1}))
    rows, engines = write_rows(base / "rows.jsonl", ROWS), {}

    def build_once(config, *args):
        if repr(config.optimizer) not in engines:  # With a constant rate, the number of steps does not matter.
            engines[repr(config.optimizer)] = setup.build_engine(config, *args)
        return engines[repr(config.optimizer)]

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
    monkeypatch.setattr(loop.Loop, "_evaluate", lambda _, state, step: losses[step])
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
    with pytest.raises(jengine.JengineError, match="at step 3, after 3 skipped.*NON_FINITE.*not finite"):
        run(checkpoint__weights_from=tmp_path / "spoilt", train__max_skipped_steps=3, checkpoint__every=1)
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
    ("kind", "mfu"), [("NVIDIA H100 80GB HBM3", 400 / 989), ("NVIDIA H100 PCIe", 400 / 756), ("cpu", None)]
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
    starts, sent = [], []

    def log(figures, step, commit):
        if step == 4:
            raise ConnectionError("gone")
        sent.append([step, figures["loss"]])

    def init(**settings):
        starts.append(settings)
        return types.SimpleNamespace(log=log, finish=lambda: None)

    monkeypatch.setitem(sys.modules, "wandb", types.SimpleNamespace(init=init))
    for steps in (2, 5):
        run(train__steps=steps, log__tensorboard=True, log__wandb="mine")
    assert sent == metrics(tmp_path, "step", "loss")[:3] and "log.wandb failed" in caplog.text
    assert starts[0]["id"] == starts[1]["id"] and starts[0]["project"] == "mine"
    found = [event for file in sorted((tmp_path / "tensorboard").iterdir()) for event in events(file)]
    losses = [[event.step, x.simple_value] for event in found for x in event.summary.value if x.tag == "loss"]
    assert losses == metrics(tmp_path, "step", "loss")
    assert [event.step for event in found if event.HasField("session_log")] == [1, 3]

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
    for module in (loop, compile_timer):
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
