"""Tinker's SDK against a server process: its losses, its optimizer and its samplers."""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import jengine
from jengine.io.tokenizer import load_tokenizer
from resharding import write_model
from server_support import (
    KEY,
    Server,
    as_jengine,
    engine_like,
    logprobs_of,
    supervised,
    texts,
    tinker,
    tinker_datum,
    train,
    wait_until,
)
from support import TINY, VOCAB, assert_matches, logprobs_by_datum, write_tokenizer

RANK, LONGEST = 4, 48
PROMPT = [5, 9, 77, 3, 200]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tokenizer(write_model(tmp_path_factory.mktemp("tiny"), TINY))


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    settings = ["serve.batch_size=4", "serve.snapshots=3", "serve.max_length=300", "serve.max_rank=8"]
    with Server(folder, tmp_path_factory.mktemp("server"), *settings, variables={"JAX_LOG_COMPILES": "1"}) as server:
        yield server


@pytest.fixture
def service(server):
    with server.service() as service:
        yield service


@pytest.fixture
def client(server, service):
    return service.create_lora_training_client(server.model, rank=RANK, seed=1).result()


class Reference:
    """The plain forward pass, at the weights of one of the server's checkpoints."""

    def __init__(self, folder):
        self.engine = engine_like(folder, RANK)
        self._logprobs = jax.jit(lambda w, ids: jax.nn.log_softmax(jengine.apply(self.engine.model, w, ids)))

    def state(self, server, client, name="reference"):
        path = client.save_state(name, overwrite=True).result().path
        return jengine.load_checkpoint(server.folder(path), self.engine)

    def logprobs(self, weights, ids):
        """[tokens, vocabulary]"""
        return self._logprobs(weights, np.pad(ids, (0, LONGEST - len(ids))))[: len(ids)]

    def of_targets(self, weights, datum):
        targets = datum.loss_fn_inputs["target_tokens"].to_numpy()
        every = self.logprobs(weights, datum.model_input.to_ints())
        return jnp.take_along_axis(every, targets.reshape(len(targets), -1), axis=1).reshape(targets.shape)

    def check(self, state, result, data, loss):
        """`loss(logprobs, **inputs)` is a Datum's. The result's sum and the state's gradient must be those of all."""
        weights = self.engine.weights(state)

        def total(adapter):
            inputs = ({name: x.to_numpy() for name, x in one.loss_fn_inputs.items()} for one in data)
            logprobs = [self.of_targets(weights | adapter, one) for one in data]
            return sum(loss(p, **x).sum() for p, x in zip(logprobs, inputs, strict=True)), logprobs

        found = self.engine.gradients(state)
        (expected, logprobs), gradients = jax.value_and_grad(total, has_aux=True)({x: weights[x] for x in found})
        assert result.metrics["loss:sum"] == pytest.approx(float(expected), rel=1e-5, abs=1e-5)
        assert_matches(logprobs_of(result), dict(enumerate(logprobs)))
        assert_matches(found, gradients)


@pytest.fixture(scope="module")
def reference(folder):
    return Reference(folder)


def clipped(ratio, advantages, low, high):
    return -jnp.minimum(ratio * advantages, jnp.clip(ratio, low, high) * advantages)


def gspo(p, logprobs, advantages, sequence_ratio_mask, **_):
    mean = jax.lax.stop_gradient((sequence_ratio_mask * (p - logprobs)).sum() / sequence_ratio_mask.sum())
    return clipped(jnp.exp(mean + p - jax.lax.stop_gradient(p)), advantages, 0.8, 1.2)


def cispo(p, logprobs, advantages, low=0.0, high=4.0, **_):
    return -jax.lax.stop_gradient(jnp.clip(jnp.exp(p - logprobs), low, high)) * p * advantages


CLIPS = {"clip_low_threshold": 0.9, "clip_high_threshold": 1.05}
POLICY_LOSSES = [
    ("importance_sampling", None, lambda p, logprobs, advantages, **_: -jnp.exp(p - logprobs) * advantages),
    ("ppo", None, lambda p, logprobs, advantages, **_: clipped(jnp.exp(p - logprobs), advantages, 0.8, 1.2)),
    ("ppo", CLIPS, lambda p, logprobs, advantages, **_: clipped(jnp.exp(p - logprobs), advantages, 0.9, 1.05)),
    ("cispo", None, cispo),
    ("cispo", CLIPS, functools.partial(cispo, low=0.9, high=1.05)),
    ("dro", {"beta": 0.3}, lambda p, logprobs, advantages, **_: -(p * advantages - 0.15 * (p - logprobs) ** 2)),
    ("gspo", None, gspo),
]


def weighted(p, weights, **_):
    return -weights * p


@pytest.mark.parametrize(("name", "settings", "loss"), POLICY_LOSSES)
def test_a_policy_loss_and_its_gradient_are_the_formulas(server, client, reference, name, settings, loss):
    train(client, 0)
    rng, tokens = np.random.default_rng(2), texts(2)
    weights = reference.engine.weights(reference.state(server, client))
    data = []
    for one, drift in zip(tokens, (0.05, -0.5, 0.4), strict=True):
        count = len(one) - 1
        sampled = reference.of_targets(weights, tinker_datum(one)) + rng.normal(drift, 0.8 if count > 9 else 0.1, count)
        mask = {"sequence_ratio_mask": np.arange(count) >= count // 3} if name == "gspo" else {}
        data.append(tinker_datum(one, logprobs=sampled, advantages=rng.normal(size=count), **mask))
    result = client.forward_backward(data, name, settings).result()
    reference.check(reference.state(server, client), result, data, loss)


def test_cross_entropy_takes_negative_weights_and_several_targets_a_token(server, client, reference):
    train(client, 0)
    rng = np.random.default_rng(3)
    data = [tinker_datum(one, weights=rng.normal(size=len(one) - 1)) for one in texts(3)]
    for one, k in zip(texts(4), (3, 1, 2), strict=True):
        shape = len(one) - 1, k
        data.append(tinker_datum(one, target_tokens=rng.integers(VOCAB, size=shape), weights=rng.normal(size=shape)))
    # The SDK sends a tensor that is mostly 0 in sparse form.
    sparse = {name: x.to_torch() * (torch.arange(9) == 4)[:, None] for name, x in data[3].loss_fn_inputs.items()}
    data.append(tinker.Datum(data[3].model_input, sparse))
    assert data[-1].loss_fn_inputs["weights"].sparse_crow_indices is not None
    result = client.forward_backward(data, "cross_entropy").result()
    reference.check(reference.state(server, client), result, data, weighted)


def test_a_custom_loss_gets_its_gradient(server, client, reference):
    train(client, 0)
    data = [tinker_datum(one) for one in texts(5)]
    result = client.forward_backward_custom(data, lambda _, logprobs: (sum(torch.sin(p).sum() for p in logprobs), {}))
    result = result.result()
    reference.check(reference.state(server, client), result, data, lambda p, **_: jnp.sin(p))


def test_each_step_is_pytorchs_adamw_with_its_own_settings_on_the_sum_of_the_calls(server, client, reference):
    engine, state = reference.engine, reference.state(server, client)
    assert "lm_head.lora_B.weight" in engine.weights(state)
    weights = {name: torch.tensor(x) for name, x in engine.weights(state).items() if "lora_" in name}
    adam = torch.optim.AdamW(weights.values())
    steps = [(0.01, 0.9, 0.95, 1e-3, 0.0, 0.0, 1), (0.03, 0.5, 0.8, 1e-2, 0.4, 0.7, 1), (0.02, 0.9, 0.9, 1e-3, 0, 9, 0)]
    for seed, (rate, beta1, beta2, eps, decay, clip, weight) in enumerate(steps):
        calls = [supervised(seed), supervised(9 + seed)]
        if not weight:  # Adam still moves, by its momentum.
            calls = [[tinker_datum(one, weights=np.zeros(len(one) - 1)) for one in texts(seed)]]
        results = [client.forward_backward(data, "cross_entropy") for data in calls]
        gradients = dict.fromkeys(weights, 0.0)
        for data, result in zip(calls, results, strict=True):
            after, expected = engine.forward_backward(state, as_jengine(data), denominator=1)
            gradients = {name: gradients[name] + x for name, x in engine.gradients(after).items()}
            state = engine.discard_gradients(after)
            assert result.result().metrics["loss:sum"] == pytest.approx(float(expected.loss_sum), rel=1e-5)
            assert_matches(logprobs_of(result.result()), logprobs_by_datum(expected.outputs))
        for name, x in weights.items():
            x.grad = torch.tensor(gradients[name])
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), clip or 1e30)
        adam.param_groups[0].update(lr=rate, betas=(beta1, beta2), eps=eps, weight_decay=decay)
        adam.step()
        settings = {"beta1": beta1, "beta2": beta2, "eps": eps, "weight_decay": decay, "grad_clip_norm": clip}
        metrics = client.optim_step(tinker.AdamParams(learning_rate=rate, **settings)).result().metrics
        assert metrics == {"grad_norm": pytest.approx(float(norm), rel=1e-5), "skipped": 0}
        state = reference.state(server, client)
        assert_matches({x: engine.weights(state)[x] for x in weights}, {name: x.numpy() for name, x in weights.items()})


def test_rank_0_trains_all_weights_as_the_engine_does_and_for_one_client(server, folder, service):
    client = service.create_lora_training_client(server.model, rank=0).result()
    assert not client.get_info().is_lora
    with pytest.raises(tinker.BadRequestError, match="another client trains all weights"):
        service.create_lora_training_client(server.model, rank=0).result()
    engine = engine_like(folder, 0, optax.adamw(0.02, 0.9, 0.95, 0.01, weight_decay=0), max_grad_norm=None)
    state, _ = engine.optim_step(engine.forward_backward(engine.init(), as_jengine(supervised(0)), denominator=1)[0])
    train(client, 0, eps=0.01)
    saved = server.folder(client.save_weights_for_sampler("all").result().path)
    assert_matches(engine.weights(jengine.load_checkpoint(saved, engine, weights_only=True)), engine.weights(state))


def test_the_guides_loop_learns(server, monkeypatch, capsys):
    monkeypatch.setenv("TINKER_BASE_URL", server.url)
    [code] = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parent.parent / "docs/guides/tinker.md").read_text(), re.S
    )
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", server.model), {})
    *losses, path = capsys.readouterr().out.split()
    assert float(losses[-1]) < 0.9 * float(losses[0]) and server.folder(path).is_dir()


def sample(sampler, n=2, prompt=PROMPT, options=None, **params):
    params = tinker.SamplingParams(**{"max_tokens": 12, "seed": 3, "stop": []} | params)
    return sampler.sample(tinker.ModelInput.from_ints(prompt), n, params, **options or {})


def assert_drawn_from(reference, weights, response, prompt=PROMPT):
    for one in response.sequences:
        expected = reference.logprobs(weights, [*prompt, *one.tokens[:-1]])[len(prompt) - 1 :]
        np.testing.assert_allclose(one.logprobs, expected[np.arange(len(expected)), np.array(one.tokens)], atol=1e-4)


def test_samplers_keep_their_weights_unless_they_are_inflight(server, service, client, reference):
    base = reference.engine.weights(reference.state(server, client))
    train(client, 0)
    first = reference.engine.weights(reference.state(server, client))
    saved = service.create_sampling_client(client.save_weights_for_sampler("first").result().path).result()
    kept = client.save_weights_and_get_sampling_client().result()
    follows = client.save_weights_and_get_sampling_client(kind="inflight").result()
    train(client, 1)
    second = reference.engine.weights(reference.state(server, client))
    client.save_weights_and_get_sampling_client(kind="inflight").result()
    plain = service.create_sampling_client(base_model=server.model).result()
    # More samples than the batch holds, from all four at once.
    pairs = [
        (sample(x, 5), weights) for x, weights in [(plain, base), (saved, first), (kept, first), (follows, second)]
    ]
    for response, weights in pairs:
        assert len({tuple(x.tokens) for x in response.result().sequences}) == 5
        assert_drawn_from(reference, weights, response.result())
    assert [x.tokens for x in pairs[1][0].result().sequences] == [x.tokens for x in pairs[2][0].result().sequences]


def test_a_model_keeps_the_samplers_that_it_used_last(client):
    used, unused = (client.save_weights_and_get_sampling_client().result() for _ in range(2))
    for _ in range(3):
        sample(used).result()
        client.save_weights_and_get_sampling_client().result()
    with pytest.raises(tinker.NotFoundError, match="use save_weights_for_sampler"):
        sample(unused).result()


def test_a_prompts_scores_and_the_likeliest_tokens(server, client, reference):
    train(client, 0)
    weights = reference.engine.weights(reference.state(server, client))
    sampler = client.save_weights_and_get_sampling_client().result()
    options = {"include_prompt_logprobs": True, "topk_prompt_logprobs": 3, "topk_sample_logprobs": 2}
    response = sample(sampler, 1, options=options | {"prompt_logprobs_last_n": 3}, temperature=0).result()
    one = response.sequences[0]
    expected = np.asarray(reference.logprobs(weights, [*PROMPT, *one.tokens[:-1]]))
    scores = expected[np.arange(4), PROMPT[1:]].tolist()
    assert response.prompt_logprobs == pytest.approx([None, None, *scores[1:]], abs=1e-4)
    assert sampler.compute_logprobs(tinker.ModelInput.from_ints(PROMPT)).result() == pytest.approx(
        [None, *scores], abs=1e-4
    )
    assert one.tokens == expected[4:].argmax(axis=1).tolist()
    assert response.topk_prompt_logprobs[:2] == [None, None]
    for found, row in zip([*response.topk_prompt_logprobs[2:], *one.topk_logprobs], expected[1:], strict=True):
        assert [token for token, _ in found] == np.argsort(-row)[: len(found)].tolist()
        assert [logprob for _, logprob in found] == pytest.approx(np.sort(row)[::-1][: len(found)], abs=1e-4)


def test_a_sample_keeps_the_token_or_string_that_stops_it(server, folder, service):
    sampler, tokenizer = service.create_sampling_client(base_model=server.model).result(), load_tokenizer(folder)
    draw = functools.partial(sample, sampler, 1, max_tokens=280, temperature=50, seed=1)
    [whole] = draw().result().sequences
    assert (whole.stop_reason, len(whole.tokens)) == ("length", 280)
    letter = next(token for token in whole.tokens if tokenizer.decode([token]).isalnum())
    end = whole.tokens.index(tokenizer.eos_token_id)
    for stop, last in [([letter], letter), (tokenizer.decode([letter]), letter), (None, tokenizer.eos_token_id)]:
        [one] = draw(stop=stop).result().sequences
        assert (one.stop_reason, one.tokens) == ("stop", whole.tokens[: min(whole.tokens.index(last), end) + 1])


def test_a_second_client_of_a_rank_compiles_nothing_and_its_faults_touch_no_other(server, service, client):
    def work(client, **adam):
        losses = [train(client, seed, **adam)[0].metrics["loss:sum"] for seed in range(2)]
        response = sample(client.save_weights_and_get_sampling_client().result()).result()
        return losses, [(x.tokens, x.logprobs) for x in response.sequences]

    alone = work(client)
    assert "Compiling" in server.log
    before = len(server.log)
    twin, diverging = (service.create_lora_training_client(server.model, rank=RANK, seed=x).result() for x in (1, 2))
    train(diverging, 0, rate=1e37, grad_clip_norm=5)
    assert train(diverging, 1)[1].metrics == {"skipped": 1}
    sampler = diverging.save_weights_and_get_sampling_client().result()
    failing = [sample(sampler, prompt=PROMPT * 9) for _ in range(6)]
    failing.append(diverging.forward_backward([tinker_datum([1, VOCAB], weights=[1])], "cross_entropy"))
    assert work(twin) == alone
    for future in failing:
        with pytest.raises(tinker.RequestFailedError, match="diverged|Datum 0: target_tokens"):
            future.result()
    assert "Compiling" not in server.log[before:]


GOOD = tinker_datum([1, 2, 3], weights=[1, 1])
ROLLOUT = tinker_datum([1, 2, 3], logprobs=[0, 0], advantages=[1, 1])
POINTER = tinker.types.ImageAssetPointerChunk(format="png", location="http://127.0.0.1:9/a.png", width=1, height=1)


def with_chunk(chunk):
    return tinker.Datum(tinker.ModelInput(chunks=[chunk]), GOOD.loss_fn_inputs)


def test_a_bad_training_request_is_refused_by_name_and_changes_nothing(client):
    passes = [
        ([ROLLOUT], "stable_reinforce", None, "'stable_reinforce' is not supported.*use loss_fn=importance_sampling"),
        ([ROLLOUT], "pppo", None, "did you mean 'ppo'"),
        ([ROLLOUT], "ppo", {"beta": 1}, "ppo has no setting 'beta'; it takes clip_low_threshold"),
        ([ROLLOUT], "ppo", {"clip_low_threshold": "high"}, "expected a finite number"),
        ([GOOD, ROLLOUT], "cross_entropy", None, r"Datum 1: .*takes exactly \['target_tokens', 'weights'\]"),
        ([tinker_datum([1, 2, 3], weights=[1])], "cross_entropy", None, "weights: expected a value for each of the 2"),
        ([tinker_datum([1, 2, 3], weights=[1, np.nan])], "cross_entropy", None, "position 1: expected a finite"),
        ([tinker_datum([1, 2, -100], weights=[1, 1])], "cross_entropy", None, "expected 0 on a negative target"),
        ([GOOD, tinker_datum([VOCAB, 2], weights=[1])], "cross_entropy", None, "Datum 1: input_ids at position 0"),
        ([tinker_datum([1] * 302, weights=[1] * 301)], "cross_entropy", None, "at most 300 tokens"),
        ([with_chunk(POINTER)], "cross_entropy", None, "image_asset_pointer; .*fetches no URL"),
        ([with_chunk(tinker.types.ImageChunk(data=b"?", format="png"))], "cross_entropy", None, "takes no images"),
    ]
    futures = [(client.forward_backward(*call), message) for *call, message in passes]
    futures += [
        (client.optim_step(tinker.DimuonParams(learning_rate=0.1)), "use AdamParams"),
        (client.optim_step(tinker.AdamParams(beta2=1)), "adam_params.beta2: Input should be less than 1"),
        (client.optim_step(tinker.AdamParams(eps=0)), "adam_params.eps"),
        (client.save_weights_external("out"), "jengine export"),
        *((client.save_state(name), "a checkpoint's name is") for name in ("../x", "/tmp/x", "..", "a\nb", "x" * 129)),
    ]
    for future, message in futures:
        with pytest.raises(tinker.RequestFailedError, match=message):
            future.result()
    assert client.optim_step(tinker.AdamParams()).result().metrics == {"skipped": 1}


def test_a_bad_client_or_sampling_request_is_refused_by_name(server, service):
    create = functools.partial(service.create_lora_training_client, server.model)
    sampler = service.create_sampling_client(base_model=server.model).result()
    recording = service.create_sampling_client(base_model=server.model, record_stability_info=True).result()
    futures = [
        (service.create_lora_training_client("other/model"), "this server holds .* and not 'other/model'"),
        (service.create_sampling_client(base_model="other/model"), "this server holds"),
        (service.create_sampling_client("tinker://../../weights/x"), "expected a path that this server gave"),
        (create(rank=9), "at most 8, which is serve.max_rank"),
        (create(rank=2, optimizer=tinker.DimuonOptimizerConfig()), "'dimuon' is not supported; use Adam"),
        (sample(recording), "'record_stability_info' is not supported.*use loss_fn=importance_sampling"),
        (sample(sampler, options={"prompt_alt_tokens_k": 2}), "use topk_prompt_logprobs"),
        (sample(sampler, options={"topk_sample_logprobs": 33}), "less than or equal to 32"),
        (sample(sampler, 1025), "num_samples"),
        (sample(sampler, max_tokens=297), "exceed 300, which is serve.max_length"),
        (sample(sampler, temperature=-1), "temperature: expected 0, or"),
        (sample(sampler, prompt=[VOCAB]), "input_ids at position 0"),
        (sample(sampler, prompt=[]), "at least one token"),
    ]
    for future, message in futures:
        with pytest.raises(tinker.TinkerError, match=message):
            future.result()


def test_requests_run_once_and_in_the_order_of_their_numbers(server, client):
    from tinker.proto.request_conv import forward_backward_request_to_proto

    def send_pass(seq_id):
        given = tinker.types.ForwardBackwardInput(data=supervised(0), loss_fn="cross_entropy")
        request = tinker.types.ForwardBackwardRequest(forward_backward_input=given, **own, seq_id=seq_id)
        body = forward_backward_request_to_proto(request).SerializeToString()
        return server.http.post("/api/v1/forward_backward", content=body)

    def send_step(seq_id):
        return server.post("optim_step", **own, seq_id=seq_id, adam_params={"learning_rate": 0})

    own = {"model_id": client.model_id}
    steps = [send_step(5), send_step(3), send_step(3)]
    passes = [send_pass(2), send_pass(4), send_pass(1), send_pass(1)]
    assert server.result(passes[2]).content == server.result(passes[3]).content
    once, twice, again = (server.result(step).json()["metrics"]["grad_norm"] for step in steps)
    assert twice == again == pytest.approx(2 * once)
    assert server.result(send_step(3)).json()["metrics"]["grad_norm"] == twice


def test_the_key_is_needed_and_a_body_has_a_limit(server):
    for headers in (
        {"X-API-Key": "tml-wrong"},
        {"X-API-Key": ""},
        {"X-API-Key": "", "Authorization": "Bearer é".encode()},
    ):
        for method, path in [("POST", "/api/v1/create_session"), ("GET", "/v1/models"), ("GET", "/nothing")]:
            assert server.http.request(method, path, headers=headers).status_code == 401
    assert server.http.get("/api/v1/healthz", headers={"X-API-Key": "tml-wrong"}).status_code == 401
    assert server.http.post("/api/v1/asample", content=bytes(2**25 + 1)).status_code == 413
    for body in (b"", b"[", b"[]", b"\xff", b"[" * 100_000, b'{"session_id": "\\ud800"}'):
        for route in ("asample", "forward_backward", "optim_step", "create_model", "session_heartbeat"):
            assert server.http.post(f"/api/v1/{route}", content=body).status_code == 400
    assert server.http.get("/no%0Athing").status_code == 404
    wait_until(lambda: "\nGET /no%0Athing 404 " in server.log)
    assert f"export TINKER_BASE_URL={server.url}\n" in server.log
    assert KEY not in server.log


def test_checkpoints_are_listed_resumed_exported_and_deleted(server, service, client, reference, tmp_path):
    from jengine.cli.main import main

    train(client, 0)
    path = client.save_state("step-1", ttl_seconds=3600, user_metadata={"note": "'; --"}).result().path
    with pytest.raises(tinker.RequestFailedError, match="exists; .*overwrite=True"):
        client.save_state("step-1").result()
    weights = reference.engine.weights(jengine.load_checkpoint(server.folder(path), reference.engine))
    assert main(["export", path, str(tmp_path / "merged"), "--state-dir", str(server.state)]) == 0
    merged = engine_like(tmp_path / "merged", 0)
    scored = merged.forward(merged.init(), as_jengine(supervised(1))).outputs
    assert_matches(logprobs_by_datum(scored), dict(enumerate(reference.of_targets(weights, x) for x in supervised(1))))

    resumed = service.create_training_client_from_state_with_optimizer(path).result()
    restarted = service.create_training_client_from_state(path).result()
    losses = [[train(x, seed)[0].metrics["loss:sum"] for seed in (1, 2)] for x in (client, resumed, restarted)]
    assert losses[0] == losses[1]
    assert losses[0][0] == losses[2][0] and losses[0][1] != losses[2][1]

    rest = server.rest()
    [listed] = rest.list_checkpoints(client.model_id).result().checkpoints
    assert (listed.tinker_path, listed.user_metadata) == (path, {"note": "'; --"})
    assert (listed.expires_at - listed.time).total_seconds() == pytest.approx(3600)
    assert rest.get_training_run_by_tinker_path(path).result().last_checkpoint == listed
    assert rest.get_weights_info_by_tinker_path(path).result().lora_rank == RANK
    assert client.model_id in [x.training_run_id for x in rest.list_training_runs().result().training_runs]
    rest.set_checkpoint_ttl_from_tinker_path(path, None).result()
    assert rest.list_user_checkpoints().result().checkpoints[0] == listed.model_copy(update={"expires_at": None})
    rest.delete_checkpoint_from_tinker_path(path).result()
    assert not server.folder(path).exists()
    with pytest.raises(tinker.NotFoundError, match="there is no checkpoint"):
        service.create_training_client_from_state(path).result()


def test_chat_completions_give_what_a_sampler_gives_with_and_without_streaming(server, folder, service, client):
    import openai

    train(client, 0)
    path, tokenizer = client.save_weights_for_sampler("chat").result().path, load_tokenizer(folder)
    chat = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)
    assert {server.model, path} <= {model.id for model in chat.models.list()}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "é?"}]},
    ]
    prompt = tokenizer.encode("<|start|>system\nBe brief.<|end|>\n<|start|>user\né?<|end|>\n<|start|>assistant\n")
    for model, source in [(server.model, {"base_model": server.model}), (path, {"model_path": path})]:
        sampler = service.create_sampling_client(**source).result()
        drawn = sample(sampler, prompt=prompt, max_tokens=40, stop=None).result().sequences
        expected = [tokenizer.decode(one.tokens, skip_special_tokens=True) for one in drawn]
        ask = functools.partial(
            chat.chat.completions.create, model=model, messages=messages, seed=3, n=2, max_tokens=40
        )
        whole = ask()
        assert [(x.message.content, x.finish_reason) for x in whole.choices] == [
            (text, one.stop_reason) for text, one in zip(expected, drawn, strict=True)
        ]
        assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (
            len(prompt),
            sum(len(x.tokens) for x in drawn),
        )
        stop = expected[0][9:15]
        *chunks, last = ask(stream=True, stop=stop, stream_options={"include_usage": True})
        pieces = [[x.choices[0].delta.content for x in chunks if x.choices[0].index == index] for index in (0, 1)]
        assert ["".join(own) for own in pieces] == [text.partition(stop)[0] for text in expected]
        assert last.usage.prompt_tokens == len(prompt)
    image = {"type": "image_url", "image_url": {"url": "http://127.0.0.1:9/a.png"}}
    for settings, message in [
        ({"frequency_penalty": 0.5}, "'frequency_penalty' is not supported"),
        ({"tools": [{"type": "function"}]}, "'tools' is not supported"),
        ({"model": "other"}, "this server holds"),
        ({"messages": [{"role": "user", "content": [image]}]}, "takes no images"),
        ({"messages": [{"role": "user", "content": "a" * 10**6}], "stream": True}, "more than 300 tokens"),
    ]:
        with pytest.raises(openai.APIStatusError, match=message):
            ask(**settings)
