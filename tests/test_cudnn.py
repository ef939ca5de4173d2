"""What is built on cuDNN's graphs, with a stand-in for them, against attention written out in full."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cudnn_stand_in
from jengine.batching.batch import Tokens
from jengine.batching.collate import collate
from jengine.batching.samples import Accepted, check_datums
from jengine.batching.shapes import Planner
from jengine.cards import CARDS
from jengine.cli.workloads import WORKLOADS
from jengine.doctor.portable import dense_attention
from jengine.errors import DatumError
from jengine.kernels import compare, cudnn_graph, noise
from jengine.kernels.attention import BLOCKWISE_GPU, CUDNN, CUDNN_LATENT, attention_on, choose_attention
from jengine.kernels.cases import KERNELS
from jengine.kernels.gate import Use
from jengine.kernels.spans import Spans
from jengine.model import AttentionSpec
from jengine.parallel.context import ContextSplit
from support import VOCAB, assert_matches, make_mesh, random_datums


@pytest.fixture
def calls(monkeypatch):
    return cudnn_stand_in.install(monkeypatch)


def both_passes(function):
    @jax.jit
    def run(inputs, cotangent, *fixed):
        out, pull_back = jax.vjp(lambda *inputs: function(*inputs, *fixed), *inputs)
        return dict(enumerate((out, *pull_back(cotangent))))

    return lambda *arguments: jax.device_get(run(*arguments))


def normal(tokens, *shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal((tokens, *shape), np.float32) for shape in shapes]


def micro_batches(lengths, packing):
    """The table of segments of each, and which keys each query sees."""
    planner = Planner(1, packing, 512, 8192, CUDNN.slot_counts)
    batch = collate(check_datums(random_datums(0, lengths), Accepted(VOCAB)), planner)
    for segments in batch.tokens.segments[: batch.microbatches, 0]:
        owner = np.arange(segments.size).repeat(segments.ravel())
        yield segments, np.tril(owner[:, None] == owner[None])


def test_one_program_runs_every_bucket_at_its_own_length(calls):
    *qkv, cotangent = normal(512, (2, 8), (1, 8), (1, 8), (2, 8))
    found = both_passes(lambda q, k, v, segments: CUDNN.without_packing().apply(q, k, v, segments, 0.5, 200))
    expected = both_passes(lambda q, k, v, visible: dense_attention(q, k, v, visible, 0.5))
    rows = []
    for segments, visible in micro_batches([3, 500, 129, 128, 256, 90, 7], packing=False):
        assert_matches(found(qkv, cotangent, segments), expected(qkv, cotangent, np.triu(visible, -199)))
        rows.append(segments[segments > 0].tolist())
    assert rows == [[512], [256] * 2, [128] * 4]
    assert {(call.queries[1], call.slots, call.window) for call in calls} == {
        (512, 1, 200),
        (256, 1, 200),
        (128, 1, None),
    }


@pytest.mark.parametrize(("packing", "size"), [(True, 1.0), (False, 1e-25)])
def test_sinks_get_their_gradient_through_cudnn_however_small_it_is(calls, packing, size):
    *qkv, cotangent = normal(512, (4, 8), (2, 8), (2, 8), (4, 8))
    inputs, cotangent = [*qkv, np.float32([-30, 1, 4, 200])], size * cotangent * (np.arange(512) % 3 > 0)[:, None, None]
    split, spec = ContextSplit(CUDNN, 1, "all_to_all"), AttentionSpec(4, 2, 8, 0.5, 40, sinks=True)

    def on_cudnn(q, k, v, sinks, segments):
        tokens = dataclasses.replace(Tokens.of_sample(np.zeros(512, int)), segments=segments)
        out, logsumexp = split.attend(q, k, v, tokens, spec, logsumexp=True)
        return out * jax.nn.sigmoid(logsumexp - sinks[None])[..., None]

    def written_out(q, k, v, sinks, visible):
        scores = jnp.where(visible[None], 0.5 * jnp.einsum("qhd,khd->hqk", q, k.repeat(2, axis=1)), -1e30)
        shares = jax.nn.softmax(jnp.concatenate([scores, jnp.broadcast_to(sinks[:, None, None], (4, 512, 1))], 2))
        return jnp.einsum("hqk,khd->qhd", shares[:, :, :-1], v.repeat(2, axis=1))

    *_, (segments, visible) = micro_batches([300, 100, 65, 7, 1], packing)
    found = both_passes(on_cudnn)(inputs, cotangent, segments)
    expected = both_passes(written_out)(inputs, cotangent, np.triu(visible, -39))
    assert_matches(*({n: x / (size if n else 1) for n, x in results.items()} for results in (found, expected)))
    assert any(call.backward for call in calls)


def test_the_backward_pass_takes_key_heads_in_turns_and_stays_within_the_declared_workspace(calls, monkeypatch):
    monkeypatch.setattr(cudnn_graph, "_WORKSPACE_LIMIT", 5_000_000)
    *qkv, cotangent = normal(512, (8, 8), (4, 8), (4, 8), (8, 8))
    [(segments, visible)] = micro_batches([200, 100, 65, 33, 7, 1], packing=True)
    found = both_passes(lambda *qkv: CUDNN.apply(*qkv, segments, 0.5))(qkv, cotangent)
    assert_matches(found, both_passes(lambda *qkv: dense_attention(*qkv, visible, 0.5))(qkv, cotangent))
    [backward] = [call for call in calls if call.backward]
    assert (backward.queries, backward.slots) == ((1, 512, 4, 8), 16)
    # The three gradients in float32, and a sum for each head.
    assert 16 * 512 * 4 * (3 * 8 + 1) * 4 <= CUDNN.workspace(512, 8 * 8, key_heads=4) <= 5_000_000


@pytest.mark.parametrize("budget", [None, 8192, 16384, 65536, 81920, 131072])
@pytest.mark.parametrize("kernel", [CUDNN, CUDNN.without_packing()], ids=["packed", "unpacked"])
def test_no_batch_needs_more_workspace_than_is_declared(calls, kernel, budget):
    """For Qwen3-8B's heads, with one sample that nearly fills a micro-batch among many short ones."""
    planner = Planner(1, kernel.packs, budget, 8192, kernel.slot_counts)
    longest = (budget or 8192) - 100
    assert planner.arrange([longest]).shape.slots == 1
    shape = planner.arrange([longest, *[50] * 300]).shape
    q, k = (jax.ShapeDtypeStruct((shape.tokens, heads, 128), jnp.bfloat16) for heads in (32, 8))
    segments = np.zeros((shape.rows, shape.slots), np.int32)
    jax.eval_shape(jax.grad(lambda q, k: kernel.apply(q, k, k, segments, 1.0).sum()), q, k)
    most = max(call.slots * np.prod(call.queries[:3]) * (3 * 128 + 1) * 4 for call in calls if call.backward)
    assert most <= kernel.workspace(shape.tokens, 32 * 128, key_heads=8) < 1.7 * 2**30


def test_one_program_attends_within_images_of_any_sizes(calls):
    """The classes of 601 patches are from 77 up, from 33 to 76, and the tiny. Some fill a class's table."""
    *qkv, cotangent = normal(601, (2, 6), (1, 6), (1, 6), (2, 6))
    found = both_passes(lambda q, k, v, spans: CUDNN.within_images(q, k, v, spans, 0.5))
    expected = both_passes(lambda q, k, v, visible: dense_attention(q, k, v, visible, 0.5))
    for images in ([601], [77] * 7, [33] * 18, [2] * 300, [1, 32, 300, 32, 76, 5, 33, 77], [32] * 18):
        sizes = np.array([*images, *[1] * (601 - sum(images))])
        ends, owner = np.cumsum(sizes), np.arange(len(sizes)).repeat(sizes)
        spans = Spans((ends - sizes)[owner], ends[owner] - 1)
        assert_matches(found(qkv, cotangent, spans), expected(qkv, cotangent, owner[:, None] == owner[None]))
    assert {(call.queries, call.slots) for call in calls} == {((1, 602, 2, 8), 8), ((8, 76, 2, 8), 3)}


def test_a_b200_gets_latent_attentions_values_without_their_padding(calls, caplog):
    def split(spec):
        return ContextSplit.choose(lambda width: attention_on(CARDS["b200"], width), [spec], make_mesh(), "auto")

    spec, tokens = AttentionSpec(1, 1, 192, 0.1, value_dim=128), Tokens.of_sample(np.zeros(64, int))
    *qkv, cotangent = normal(64, (1, 192), (1, 192), (1, 128), (1, 128))

    def attend(q, k, v):
        return split(spec).attend(q, k, jnp.pad(v, ((0, 0), (0, 0), (0, 64))), tokens, spec, logsumexp=False)[..., :128]

    expected = both_passes(lambda *qkv: dense_attention(*qkv, np.tri(64, dtype=bool), 0.1))(qkv, cotangent)
    assert_matches(both_passes(attend)(qkv, cotangent), expected)
    assert calls and not caplog.text
    assert Planner(1, True, 8192, 8192, split(spec).slot_counts).arrange([5000, *[100] * 64]).padded_lengths == [
        8192,
        128,
    ]
    assert split(AttentionSpec(1, 1, 192)).kernel is BLOCKWISE_GPU and "only with values of 128" in caplog.text


@pytest.mark.parametrize("name", ["cudnn-window", "cudnn-sinks", "cudnn-images"])
def test_a_check_passes_in_bfloat16_and_fails_if_cudnn_ignores_its_mask(calls, monkeypatch, name):
    trial = compare.Trial(Use(name, (2, 1, 64)), 512)
    expected = jax.jit(lambda pools: compare.on_twin(trial, pools))(noise.pools())

    def verdict():
        found = jax.jit(lambda pools: compare.differences(compare.on_kernel(trial, pools), expected))(noise.pools())
        return compare.judge(jax.device_get(found), KERNELS[name].tolerance)

    assert verdict().problem is None
    settings = cudnn_graph.Graph._settings
    monkeypatch.setattr(cudnn_graph.Graph, "_settings", lambda *x: settings(*x) | {"causal": True, "window": None})
    assert "differs" in verdict().problem


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
def test_a_plan_expects_the_kernel_that_the_card_gets(monkeypatch, card):
    planned = {
        (width, packing): attention_on(card, width, packing=packing)
        for width in (72, 100, 192, 256, 512)
        for packing in (True, False)
    }
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    device = types.SimpleNamespace(platform="gpu", **card._asdict())
    for (width, packing), kernel in planned.items():
        assert choose_attention(device, jnp.dtype("bfloat16"), width, packing=packing) == kernel
    assert planned[72, True].name == ("Hopper" if card.name in ("h100", "h200") else "cuDNN")
    assert (planned[192, True] is CUDNN_LATENT) == (card.name == "b200")


@pytest.mark.parametrize("slot_counts", [None, CUDNN.slot_counts], ids=["any length", "cudnn"])
def test_buckets_keep_a_chat_steps_padding_small_and_its_shape_the_same(slot_counts):
    planner, shapes = Planner(1, False, 8192, 8192, slot_counts), set()
    for seed in range(10):
        lengths = WORKLOADS["chat"].lengths(np.random.default_rng(seed)).tolist()
        arrangement = planner.arrange(lengths)
        assert len(arrangement.bins) * 8192 < 2 * sum(lengths)
        shapes.add(dataclasses.replace(arrangement.shape, capacity=0))
        # The shape of a whole step holds any part of it.
        assert planner.arrange(lengths[::3], like=arrangement.shape).shape == arrangement.shape
    assert len(shapes) == 1


def test_another_kernels_table_is_not_taken_for_buckets():
    shape = Planner(1, True, 64, 8192, None).arrange([40, 20]).shape
    with pytest.raises(DatumError, match="another attention kernel"):
        Planner(1, True, 64, 8192, CUDNN.slot_counts).check_shape(shape)
