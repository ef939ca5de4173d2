"""The gradient of a set of Datums does not depend on how it is computed."""

import chex
import jax
import numpy as np
import optax
import pytest

import jengine
from jengine.batching.shapes import Planner
from jengine.cli.workloads import WORKLOADS
from jengine.step import platform
from oracle import Oracle
from support import assert_matches, compilations, logprobs_by_datum, make_engine, random_datums

LENGTHS = [5, 1, 7, 64, 33, 2, 70, 65, 13, 13, 40, 21, 3, 50, 9, 17, 29, 1, 44]


@pytest.fixture(scope="module")
def datums():
    return random_datums(0, LENGTHS)


@pytest.fixture(scope="module")
def reference(model, datums):
    return Oracle(model, max(LENGTHS))(model.preset, datums)[:3]


@pytest.mark.parametrize(
    ("mesh", "settings"),
    [
        ({}, {"microbatch_tokens": 70, "recompute": "none"}),
        ({}, {"microbatch_tokens": 600, "packing": False, "recompute": "full"}),
        ({"data": 8}, {"microbatch_tokens": 71, "packing": False, "recompute": "none"}),
        pytest.param(
            {"data": 4, "replica": 2}, {"microbatch_tokens": 96, "recompute": "full"}, marks=pytest.mark.quick
        ),
        pytest.param({"replica": 8}, {"microbatch_tokens": 128}, marks=pytest.mark.meshes),
        ({"data": 3, "replica": 2}, {"microbatch_tokens": 80}),
    ],
    ids=str,
)
def test_every_layout_and_split_into_calls_matches_one_datum_at_a_time(model, datums, reference, mesh, settings):
    gradients, loss, outputs = reference
    engine = make_engine(model, mesh=mesh, **settings)
    state, rng = engine.init(), np.random.default_rng(0)
    for calls in (1, 2, 5, len(datums)):
        order = rng.permutation(len(datums))
        cuts = np.sort(rng.choice(np.arange(1, len(datums)), calls - 1, replace=False))
        found, loss_sum, weight_sum = {}, 0.0, 0.0
        for indices in np.split(order, cuts):
            state, result = engine.forward_backward(state, [datums[index] for index in indices])
            found |= {index: output["logprobs"] for index, output in zip(indices, result.outputs, strict=True)}
            loss_sum, weight_sum = loss_sum + float(result.loss_sum), weight_sum + float(result.weight_sum)
        assert_matches(engine.gradients(state), gradients)
        assert_matches(found, logprobs_by_datum(outputs))
        assert loss_sum / weight_sum == pytest.approx(loss, rel=1e-5)
        state = engine.discard_gradients(state)


@pytest.fixture
def with_tails(monkeypatch):
    """As on one GPU."""
    monkeypatch.setattr(platform, "default_sizes", lambda _: platform.Sizes(256, (128,), tail_from=144))


def test_short_microbatches_at_the_end_change_only_the_padding(model, datums, reference, with_tails):
    engine = make_engine(model, microbatch_tokens=144)
    batch = engine.collate(datums)
    assert (sum(LENGTHS), batch.microbatches, batch.short_microbatches) == (487, 5, 2)
    state, result = engine.forward_backward(engine.init(), batch)
    assert_matches(engine.gradients(state), reference[0])
    assert_matches(logprobs_by_datum(result.outputs), logprobs_by_datum(reference[2]))
    assert result.info["step_padding_tokens"] == 3 * 144 + 2 * 36 - 487

    # A call may have nothing but short micro-batches.
    state, rest = engine.discard_gradients(state), [*datums[:2], *datums[3:]]
    calls = [engine.collate(part, like=batch) for part in (rest, datums[2:3])]
    for call in calls:
        state, _ = engine.forward_backward(state, call)
    assert (calls[1].microbatches, calls[1].short_microbatches) == (1, 1)
    assert_matches(engine.gradients(state), reference[0])
    other = make_engine(model, mesh={"pipeline": 2})
    assert other.collate(datums, like=batch).short_microbatches is None
    with pytest.raises(jengine.DatumError, match="collated for one GPU"):
        other.forward(other._programs.abstract_state, batch)


def test_the_chat_workload_has_under_two_percent_of_padding_on_one_gpu():
    planner, rng = Planner(1, True, 8192, 8192, None, tail_from=8192), np.random.default_rng(0)
    real = run = 0
    for _ in range(100):
        lengths = WORKLOADS["chat"].lengths(rng)
        found = planner.arrange(lengths.tolist())
        sizes = [8192] * (len(found.bins) - found.short) + [2048] * found.short
        assert found.shape.tail and sorted(n for members in found.bins for n in members) == list(range(80))
        assert all(lengths[members].sum() <= size for members, size in zip(found.bins, sizes, strict=True))
        real, run = real + lengths.sum(), run + sum(sizes)
    assert real > 0.98 * run
    assert not planner.arrange([4096] * 16).shape.tail and not planner.arrange([4000, 4001] * 17).shape.tail


def test_skipping_unweighted_tokens_in_the_head_changes_no_gradient(model, datums, reference):
    engine = make_engine(model, mesh={"data": 2}, microbatch_tokens=300)
    state, result = engine.forward_backward(engine.init(), datums, outputs=False)
    assert_matches(engine.gradients(state), reference[0])
    assert result.loss == pytest.approx(reference[1], rel=1e-5)
    assert result.outputs == []


@pytest.mark.meshes
def test_bfloat16_stays_within_its_documented_tolerance(tiny_folder, datums, reference):
    model = jengine.load_model(tiny_folder, pretrained=False, dtype="bfloat16")
    found = []
    for mesh in ({}, {"data": 4, "replica": 2}):
        engine = make_engine(model, mesh=mesh)
        found.append(engine.gradients(engine.forward_backward(engine.init(), datums)[0]))
        assert_matches(found[-1], reference[0], 0.1)
    assert_matches(*found, 0.03)


def test_random_weights_are_the_same_on_any_mesh(tiny_folder, engine, state):
    spread = make_engine(jengine.load_model(tiny_folder, pretrained=False), mesh={"pipeline": 2, "data": 4})
    chex.assert_trees_all_equal(spread.weights(spread.init()), engine.weights(state))


def test_editing_a_packed_neighbour_leaves_a_sample_unchanged(engine, state):
    first, other = random_datums(1, [5, 1, 7]), random_datums(2, [5, 1, 7])
    before, after = (engine.forward(state, datums).outputs for datums in (first, [other[0], first[1], other[2]]))
    np.testing.assert_array_equal(before[1]["logprobs"], after[1]["logprobs"])
    before, after = (engine.forward(state, datums).outputs for datums in (first, [*other[:2], first[2]]))
    np.testing.assert_array_equal(before[2]["logprobs"], after[2]["logprobs"])


@pytest.mark.parametrize(
    "optimizer",
    [optax.adamw(1e-2, eps=1e-3), optax.lamb(1e-2, eps=1e-3), optax.adafactor(1e-2, min_dim_size_to_factor=16)],
    ids=["adamw", "lamb", "adafactor"],
)
@pytest.mark.meshes
def test_optimizers_that_look_at_whole_tensors_agree_across_meshes(model, datums, optimizer):
    weights = []
    for mesh in ({}, {"data": 4, "replica": 2}):
        engine = make_engine(model, optimizer, mesh, max_grad_norm=0.1)
        state = engine.init()
        for _ in range(3):
            state, _ = engine.optim_step(engine.forward_backward(state, datums)[0])
        weights.append(engine.weights(state))
    assert_matches(*weights)


@pytest.mark.meshes
def test_fifty_random_calls_compile_at_most_eight_programs(tiny_folder, tmp_path):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 2}
    model = jengine.load_model(tiny_folder, pretrained=False, vocab_size=8, hidden_size=8, intermediate_size=8, **sizes)
    engine = make_engine(model, optax.inject_hyperparams(optax.adamw)(1e-3), {"data": 8})
    state, rng = engine.init(), np.random.default_rng(0)
    jengine.save_checkpoint(tmp_path, engine, state)
    restored = jengine.load_checkpoint(tmp_path, engine)
    chex.clear_trace_counter()

    @chex.assert_max_traces(n=7)
    def loss(output, inputs):
        return jengine.cross_entropy(output, inputs)

    with compilations() as compiled:
        for call in range(50):
            lengths = rng.integers(1, rng.choice([10, 100, 600]), size=rng.integers(1, 60))
            state, result = engine.forward_backward(
                restored if call == 25 else state, random_datums(call, lengths, vocab=8), loss
            )
            for output, length in zip(result.outputs, lengths, strict=True):
                chex.assert_shape(output["logprobs"], (length,))
            state, _ = engine.optim_step(state, learning_rate=rng.random() * 1e-3)
    assert 2 <= len(compiled) <= 8, compiled
    chex.assert_trees_all_equal_shapes_and_dtypes(state, jax.device_get(engine.init()))
