"""Attention kernels against attention written out in full."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import cudnn_stand_in as stand_in
import jengine
from jengine import private_jax
from jengine.batching.batch import Tokens
from jengine.batching.collate import collate
from jengine.batching.samples import Accepted, check_datums
from jengine.batching.shapes import Planner
from jengine.doctor.portable import dense_attention
from jengine.kernels import attention, hopper
from jengine.kernels.attention import (
    BLOCKWISE_BESIDE_CUDNN,
    BLOCKWISE_CPU,
    BLOCKWISE_GPU,
    CUDNN,
    CUDNN_ON_HOPPER,
    HOPPER,
    HOPPER_WIDE,
    choose_attention,
)
from jengine.kernels.logprobs import target_logprobs
from jengine.kernels.matmul import linear
from jengine.kernels.spans import Spans
from jengine.model import AttentionSpec
from jengine.parallel.context import ContextSplit
from support import VOCAB, assert_matches, logprobs_by_datum, make_mesh, random_datums

# The last has Datums that lie across the rows of cuDNN's table, and all but the first have padding.
LENGTHS = [[512] * 4, [700, 1000], [1], [900, 700, 300, 65, 7, 1], [37] * 50, [600, 600, 600]]


def values_and_gradients(function, arguments, cotangent):
    def run(*arguments):
        out, pull_back = jax.vjp(function, *arguments)
        return out, *pull_back(cotangent.astype(out.dtype))

    # These arrays are large enough to repay LLVM's optimisations, which the other tests skip.
    run = jax.jit(run, compiler_options={"xla_backend_optimization_level": 3})
    return {index: np.asarray(x, np.float32) for index, x in enumerate(run(*arguments))}


def check_kernel(kernel, lengths, dtype, tolerance, window=None):
    batch = collate(
        check_datums(random_datums(0, lengths), Accepted(VOCAB)), Planner(1, True, 2048, 8192, kernel.slot_counts)
    )
    owner, segments = batch.tokens.datum[0, 0], batch.tokens.segments[0, 0]
    rng, real = np.random.default_rng(0), (owner >= 0)[:, None, None]
    q, k, v, cotangent = (jnp.asarray(rng.normal(size=(2048, heads, 64)), dtype) for heads in (4, 2, 2, 4))
    visible = np.triu(np.tril(owner[:, None] == owner[None, :]), 1 - min(window or 2048, 2048))
    # Multiplying keeps any NaN that a kernel leaves in the padding.
    found = values_and_gradients(lambda *qkv: kernel.apply(*qkv, segments, 0.125, window) * real, (q, k, v), cotangent)
    expected = values_and_gradients(lambda *qkv: dense_attention(*qkv, visible, 0.125) * real, (q, k, v), cotangent)
    assert_matches(found, expected, tolerance)


@pytest.fixture
def cudnn_stand_in(monkeypatch):
    return stand_in.install(monkeypatch)


@pytest.mark.parametrize("lengths", LENGTHS[2:5], ids=len)
def test_blockwise_attention_matches_the_reference(lengths):
    check_kernel(BLOCKWISE_CPU, lengths, jnp.float32, 1e-5)


@pytest.mark.parametrize(("window", "passed"), [(1, 1), (100, 100), (2**40, None)])
def test_a_window_hides_older_keys_and_reaches_cudnn_only_if_it_can_matter(cudnn_stand_in, caplog, window, passed):
    check_kernel(CUDNN, LENGTHS[3], jnp.float32, 1e-5, window)
    assert {call.window for call in cudnn_stand_in} == {passed} and not caplog.text


@pytest.mark.parametrize("strategy", ["all_to_all", "all_gather"])
def test_a_window_reaches_across_context_shards(strategy):
    split, segments = ContextSplit(BLOCKWISE_CPU, 2, strategy), jnp.array([[50, 14]])
    q, k, v = np.random.default_rng(0).normal(size=(3, 64, 2, 8)).astype(np.float32)

    tokens = dataclasses.replace(Tokens.of_sample(np.zeros(64, int)), segments=segments)

    def attend(*qkv):
        return split.whole(split.attend(*map(split.own, qkv), tokens, AttentionSpec(2, 2, 8, 0.5, 10), logsumexp=False))

    owner = np.arange(64) >= 50
    visible = np.triu(np.tril(owner[:, None] == owner[None, :]), -9)
    found = jax.jit(jax.shard_map(attend, mesh=make_mesh(context=2), in_specs=P(), out_specs=P(), check_vma=False))
    assert_matches({0: np.asarray(found(q, k, v))}, {0: dense_attention(q, k, v, visible, 0.5)})


def test_a_token_that_sees_only_itself_gives_its_query_and_key_no_gradient():
    q, k, v, cotangent = jnp.asarray(np.random.default_rng(0).normal(size=(4, 8, 2, 64)), jnp.float32)
    segments = jnp.ones((1, 8), int)
    found = values_and_gradients(lambda *qkv: BLOCKWISE_CPU.apply(*qkv, segments, 0.125), (q, k, v), cotangent)
    assert not found[1].any() and not found[2].any()
    assert_matches({0: found[0], 3: found[3]}, {0: v, 3: cotangent})


def test_scores_in_the_thousands_cost_no_accuracy():
    """As in Granite's first layer. Whole numbers keep the scores themselves exact."""
    q, k, v, cotangent = np.random.default_rng(0).integers(-2, 3, size=(4, 150, 2, 64)).astype(np.float32)
    q[:, :, 0], k[:, :, 0] = 1024, 32
    visible, segments = np.tri(150, dtype=bool), jnp.array([[150]])
    found = values_and_gradients(lambda *qkv: BLOCKWISE_CPU.apply(*qkv, segments, 0.125), (q, k, v), cotangent)
    expected = values_and_gradients(lambda *qkv: dense_attention(*qkv, visible, 0.125), (q, k, v), cotangent)
    assert_matches(found, expected)


def check_spans(kernel, dtype, tolerance):
    """Two distant runs of queries against every key, as under context parallelism."""
    rng, owner = np.random.default_rng(0), np.repeat(np.arange(4), [130, 500, 1, 393])
    queries = np.r_[100:250, 700:1000]
    spans = Spans(jnp.asarray(np.searchsorted(owner, owner[queries])), jnp.asarray(queries))
    sizes = (450, 4), (1024, 2), (1024, 2), (450, 4)
    q, k, v, cotangent = (jnp.asarray(rng.normal(size=(*size, 64)), dtype) for size in sizes)
    visible = np.tril(owner[:, None] == owner[None, :])[queries]
    found = values_and_gradients(lambda *qkv: kernel.over_spans(*qkv, spans, 0.125), (q, k, v), cotangent)
    expected = values_and_gradients(lambda *qkv: dense_attention(*qkv, visible, 0.125), (q, k, v), cotangent)
    assert_matches(found, expected, tolerance)


def test_blockwise_attention_takes_fewer_queries_than_keys():
    check_spans(BLOCKWISE_CPU, jnp.float32, 1e-5)


@pytest.mark.parametrize("lengths", LENGTHS, ids=len)
def test_the_offsets_given_to_cudnn_describe_the_datums(cudnn_stand_in, lengths):
    check_kernel(CUDNN, lengths, jnp.float32, 1e-5)


def test_linear_gives_a_float32_weight_gradient_that_was_never_rounded():
    rng = np.random.default_rng(0)
    x, weight, cotangent = (
        jnp.asarray(rng.normal(size=size), jnp.bfloat16) for size in ((512, 64), (96, 64), (512, 96))
    )
    found = values_and_gradients(linear, (x, weight.astype(jnp.float32)), cotangent)
    x, weight, cotangent = (np.asarray(array, np.float64) for array in (x, weight, cotangent))
    assert_matches(found, {0: x @ weight.T, 1: cotangent @ weight, 2: cotangent.T @ x}, 2**-7)
    assert_matches({2: found[2]}, {2: cotangent.T @ x})


def test_target_logprobs_match_optax():
    rng = np.random.default_rng(0)
    logits, targets = jnp.asarray(rng.normal(size=(64, 999)) * 5, jnp.float32), rng.integers(999, size=64)
    cotangent = jnp.asarray(rng.normal(size=64))
    expected = values_and_gradients(
        lambda x: -optax.softmax_cross_entropy_with_integer_labels(x, targets), (logits,), cotangent
    )
    assert_matches(values_and_gradients(lambda x: target_logprobs(x, targets), (logits,), cotangent), expected)


def run_engine(folder, dtype, device, sizes, **settings):
    model = jengine.load_model(folder, pretrained=False, dtype=dtype, **sizes)
    engine = jengine.Engine(model, mesh=jengine.make_mesh(devices=[device]), microbatch_tokens=2048, **settings)
    state, result = engine.forward_backward(engine.init(), random_datums(0, [600, 600, 600, 900, 300, 65, 7, 1]))
    return engine.gradients(state), logprobs_by_datum(result.outputs)


def test_a_step_laid_out_for_cudnn_matches_the_portable_one(tiny_folder, cudnn_stand_in, monkeypatch):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    case = tiny_folder, "float32", jax.devices()[0], sizes
    expected = run_engine(*case)
    monkeypatch.setattr("jengine.step.step.choose_attention", lambda *_, **__: CUDNN)
    for packing in (True, False):
        for found, reference in zip(run_engine(*case, packing=packing), expected, strict=True):
            assert_matches(found, reference)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({}, None),
        ({"capability": "8.0", "packing": False}, None),
        ({"capability": "8.0"}, None),
        ({"capability": "8.9", "cudnn": (9, 18, 0)}, "not 9.18.0; packing=False runs on cuDNN"),
        ({"capability": "12.0", "cudnn": (9, 10, 2)}, "needs cuDNN 9.18.1"),
        ({"capability": "10.0", "cudnn": (9, 10, 2)}, None),
        ({"capability": "8.0", "width": 192}, "head size"),
        ({"capability": "7.5", "packing": False}, "from Ampere on"),
        ({"dtype": "float32"}, "needs bfloat16"),
        ({"width": 100}, "head size"),
        ({"version": (0, 10, 2)}, "needs JAX 0.11.2"),
    ],
)
def test_a_gpu_gets_cudnn_or_is_told_why_not(monkeypatch, caplog, change, reason):
    case = {"capability": "9.0", "packing": True, "dtype": "bfloat16", "width": 128, "version": (0, 11, 2)} | change
    monkeypatch.setattr(attention.jax, "__version_info__", case["version"])
    monkeypatch.setattr(private_jax, "cudnn_version", lambda: case.get("cudnn", (9, 18, 1)))
    device = types.SimpleNamespace(platform="gpu", compute_capability=case["capability"], device_kind="a card")
    chosen = choose_attention(device, jnp.dtype(case["dtype"]), case["width"], packing=case["packing"])
    slow = BLOCKWISE_BESIDE_CUDNN if reason == "head size" else BLOCKWISE_GPU
    assert chosen == (slow if reason else CUDNN if case["packing"] else CUDNN.without_packing())
    assert reason in caplog.text if reason else not caplog.text


@pytest.mark.parametrize(
    ("switch", "kind", "width", "expected"),
    [
        ("", "H100 80GB HBM3", 128, HOPPER),
        ("0", "H100 80GB HBM3", 128, CUDNN),
        ("1", "GH200 480GB", 72, HOPPER),
        ("1", "H100 PCIe", 192, CUDNN_ON_HOPPER),
        ("1", "H100 PCIe", 512, HOPPER_WIDE),
        ("1", "H100 PCIe", 520, BLOCKWISE_GPU),
        ("1", "B200", 128, CUDNN),
    ],
)
def test_the_hopper_kernel_is_chosen_where_it_runs_unless_switched_off(monkeypatch, switch, kind, width, expected):
    monkeypatch.setattr(attention.jax, "__version_info__", (0, 11, 2))
    monkeypatch.setenv("JENGINE_HOPPER_KERNELS", switch)
    device = types.SimpleNamespace(platform="gpu", compute_capability="9.0", device_kind=f"NVIDIA {kind}")
    with hopper.switched(hopper.read_switch()):
        assert choose_attention(device, jnp.dtype("bfloat16"), width, packing=True) is expected
    monkeypatch.setenv("JENGINE_HOPPER_KERNELS", "yes")
    with pytest.raises(jengine.ConfigError, match="JENGINE_HOPPER_KERNELS: 'yes' is not supported"):
        hopper.read_switch()
