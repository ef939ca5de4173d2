"""Two real processes on 127.0.0.1 against one."""

import concurrent.futures
import functools
import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

import children
import jengine
import planted_kernels
import vision_worker
from mixed import assert_outputs_match, mixed_loss
from oracle import Oracle
from process_worker import MESHES, PROMPTS, SAMPLING, WITH_TENSOR, calls
from resharding import write_model
from support import (
    DEEPSEEK,
    TINY,
    WITHOUT_PYTORCH,
    assert_matches,
    chat,
    logprobs_by_datum,
    make_engine,
    one_at_a_time,
    write_rows,
    write_tokenizer,
)

pytestmark = pytest.mark.meshes


def run_two(folder, command, variables=lambda address, own: {}, devices=2):
    """The exit status and the output of each of two processes."""
    address, logs = f"127.0.0.1:{children.free_port()}", [folder / f"{own}.log" for own in range(2)]
    job = [children.start(command(address, own), logs[own], variables(address, own), devices) for own in range(2)]
    try:
        return children.statuses(job), [log.read_text() for log in logs]
    finally:
        for child in job:
            child.kill()


def flags(address, own):
    return ["--coordinator-address", address, "--num-processes", 2, "--process-id", own]


@pytest.fixture(scope="module")
def saved(engine, state, tmp_path_factory):
    jengine.export_model(folder := tmp_path_factory.mktemp("saved"), engine, state)
    return folder


@pytest.fixture(scope="module")
def job(saved, tmp_path_factory):
    folder, worker = tmp_path_factory.mktemp("job"), Path(__file__).with_name("process_worker.py")
    statuses, logs = run_two(
        folder,
        lambda *_: [worker, saved, folder],
        lambda address, own: {"JAX_COORDINATOR_ADDRESS": address, "JAX_NUM_PROCESSES": "2", "JAX_PROCESS_ID": str(own)},
    )
    assert statuses == [0, 0], "\n".join(logs)
    return folder, [pickle.loads((folder / f"{own}.pickle").read_bytes()) for own in range(2)]


ALL_DATUMS = [datum for call in calls() for own in call for datum in own]


@pytest.fixture(scope="module")
def plain(model):
    return functools.partial(Oracle(model, 48), loss_fn=mixed_loss)


@pytest.mark.parametrize("axis", MESHES)
def test_two_processes_match_one_whichever_axis_crosses_them(job, model, plain, axis):
    gradients = plain(model.preset, ALL_DATUMS).gradients
    for own, found in enumerate(job[1]):
        assert_matches(found[axis]["gradients"], gradients)
        for call, outputs, loss in zip(calls(), found[axis]["outputs"], found[axis]["losses"], strict=True):
            assert loss == pytest.approx(plain(model.preset, call[0] + call[1]).loss, rel=1e-5)
            expected = plain(model.preset, call[own]).outputs if call[own] else []
            assert_outputs_match(outputs, call[own], expected)


@pytest.mark.parametrize("axis", MESHES)
def test_two_processes_sample_what_one_does(job, engine, state, axis):
    expected = jengine.sample(engine, state, PROMPTS[0] + PROMPTS[1], **SAMPLING)
    for found, one in zip(job[1][0][axis]["sampled"] + job[1][1][axis]["sampled"], expected, strict=True):
        assert found.tokens.tolist() == one.tokens.tolist()
        np.testing.assert_allclose(found.logprobs, one.logprobs, atol=1e-5)
    assert all("processes were given different requests" in found["different requests"] for found in job[1])


@pytest.mark.parametrize("axis", MESHES | WITH_TENSOR)
def test_a_process_reads_only_the_shared_datums_of_its_own_shards(job, axis):
    (first, first_held), (second, second_held) = (found[axis]["read"] for found in job[1])
    assert (first, second) == (first_held, second_held)
    # Processes that share their data shards each read all of them.
    assert sorted(first + second) == sorted(list(range(len(ALL_DATUMS))) * (1 if axis.startswith("data") else 2))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("id", "DatumError: process 1: Datum 1: input_ids at position 1: expected an id from 0 to 262"),
        ("length", "DatumError: process 0: Datum 0: input_ids: expected at most 48 tokens"),
        ("keys", "DatumError: process 1: Datum 0: loss_fn_inputs: expected ['target_tokens', 'weights'], like the"),
        ("type", "DatumError: process 1: expected a list of Datums, got NoneType"),
        ("none", "DatumError: expected at least one Datum, got an empty list on every process"),
        ("plan", "LifecycleError: forward_backward: the plan's 3 call(s) are all done"),
        ("folder", "CheckpointError: process 0: cannot write to"),
    ],
)
def test_a_mistake_on_one_process_raises_on_both(job, case, message):
    first, second = (found["errors"][case] for found in job[1])
    assert first == second and first.startswith(message)


def test_a_one_token_datum_takes_its_layout_from_the_other_process(job):
    assert [found["shapes"]["reward"] for found in job[1]] == [(85, 2, 48)] * 2


def test_a_large_array_reaches_every_host_in_pieces(job):
    for found in job[1]:
        np.testing.assert_array_equal(found["gathered"], [np.arange(32 * 8).reshape(32, 8)] * 4)


def test_the_window_survives_mistakes_a_checkpoint_and_a_users_jit(job, model, plain):
    folder, found = job
    gradients, before = plain(model.preset, ALL_DATUMS).gradients, dict(model.preset)
    reader = make_engine(model, optax.sgd(0.1))
    assert_matches(reader.gradients(jengine.load_checkpoint(folder / "checkpoint", reader)), gradients)

    norm = np.sqrt(sum(np.square(x).sum() for x in gradients.values()))
    after = {name: x - 0.1 * gradients[name] / max(1, norm) for name, x in before.items()}
    trained = load_file(folder / "model/model.safetensors")
    assert_matches(trained, after)
    for own, datums in enumerate(calls()[2]):
        assert_outputs_match(found[own]["stepped"], datums, plain(trained, datums).outputs)
    np.testing.assert_equal(found[1]["alone"], before)
    assert "needs a mesh with devices of every process" in found[1]["refusal"]


@pytest.fixture(scope="module")
def settings(saved, tmp_path_factory):
    rows = write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", [chat("n" * n, "yes" * n) for n in range(1, 8)])
    return {"model.name": saved, "data.train": rows}


def command(name, settings):
    return ["-m", "jengine", name, *(f"{key}={value}" for key, value in settings.items())]


def test_dpo_with_lora_on_experts_that_cross_the_processes_matches_one_process(tmp_path):
    config = TINY | DEEPSEEK | {"model_type": "deepseek_v3", "num_hidden_layers": 1, "first_k_dense_replace": 0}
    folder = write_tokenizer(write_model(tmp_path / "moe", config))
    rows = write_rows(
        tmp_path / "rows.jsonl", [{"prompt": "n" * n, "chosen": "no", "rejected": "yes"} for n in (1, 5, 9)]
    )
    # The second batch holds one pair, which leaves a process with none.
    settings = {"model.name": folder, "model.lora.experts": True, "data.train": rows}
    settings |= {"data.eval": rows, "train.batch_size": 2, "train.steps": 3, "optimizer.learning_rate": 0.01}
    settings |= {"model.overrides.router_z_loss_coef": 0.1, "optimizer.eps": 0.001}
    two = settings | {"output_dir": tmp_path / "two", "mesh.expert": 4}
    statuses, logs = run_two(tmp_path, lambda *own: command("train", two) + flags(*own))
    assert statuses == [0, 0], "\n".join(logs)
    alone = command("train", settings | {"output_dir": tmp_path / "one"})
    child = children.start(alone, tmp_path / "one.log", {"XDG_CACHE_HOME": str(tmp_path)})
    assert children.statuses([child]) == [0], (tmp_path / "one.log").read_text()
    one, two = (load_file(tmp_path / name / "adapter/adapter_model.safetensors") for name in ("one", "two"))
    assert_matches(two, one)
    one, two = ((tmp_path / name / "metrics.jsonl").read_text().splitlines() for name in ("one", "two"))
    for key in ("loss", "grad_norm", "z_loss", "maxvio"):
        assert [json.loads(x)[key] for x in two] == pytest.approx([json.loads(x)[key] for x in one], rel=1e-4)
    assert json.loads(two[-1])["eval_loss"] == pytest.approx(json.loads(one[-1])["eval_loss"], rel=1e-4)


def test_a_process_without_images_matches_one_whichever_axis_crosses_them(tmp_path):
    folder, worker = write_model(tmp_path / "model", vision_worker.CONFIG), Path(vision_worker.__file__)
    statuses, logs = run_two(tmp_path, lambda address, own: [worker, folder, address, own])
    assert statuses == [0, 0], "\n".join(logs)
    engine = make_engine(jengine.load_model(folder), donate=False, microbatch_tokens=48)
    calls = vision_worker.calls()
    gradients, _, outputs = one_at_a_time(engine, engine.init(), [x for call in calls for own in call for x in own])
    found = [pickle.loads((folder / f"{own}.pickle").read_bytes()) for own in range(2)]
    for axis in vision_worker.MESHES:
        mine = [x for call in range(len(calls)) for own in found for x in own[axis]["outputs"][call]]
        assert_matches(logprobs_by_datum(mine), logprobs_by_datum(outputs))
        for own in found:
            assert_matches(own[axis]["gradients"], gradients)
            assert own[axis]["image_tokens"] == [58, 6]
    assert [own["pipeline"]["has_pixels"] for own in found] == [True, False]
    assert (
        found[0]["error"] == found[1]["error"]
        and "process 1: Datum 0: input_ids: expected 0 image" in found[0]["error"]
    )


def test_verify_passes_on_two_processes_and_one_of_them_says_so(settings, tmp_path):
    """In new interpreters, so that the command does its own imports, and JAX's exit handlers run."""
    words, address = command("verify", settings | {"mesh.pipeline": 2}), f"127.0.0.1:{children.free_port()}"
    variables = children.environment() | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}

    def run(own):
        line = [sys.executable, "-c", WITHOUT_PYTORCH, *words[2:], *map(str, flags(address, own))]
        return subprocess.run(line, env=variables, capture_output=True, text=True, timeout=children.PATIENCE)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(run, range(2)))
    assert [x.returncode for x in runs] == [0, 0], "\n".join(x.stdout + x.stderr for x in runs)
    assert ["PASSED" in x.stdout + x.stderr for x in runs] == [True, False]


def test_a_kernel_that_is_wrong_on_one_process_gives_way_on_both(tiny_folder, tmp_path):
    def variables(address, own):
        launch = {"JAX_COORDINATOR_ADDRESS": address, "JAX_NUM_PROCESSES": "2", "JAX_PROCESS_ID": str(own)}
        return launch | {"XDG_CACHE_HOME": str(tmp_path / f"cache-{own}")}

    statuses, logs = run_two(tmp_path, lambda *_: [planted_kernels.__file__, tiny_folder, tmp_path], variables, 1)
    assert statuses == [0, 0], logs
    assert "hopper-mlp at 32 x 45 gives way to its slower portable twin: on process 1, the gradient" in logs[0]
    engine = make_engine(jengine.load_model(tiny_folder, pretrained=False, **planted_kernels.SIZES))
    expected = engine.gradients(engine.forward_backward(engine.init(), planted_kernels.DATUMS)[0])
    for own in range(2):
        kernels, gradients = pickle.loads((tmp_path / f"{own}.pickle").read_bytes())
        assert kernels == {"norm"}
        assert_matches(gradients, expected, 0.03)
