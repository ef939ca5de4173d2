"""The Sampler's requests, batches and memory, against `jengine.apply`."""

import dataclasses
import gc

import jax
import numpy as np
import optax
import pytest

import jengine
from jengine import Request, Sampler
from jengine.engine.runtime import Program
from jengine.io.tokenizer import load_tokenizer
from jengine.sampling.sizes import Budget
from jengine.step import platform
from resharding import write_model
from support import HYBRID, TINY, VOCAB, compilations, make_engine, rollouts, write_tokenizer


def ids(length, seed=0):
    return np.random.default_rng([seed, length]).integers(VOCAB, size=length)


def mixed_requests():
    """Prompts that end on, before and after a page's end, and one that takes several calls."""
    settings = [
        (1, {"n": 2, "max_tokens": [3, 37]}),
        (33, {"n": 6, "max_tokens": [1, 9, 40, 4, 5, 70], "temperature": 0.7}),
        (300, {"n": 2, "max_tokens": 13, "top_k": 5}),
        (32, {"max_tokens": 35, "temperature": 0}),
        (34, {"n": 3, "max_tokens": 11, "top_p": 0.5, "temperature": 1.5}),
    ]
    return [Request(ids(length), seed=length, stop_tokens=[], **own) for length, own in settings]


class Served:
    """A model with attention and a recurrence, and its plain log-probabilities."""

    def __init__(self, folder, optimizer=None, **settings):
        self.engine = make_engine(jengine.load_model(folder, **settings), optimizer)
        self.state = self.engine.init()
        self.weights = self.engine.weights(self.state)
        self._apply = jax.jit(lambda weights, ids: jengine.apply(self.engine.model, weights, ids))

    def sampler(self, **settings):
        return Sampler(self.engine, self.state, **{"batch_size": 4} | settings)

    def generate(self, requests, **settings):
        with self.sampler(**settings) as sampler:
            return sampler.generate(requests)

    def logprobs(self, completion, temperature=1.0, weights=None):
        """[tokens read, vocabulary]"""
        read = completion.model_inputs["input_ids"]
        logits = self._apply(weights or self.weights, np.pad(read, (0, 320 - len(read))))
        return np.asarray(jax.nn.log_softmax(logits / (temperature or 1.0)))[: len(read)]

    def assert_scored_alike(self, requests, groups, weights=None):
        for request, group in zip(requests, groups, strict=True):
            assert [len(one.tokens) for one in group] == np.broadcast_to(request.max_tokens, request.n).tolist()
            for one in group:
                assert one.model_inputs["input_ids"].tolist() == [*request.prompt, *one.tokens[:-1]]
                expected = self.logprobs(one, request.temperature, weights)[len(request.prompt) - 1 :]
                np.testing.assert_allclose(one.logprobs, expected[np.arange(len(expected)), one.tokens], atol=1e-4)
                rank = (expected > one.logprobs[:, None] + 1e-4).sum(axis=1)
                assert rank.max() < (1 if request.temperature == 0 else request.top_k or VOCAB)


def tokens_of(groups):
    return [[one.tokens.tolist() for one in group] for group in groups]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    config = TINY | HYBRID | {"model_type": "qwen3_5_text"}
    return write_tokenizer(write_model(tmp_path_factory.mktemp("hybrid"), config))


@pytest.fixture(scope="module")
def served(folder):
    return Served(folder)


@pytest.fixture(scope="module")
def groups(served):
    return served.generate(mixed_requests())


def test_rows_that_join_and_leave_are_scored_as_plain_texts(served, groups):
    served.assert_scored_alike(mixed_requests(), groups)
    assert len({tuple(one.tokens[:4]) for one in groups[1][1:]}) == 5


def test_a_seeded_request_draws_alike_alone_and_when_it_is_added_to_a_running_batch(served, groups):
    assert [tokens_of(served.generate([request]))[0] for request in mixed_requests()] == tokens_of(groups)
    waiting, streamed, ended = mixed_requests(), {}, {}
    with served.sampler() as sampler:
        while waiting or sampler.busy:
            if waiting:
                sampler.add(waiting.pop())
            for update in sampler.step():
                key = 4 - update.request, update.sample
                assert key not in ended
                streamed.setdefault(key, []).extend(update.tokens)
                if update.completion is not None:
                    ended[key] = update.completion.tokens.tolist()
    expected = {(n, i): tokens for n, group in enumerate(tokens_of(groups)) for i, tokens in enumerate(group)}
    assert streamed == ended == expected


def test_without_a_seed_equal_requests_draw_apart_and_a_new_sampler_repeats_them(served):
    requests = [Request([1, 2], max_tokens=8, stop_tokens=[])] * 2
    first, second = tokens_of(served.generate(requests))
    assert first != second and tokens_of(served.generate(requests)) == [first, second]


def pages_read(monkeypatch):
    """A list that gains the number of pages in each prefill."""
    counts, call = [], Program.__call__

    def counting(program, *arguments, **settings):
        if hasattr(inputs := arguments[-1], "targets"):
            counts.append(int((np.asarray(inputs.rows.first) < 32).sum()))
        return call(program, *arguments, **settings)

    monkeypatch.setattr(Program, "__call__", counting)
    return counts


def test_a_group_reads_its_prompt_once(served, monkeypatch):
    counts = pages_read(monkeypatch)
    served.generate([Request(ids(300), 4, max_tokens=2)])
    assert counts == [8, 2]
    counts.clear()
    jengine.sample(served.engine, served.state, [ids(40), ids(70)] * 2, max_tokens=2)
    assert counts == [2 + 3]


def test_when_the_pages_run_out_samples_wait_and_draw_what_they_would_have(served, monkeypatch):
    requests = [Request(ids(40, seed), 3, max_tokens=[100, 20, 90], seed=seed, stop_tokens=[]) for seed in range(3)]
    roomy, counts = served.generate(requests), pages_read(monkeypatch)
    tight = served.generate(requests, cache_tokens=200)
    assert sum(counts) > 3 * 2 and tokens_of(tight) == tokens_of(roomy)
    served.assert_scored_alike(requests, tight)
    with pytest.raises(jengine.DatumError, match=r"requests\[1\]: .* 296 tokens, and cache_tokens.* room for 192"):
        served.generate([requests[0], Request(ids(40))], cache_tokens=200)


def test_a_long_request_makes_room_without_changing_those_that_run(served, groups):
    with served.sampler() as sampler:
        sampler.add(mixed_requests()[1])
        updates = sampler.step() + sampler.step()
        sampler.add(Request([1], max_tokens=5000, stop_tokens=range(VOCAB)))
        while sampler.busy:
            updates += sampler.step()
    found = {x.sample: x.completion.tokens.tolist() for x in updates if x.completion and x.request == 0}
    assert found == dict(enumerate(tokens_of(groups)[1]))


def test_the_likeliest_tokens_and_the_prompts_scores_are_those_of_the_plain_model(served):
    asked = {"max_tokens": 6, "stop_tokens": [], "temperature": 0.5}
    requests = [
        Request(ids(70), 2, top_logprobs=3, prompt_logprobs=True, **asked),
        Request(ids(9), **asked),
        Request(ids(1), top_logprobs=32, prompt_logprobs=True, **asked),
        Request(ids(12), prompt_logprobs=True, **asked),
    ]
    for request, group in zip(requests, served.generate(requests), strict=True):
        one, length, k = group[-1], len(request.prompt) - 1, request.top_logprobs
        of_prompt, of_new = served.logprobs(one)[:length], served.logprobs(one, 0.5)[length:]
        if request.prompt_logprobs:
            np.testing.assert_allclose(one.prompt_logprobs, of_prompt[np.arange(length), request.prompt[1:]], atol=1e-4)
        else:
            assert one.prompt_logprobs is None
        for top, expected in ((one.top, of_new), (one.prompt_top, of_prompt)):
            if k:
                np.testing.assert_allclose(top.logprobs, -np.sort(-expected)[:, :k], atol=1e-4, strict=True)
                np.testing.assert_allclose(top.logprobs, np.take_along_axis(expected, top.tokens, 1), atol=1e-4)
            else:
                assert top is None


def test_a_stop_string_ends_a_sample_at_the_token_that_completes_it(served, folder):
    tokenizer, request = load_tokenizer(folder), Request([5], max_tokens=200, seed=1, stop_tokens=[])
    whole = served.generate([request])[0][0].tokens.tolist()
    texts = [tokenizer.decode(whole[n : n + 3]) for n in range(198)]
    # Three letters that come from two bursts.
    at = next(n for n, text in enumerate(texts) if n % 4 > 1 and n > 20 and text.isascii() and len(text) == 3)
    stops = (["never said", texts[at]], "never said")
    [cut], [uncut] = served.generate([dataclasses.replace(request, stop_strings=x) for x in stops])
    assert (cut.tokens.tolist(), len(cut.logprobs), cut.stopped) == (whole[: at + 3], at + 3, True)
    assert (uncut.tokens.tolist(), uncut.stopped) == (whole, False)


def test_requests_for_the_base_and_for_the_adapter_share_a_sampler(served, folder):
    model = jengine.load_model(folder, lora=jengine.Lora(2))
    rng, specs = np.random.default_rng(0), model.architecture.tensors
    trained = {b: np.float32(0.1 * rng.normal(size=specs[b].shape)) for _, b in model.architecture.adapters.values()}
    engine = make_engine(dataclasses.replace(model, preset=trained))
    state = engine.init()
    requests = [dataclasses.replace(x, adapter=adapter) for x in mixed_requests()[1::2] for adapter in (True, False)]
    with Sampler(engine, state, batch_size=4) as sampler:
        found = sampler.generate(requests)
    served.assert_scored_alike(requests[1::2], found[1::2])
    assert tokens_of(found[2:3]) != tokens_of(found[3:])
    tuned = list(rollouts(found[2]))
    ratios = engine.forward(state, tuned, jengine.losses.importance_sampling).statistics
    assert [ratios["ratio_min"], ratios["ratio_max"]] == pytest.approx([1, 1], abs=1e-4)


def test_a_text_that_turns_to_nan_leaves_nothing_for_the_next(served, groups):
    name = "model.embed_tokens.weight"
    unused = np.setdiff1d(np.arange(VOCAB), [*ids(33), *np.concatenate(tokens_of(groups)[1])])[0]
    # The head shares the table, so the token must spoil its own text and stay finite as a logit.
    model = served.engine.model
    embed = model.architecture.embed

    class Spoiling:
        names, blueprint = embed.names, embed.blueprint

        def bind(self, weights):
            return embed.bind(weights | {name: weights[name].at[unused].set(np.nan)})

    engine = make_engine(dataclasses.replace(model, architecture=model.architecture.replace(embed=Spoiling())))
    with Sampler(engine, served.state, batch_size=4) as sampler:
        [spoilt] = sampler.generate([Request([unused] * 100, 4, max_tokens=70, stop_tokens=[])])
        assert np.isnan(spoilt[0].logprobs).all()
        served.assert_scored_alike(mixed_requests()[1:2], sampler.generate(mixed_requests()[1:2]))


def test_varied_lengths_compile_nothing_and_leave_no_memory(served, groups):
    def live_bytes():
        gc.collect()
        return sum(x.nbytes for x in jax.live_arrays())

    rng, before = np.random.default_rng(0), live_bytes()
    with compilations() as compiled:
        for step in range(40):
            lengths = rng.integers(1, 200, size=rng.integers(1, 4))
            requests = [Request(ids(n), 2, max_tokens=rng.integers(1, 20, size=2), seed=step) for n in lengths]
            with served.sampler() as sampler:
                sampler.generate(requests)
                assert step or live_bytes() > before + 2**19
    assert not compiled and live_bytes() == before


def test_the_last_samples_run_in_a_smaller_batch_that_is_compiled_with_the_first(served):
    served.generate([Request([1, 2], 32, max_tokens=2)], batch_size=32)
    requests = [Request(ids(40), 12, max_tokens=[2] * 9 + [7, 11, 30], stop_tokens=[])]
    with compilations() as compiled:
        groups = served.generate(requests, batch_size=32)
    assert not compiled
    served.assert_scored_alike(requests, groups)


def test_the_cache_follows_the_texts_lengths_and_the_free_memory():
    """A page of Qwen3-1.7B has 32 tokens in 28 layers. A slot of Qwen3.5-27B has 157 MB."""
    dense = Budget(True, 1, 32e9, 32 * 28 * 2 * 8 * 128 * 2, 0, batch_size=64, cache_tokens=None)
    assert dense.sizes(11) == dense.sizes(1024) and dense.sizes(11).pages == 64 * (1024 // 32 + 2)
    assert 31.9e9 < dense.sizes(5000).pages * dense.page_bytes <= 32e9
    with pytest.raises(jengine.DatumError, match="5,000 tokens, and the free memory has room for 800$"):
        dataclasses.replace(dense, room=1e8).sizes(5000)
    hybrid = dataclasses.replace(dense, room=8e9, slot_bytes=157 * 10**6)
    assert hybrid.sizes(11).rows == 8 and dataclasses.replace(hybrid, batch_size=1).sizes(11).slots == 2


def test_each_sampler_looks_at_the_memory_again(served, monkeypatch):
    engine, request = make_engine(served.engine.model), Request([1], max_tokens=900)
    monkeypatch.setattr(platform, "free_memory", lambda _: 2e5)
    with pytest.raises(jengine.DatumError, match="the free memory has room for"):
        Sampler(engine, served.state).add(request)
    monkeypatch.setattr(platform, "free_memory", lambda _: 2e7)
    assert Sampler(engine, served.state).add(request) == 0


def test_a_sampler_that_is_closed_or_whose_state_is_gone_says_so(served):
    with served.sampler() as sampler:
        sampler.add(Request([1]))
        with pytest.raises(jengine.LifecycleError, match="earlier requests have not ended"):
            sampler.generate([Request([1])])
    with pytest.raises(jengine.LifecycleError, match="is closed"):
        sampler.step()
    state = served.engine.init()
    sampler = Sampler(served.engine, state)
    next(iter(state.compute.values())).delete()
    with pytest.raises(jengine.LifecycleError, match="state was donated to optim_step"):
        sampler.add(Request([1]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prompt": "Hello"}, "input_ids: expected a rectangular array"),
        ({"prompt": {"ids": [1]}}, "'input_ids' is missing"),
        ({"prompt": {"input_ids": [1], "pixel_values": [0.5]}}, "takes only 'input_ids', got 'pixel_values'"),
        ({"n": 0}, "n: expected an integer from 1 to 65,536, got 0"),
        ({"n": 10**12}, "n: expected an integer from 1 to 65,536"),
        ({"n": 2, "max_tokens": [1]}, "one for each of the 2 samples, got 1"),
        ({"max_tokens": [0]}, "max_tokens: expected a positive integer"),
        ({"max_tokens": 10**9}, "at most 131,072 tokens"),
        ({"top_k": -1}, "top_k: expected an integer from 1"),
        ({"temperature": float("nan")}, "temperature: expected 0"),
        ({"top_logprobs": 33}, "top_logprobs: expected an integer from 0 to 32"),
        ({"stop_strings": [""]}, "stop_strings: expected at most 64 texts of 1 to"),
        ({"stop_strings": [3]}, "stop_strings: expected"),
        ({"seed": 0.5}, "expected a JAX random key or an integer seed"),
        ({"adapter": False}, "adapter=False needs a model that was loaded with lora"),
    ],
)
def test_a_bad_request_is_refused_and_the_sampler_goes_on(served, settings, message):
    with served.sampler() as sampler:
        with pytest.raises(jengine.JengineError, match=rf"requests\[1\]: .*{message}"):
            sampler.generate([Request([1]), Request(**{"prompt": [1]} | settings)])
        assert not sampler.busy and len(sampler.generate([Request([1], max_tokens=1)])[0]) == 1


@pytest.mark.meshes
@pytest.mark.parametrize(
    ("mesh", "free", "layout"),
    [
        ({"data": 2, "pipeline": 2}, None, {"data": 4}),
        ({"tensor": 4, "replica": 2}, None, {"data": 2, "tensor": 4}),  # Two shards need each key head.
        ({"data": 4}, 0.9, {"data": 2, "tensor": 2}),
        ({"data": 4}, 0.1, {"data": 4}),
    ],
)
def test_weights_are_laid_out_once_and_are_gathered_only_if_nothing_else_fits(
    folder, served, groups, mesh, free, layout, monkeypatch, caplog
):
    if free:
        size = sum(x.nbytes for x in served.weights.values())
        monkeypatch.setattr(platform, "free_memory", lambda _: 2 * free * size)
    engine, programs, call = make_engine(served.engine.model, mesh=mesh), [], Program.__call__

    def noting(program, *arguments, **settings):
        if "count" in settings and not programs:
            programs.append((program.compile(*arguments, **settings).as_text(), arguments[0]))
        return call(program, *arguments, **settings)

    monkeypatch.setattr(Program, "__call__", noting)
    with Sampler(engine, engine.init(), batch_size=8, cache_tokens=4096) as sampler:
        found = sampler.generate(mixed_requests())
    assert tokens_of(found) == tokens_of(groups)
    served.assert_scored_alike(mixed_requests(), found)
    text, weights = programs[0]
    sizes = weights["slots.1.mlp.up_proj.weight"].sharding.mesh.shape
    assert {axis: size for axis, size in sizes.items() if size > 1} == layout
    gathers = [line for line in text.splitlines() if " all-gather(" in line and "while/body" in line]
    assert bool(gathers) == ("gathers the weights for every token" in caplog.text) == (free == 0.1)


def test_on_one_device_the_weights_are_the_states_own(folder):
    engine = make_engine(jengine.load_model(folder), optax.sgd(0.1))
    state = engine.init()
    before = {id(x) for x in jax.live_arrays()}
    with Sampler(engine, state):
        assert not [x for x in jax.live_arrays() if id(x) not in before and x.size > 2]
