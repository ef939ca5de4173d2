"""The server over its life and on other layouts: signals, kills, restarts, meshes, processes and images."""

import base64
import concurrent.futures
import contextlib
import json
import os
import random
import shutil
import sqlite3
import time

import numpy as np
import optax
import pytest

import image_support
import jengine
from jengine.cli.main import main
from resharding import write_model
from server_support import Server, as_jengine, engine_like, logprobs_of, supervised, tinker, train, wait_until
from support import EXPERTS, TINY, assert_matches, logprobs_by_datum, write_tokenizer

pytestmark = pytest.mark.meshes
PROMPT = tinker.ModelInput.from_ints([5, 9, 77])
GREEDY = tinker.SamplingParams(max_tokens=8, temperature=0, stop=[])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tokenizer(write_model(tmp_path_factory.mktemp("tiny"), TINY))


def test_a_signal_stops_it_cleanly_and_its_records_serve_after_a_restart(folder, tmp_path, capsys):
    with Server(folder, tmp_path, "serve.batch_size=4") as server:
        assert main(["serve", str(folder), "--port", "0", "--state-dir", str(server.state)]) == 2
        assert "is in use by another server" in capsys.readouterr().err
        service = server.service()
        client = service.create_lora_training_client(server.model, rank=2).result()
        train(client, 0)
        path = client.save_state("kept").result().path
        brief = client.save_state("brief", ttl_seconds=1).result().path
        sampler = service.create_sampling_client(client.save_weights_for_sampler("kept").result().path).result()
        expected = sampler.sample(PROMPT, 1, GREEDY).result().sequences[0].tokens
        loss = client.forward(supervised(1), "cross_entropy").result().metrics["loss:sum"]
        long = sampler.sample(PROMPT, 64, tinker.SamplingParams(max_tokens=500, temperature=0, stop=[]))
        wait_until(lambda: server.log.count("/asample 200") == 2)
        assert server.terminate() == [0]
        assert "Traceback" not in server.log

        server.start()
        assert [one.tokens[:8] for one in long.result().sequences] == 64 * [expected]
        with pytest.raises(tinker.NotFoundError, match="the server has restarted"):
            client.forward(supervised(1), "cross_entropy").result()
        resumed = service.create_training_client_from_state_with_optimizer(path).result()
        assert train(resumed, 1)[0].metrics["loss:sum"] == pytest.approx(loss, rel=1e-6)
        wait_until(lambda: not server.folder(brief).exists())
        server.kill()
        server.model = str(shutil.copytree(folder, tmp_path / "other"))
        server.start()
        with pytest.raises(tinker.BadRequestError, match="was trained on .* and this server holds"):
            service.create_training_client_from_state(path).result()
        service.close("success").result()

    with contextlib.closing(sqlite3.connect(server.state / "server.sqlite")) as database:
        database.execute("PRAGMA user_version = 2")
    assert main(["serve", str(folder), "--port", "0", "--state-dir", str(server.state)]) == 2
    assert "expected version 1, got 2; a newer jengine wrote it" in capsys.readouterr().err


def kill_at_random(server, kills, seed=0):
    """Train and save until a kill. Then every acknowledged save must load, and give the loss that it gave."""
    rng, losses = random.Random(seed), {}
    probe = supervised(99)

    def save_in_a_loop(client, acknowledged):
        for step in range(10**6):
            client.forward_backward(supervised(step), "cross_entropy")
            client.optim_step(tinker.AdamParams(learning_rate=0.01))
            loss = client.forward(probe, "cross_entropy").result().metrics["loss:sum"]
            name = "latest" if step % 2 else f"step-{step}"
            path = f"tinker://{client.model_id}/weights/{name}"
            acknowledged.get(path, []).append(loss)  # A kill may leave the old save, or this one.
            acknowledged[client.save_state(name, overwrite=True).result().path] = [loss]

    def check(service, acknowledged):
        for path, expected in acknowledged.items():
            client = service.create_training_client_from_state_with_optimizer(path).result()
            assert client.forward(probe, "cross_entropy").result().metrics["loss:sum"] in expected

    for _ in range(kills):
        service, own = server.service(), {}
        client = service.create_lora_training_client(server.model, rank=2).result()
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            saving = pool.submit(save_in_a_loop, client, own)
            wait_until(lambda own=own, saving=saving: len(own) > 1 or saving.done())
            time.sleep(rng.random() / 2)
            server.kill()
            server.start()
            assert "restarted" in str(saving.exception())
        check(service, own)
        service.close("success").result()
        losses |= own
    listed = {x.tinker_path for x in server.rest().list_user_checkpoints(limit=10_000).result().checkpoints}
    assert listed >= losses.keys()
    wait_until(lambda: set(server.state.glob("checkpoints/*/*/*")) == set(map(server.folder, listed)))
    return len(losses)


def test_a_kill_loses_no_acknowledged_save(folder, tmp_path):
    with Server(folder, tmp_path) as server:
        assert kill_at_random(server, int(os.environ.get("JENGINE_KILLS", 2))) >= 4


def test_the_key_is_made_if_none_is_given_and_a_silent_session_is_unloaded(folder, tmp_path):
    settings = ["serve.max_clients=1", "serve.session_minutes=0.03"]
    with Server(folder, tmp_path, *settings, variables={"JENGINE_API_KEY": ""}) as server:
        wait_until(lambda: "TINKER_API_KEY=" in server.log)
        assert server.post("create_session").status_code == 401
        key = server.log.partition("export TINKER_API_KEY=")[2].split()[0]
        server.http.headers["X-API-Key"] = key
        session = server.post("create_session").json()
        model = session | {"base_model": server.model, "lora_config": {"rank": 1}}
        created = server.post("create_model", **model, model_seq_id=0)
        assert "serve.max_clients" in server.post("create_model", **model, model_seq_id=1).json()["detail"]
        model_id = server.result(created).json()["model_id"]
        wait_until(lambda: f"unloading {model_id}" in server.log)
        assert server.post("get_info", model_id=model_id).status_code == 404
        assert "model_id" in server.result(server.post("create_model", **model, model_seq_id=2)).json()
        assert server.log.count(key) == 1


def test_two_processes_train_sample_and_save_an_moe_as_one_device_does(tmp_path):
    config = TINY | EXPERTS | {"model_type": "qwen3_moe", "num_experts": 4, "router_aux_loss_coef": 0.5}
    folder = write_tokenizer(write_model(tmp_path / "moe", config))
    # With a small eps, Adam would magnify the rounding of the smallest gradients.
    adamw = optax.adamw(0.02, 0.9, 0.95, 1.0, weight_decay=0)
    engine = engine_like(folder, 2, adamw, experts=True, max_grad_norm=None, auxiliary_losses=False)
    state = engine.init(7)
    settings = ["mesh.pipeline=2", "mesh.expert=2", "serve.batch_size=4"]
    with Server(folder, tmp_path, *settings, devices=2, processes=2) as server:
        with server.service() as service:
            client = service.create_lora_training_client(server.model, rank=2, seed=7).result()
            with pytest.raises(tinker.RequestFailedError, match="Datum 0: input_ids"):
                client.forward(
                    [tinker.Datum(PROMPT.append_int(999), supervised(0, [4])[0].loss_fn_inputs)], "cross_entropy"
                ).result()
            for seed in range(2):
                state, expected = engine.forward_backward(state, as_jengine(supervised(seed)), denominator=1)
                state, _ = engine.optim_step(state)
                assert_matches(logprobs_of(train(client, seed, eps=1)[0]), logprobs_by_datum(expected.outputs))
            path = client.save_weights_for_sampler("last").result().path
            saved = jengine.load_checkpoint(server.folder(path), engine, weights_only=True)
            assert_matches(engine.weights(saved), engine.weights(state))
            for sampler in (client.save_weights_and_get_sampling_client(), service.create_sampling_client(path)):
                [one] = sampler.result().sample(PROMPT, 1, GREEDY).result().sequences
                scored = engine.forward(state, [jengine.Datum.from_tokens(PROMPT.to_ints() + one.tokens)]).outputs
                np.testing.assert_allclose(one.logprobs, scored[0]["logprobs"][2:], atol=1e-4)
        assert server.terminate(process=1) == [0, 0], server.log


@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3"])
def test_images_are_trained_on_and_sampled_from_as_transformers_prepares_them(tmp_path, family):
    folder = image_support.write_model(tmp_path, family)
    write_model(folder, json.loads((folder / "config.json").read_text()))
    image, processor = image_support.noise(40, 24), image_support.reference_of(folder)
    content = [{"type": "image"}, {"type": "text", "text": "What?"}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=text, images=[image], return_tensors="np", return_mm_token_type_ids=False)
    ids = inputs.pop("input_ids")[0].tolist()
    inputs = {name: x[0] if family == "idefics3" else x for name, x in inputs.items() if name != "attention_mask"}
    frame = ("<|vision_start|>", "<|vision_end|>") if family == "qwen3_vl" else ("", "")
    before, after = map(
        processor.tokenizer.encode, (f"<|start|>user\n{frame[0]}", frame[1] + text[text.index("What?") :])
    )
    png, count = image_support.encoded(image), len(ids) - len(before) - len(after)

    def prompt(expected_tokens=count, data=png):
        middle = tinker.types.ImageChunk(data=data, format="png", expected_tokens=expected_tokens)
        return tinker.ModelInput(
            chunks=[tinker.EncodedTextChunk(tokens=before), middle, tinker.EncodedTextChunk(tokens=after)]
        )

    engine = engine_like(folder, 0)
    with Server(folder, tmp_path, "serve.batch_size=4") as server, server.service() as service:
        sampler = service.create_sampling_client(base_model=server.model).result()
        [one] = sampler.sample(prompt(), 1, GREEDY).result().sequences
        datum = jengine.Datum.from_tokens(ids + one.tokens)
        datum = jengine.Datum(datum.model_inputs | inputs, datum.loss_fn_inputs)
        expected = engine.forward(engine.init(), [datum]).outputs
        np.testing.assert_allclose(one.logprobs, expected[0]["logprobs"][len(ids) - 1 :], atol=1e-4)

        client = service.create_lora_training_client(server.model, rank=2).result()
        read = prompt().append(tinker.EncodedTextChunk(tokens=one.tokens[:-1]))
        result = client.forward_backward([tinker.Datum(read, dict(datum.loss_fn_inputs))], "cross_entropy").result()
        assert_matches(logprobs_of(result), logprobs_by_datum(expected))

        def chat(url):
            parts = [{"type": "image_url", "image_url": {"url": url}}, content[1]]
            body = {"messages": [{"role": "user", "content": parts}], "temperature": 0, "max_tokens": 8}
            return server.http.post("/v1/chat/completions", json=body | {"model": server.model}).json()

        reply = chat(f"data:image/png;base64,{base64.b64encode(png).decode()}")
        assert reply["choices"][0]["message"]["content"] == processor.tokenizer.decode(
            one.tokens, skip_special_tokens=True
        )
        (tmp_path / "image.png").write_bytes(png)
        for url in (str(tmp_path / "image.png"), f"file://{tmp_path}/image.png", f"{server.url}/image.png"):
            assert "fetches no URL and opens no file" in chat(url)["detail"]
        for bad, message in [(prompt(count + 1), f"takes {count} here"), (prompt(data=png[:99]), "image 1: ")]:
            with pytest.raises(tinker.RequestFailedError, match=message):
                sampler.sample(bad, 1, GREEDY).result()
