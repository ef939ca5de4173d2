"""Checking and packing Datums."""

import jax.numpy as jnp
import numpy as np
import pytest

import jengine
from jengine import Datum, Layout
from jengine.batching.collate import collate
from jengine.batching.packing import pack
from jengine.batching.samples import Accepted, check_datums
from jengine.batching.shapes import Planner
from jengine.kernels.attention import CUDNN
from support import VOCAB, datum, make_engine, random_datums


def sample(ids=(1, 2), layouts=None, pads=None, **inputs):
    return Datum({"input_ids": ids}, {"target_tokens": [2, 3], "weights": [1, 1]} | inputs, layouts, pads)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (sample([1, VOCAB]), "input_ids at position 1: expected an id from 0 to 262.*got 263"),
        (sample([-1, 1]), "input_ids at position 0.*got -1"),
        (sample([1, 2**32 + 1]), "input_ids at position 1.*got 4294967297"),
        (sample([1, 2**70]), "input_ids: expected a rectangular array"),
        (sample([1.0, 2.0]), "input_ids: expected integers"),
        (sample([[1, 2]]), r"input_ids: .*got shape \(1, 2\)"),
        (sample([]), "input_ids: .*at least one"),
        (sample(5), r"input_ids: .*got shape \(\)"),
        (sample("text"), "input_ids: expected a rectangular array"),
        (sample([[1], [2, 3]]), "input_ids: expected a rectangular array"),
        (sample(target_tokens=[2, VOCAB], weights=[1, 0]), "target_tokens at position 1.*got 263"),
        (sample(target_tokens=[-100, 3]), "target_tokens at position 0: expected a weight of 0.*got -100"),
        (sample(target_tokens=[2.5, 3]), "target_tokens: expected integers"),
        (sample(target_tokens=[2]), r"target_tokens: expected length 2.*got shape \(1,\)"),
        (sample(weights=[1, 1, 1]), r"weights: expected length 2.*got shape \(3,\)"),
        (sample(weights=1.0), "weights: expected length 2"),
        (sample(weights=[[1], [1]]), "weights: expected one number a token"),
        (sample(weights=[1, -0.5]), "weights at position 1.*got -0.5"),
        (sample(weights=[np.nan, 1]), "weights at position 0.*got nan"),
        (sample(weights=[np.inf, 1]), "weights at position 0.*got inf"),
        (sample(weights=[1e39, 1]), "weights at position 0.*fits float32"),
        (sample(pads={"weights": 1}), "weights: expected the pad value 0"),
        (sample(pads={"target_tokens": 0.5}), "target_tokens: expected a pad value that fits int32"),
        (sample(pads={"target_tokens": -100}), "target_tokens: expected.*pad value 0, like Datum 0"),
        (sample(layouts={"wieghts": Layout.PER_TOKEN}), "did you mean 'weights'"),
        (sample(layouts={"weights": "per_token"}), "weights: expected a jengine.Layout"),
        (sample(layouts={"weights": Layout.PER_DATUM}), "weights: expected the layout PER_TOKEN"),
        (sample(extra=[1, 2, 3]), "extra: expected length 2.*or one value"),
        (sample(extra=1, pads={"extra": 0}), "extra: only a per-token input takes a pad value"),
        (sample(extra=1), "loss_fn_inputs: expected.*like Datum 0.*extra"),
        (Datum({"input_ids": [1]}, {"target_tokens": [1]}), "'weights' is missing"),
        (Datum({"tokens": [1]}, {"weights": [1]}), "'input_ids' is missing"),
        (Datum({"input_ids": [1], "pixel_values": [1]}, {"weights": [1]}), "'pixel_values'"),
        (Datum({"input_ids": [1, 2], "attention_mask": [1, 0]}, {"weights": [1, 1]}), "attention_mask at position 1"),
        (Datum([1, 2], {"weights": [1]}), "model_inputs: expected a dict"),
        (datum([1] * 161), "input_ids: expected at most 160 tokens.*microbatch_tokens.*got 161"),
        ({"input_ids": [1]}, "expected a jengine.Datum, got dict"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_datum_is_named_with_its_field_and_what_was_expected(engine, bad, message):
    with pytest.raises(jengine.DatumError, match=f"^Datum 1: .*{message}"):
        engine.collate([sample(), bad])


@pytest.mark.parametrize(
    ("first", "second", "layout", "message"),
    [
        ([1.0, 2.0], [1, 2], Layout.PER_TOKEN, "float32.*int32"),
        (np.ones((2, 3)), np.ones((2, 4)), Layout.PER_TOKEN, r"\(3,\).*\(4,\)"),
        ([1, 2], [1, 3], Layout.REPLICATED, "same replicated value"),
    ],
)
def test_datums_of_a_call_must_agree(engine, first, second, layout, message):
    with pytest.raises(jengine.DatumError, match=f"Datum 1: x: .*{message}"):
        engine.collate([sample(x=x, layouts={"x": layout}) for x in (first, second)])


@pytest.mark.parametrize("data", [[], sample(), None, "text"], ids=["empty", "datum", "none", "text"])
def test_a_call_needs_a_list_of_datums(engine, state, data):
    with pytest.raises(jengine.DatumError, match="expected .* Datum"):
        engine.forward(state, data)


def test_from_tokens_shifts_and_takes_a_weight_for_each_token_or_each_target():
    for weights in ([9, 0, 2], np.array([0, 2]), jnp.array([0, 2])):
        made = Datum.from_tokens(jnp.array([4, 5, 6]), weights)
        assert made.model_inputs["input_ids"].tolist() == [4, 5]
        assert {name: x.tolist() for name, x in made.loss_fn_inputs.items()} == {
            "target_tokens": [5, 6],
            "weights": [0, 2],
        }
    with pytest.raises(jengine.DatumError, match="weights: expected 3 values"):
        Datum.from_tokens([4, 5, 6], [1])
    with pytest.raises(jengine.DatumError, match="at least 2"):
        Datum.from_tokens([4])


def test_padding_takes_the_pad_value_and_positions_restart(engine):
    batch = engine.collate([datum([1] * n, pads={"x": -1}, x=[n] * n) for n in (2, 1, 3)])
    assert batch.tokens.positions[0, 0, :7].tolist() == [0, 1, 2, 0, 1, 0, 0]
    assert batch.token_inputs["x"][0, 0, :7].tolist() == [3, 3, 3, 2, 2, 1, -1]
    assert batch.tokens.weights.sum() == 6


def test_a_one_token_datum_takes_its_layout_from_the_others_or_from_its_declaration(engine):
    batch = engine.collate([datum([1], reward=[5.0]), datum([1, 1], reward=[7.0])])
    assert batch.token_inputs["reward"][0, 0, :3].tolist() == [7, 7, 5]
    batch = engine.collate([datum([1], {"x": Layout.REPLICATED}, x=[5.0])])
    assert batch.replicated_inputs["x"].tolist() == [5]


def test_like_gives_the_same_shapes_or_says_why_not(engine):
    like = engine.collate(random_datums(0, [100] * 20))
    assert engine.collate(random_datums(0, [3]), like).tokens.input_ids.shape == like.tokens.input_ids.shape
    with pytest.raises(jengine.DatumError, match="need 30 micro-batches.*holds 25"):
        engine.collate(random_datums(0, [100] * 30), like)
    with pytest.raises(jengine.DatumError, match="as in `like`"):
        engine.collate([datum([1], extra=1.0)], like)


def test_the_shapes_of_all_datums_together_hold_each_batch(model):
    engine, long, many = make_engine(model), random_datums(0, [300]), random_datums(0, [200] * 40)
    like = engine.collate(long + many)
    assert {engine.collate(datums, like).tokens.datum.shape for datums in (long, many)} == {(64, 1, 512)}


def test_a_list_that_is_added_to_a_datum_later_is_taken(engine):
    (one := sample()).loss_fn_inputs["advantages"] = [0.5, 2]
    assert engine.collate([one]).token_inputs["advantages"][0, 0, :2].tolist() == [0.5, 2]


def test_numpy_integers_serve_as_a_size_and_a_seed(model):
    engine = make_engine(model, microbatch_tokens=np.int64(64))
    assert engine.collate([sample()]).tokens.datum.shape[-1] == 64 and engine.init(np.int64(1)).step == 0


def test_shards_get_even_loads():
    lengths = [8, 7, 6, 5, 4, 3, 2, 1]
    bins = pack(lengths, tokens=100, max_datums=100, shards=4)
    assert [sum(lengths[index] for index in members) for members in bins] == [9, 9, 9, 9]


def test_a_tight_fit_is_found_where_even_loads_would_overflow():
    assert len(pack([3, 3, 2, 2, 2], tokens=6, max_datums=6, shards=1)) == 2


@pytest.mark.parametrize("slot_counts", [None, CUDNN.slot_counts])
@pytest.mark.parametrize("packing", [True, False])
def test_any_lengths_give_segments_that_keep_the_kernels_contract(slot_counts, packing):
    rng = np.random.default_rng(0)
    for _ in range(40):
        budget, shards = rng.choice([None, 3000, 4096, 8192]), int(rng.choice([1, 3, 8]))
        lengths = np.clip(rng.lognormal(rng.uniform(1, 7), rng.uniform(0, 2), rng.integers(1, 200)), 1, 3000).astype(
            int
        )
        batch = collate(
            check_datums(random_datums(0, lengths), Accepted(VOCAB)),
            Planner(shards, packing, budget, 2048, slot_counts),
        )
        tokens, (rows, slots) = batch.tokens.datum.shape[-1], batch.tokens.segments.shape[2:]
        assert tokens <= (budget or 4096) and (slot_counts is None or slots in slot_counts)
        assert np.bincount(batch.tokens.datum[: batch.microbatches].ravel() + 1)[1:].tolist() == lengths.tolist()
        for cell in np.ndindex(batch.microbatches, shards):
            sizes, owner = batch.tokens.segments[cell].ravel(), batch.tokens.datum[cell]
            assert sizes.sum() == tokens and sizes.max() <= tokens // rows and (np.diff(sizes) <= 0).all()
            start_of_segment = np.repeat(np.cumsum(sizes) - sizes, sizes)
            assert (np.arange(tokens) - start_of_segment == batch.tokens.positions[cell])[owner >= 0].all()
            assert (owner == owner[start_of_segment])[owner >= 0].all()


@pytest.mark.parametrize(
    ("budget", "packing", "tokens", "rows"), [(3000, False, 3000, 4), (6250, True, 6250, 1), (1001, True, 1002, 1)]
)
def test_a_row_for_cudnn_has_an_even_length(budget, packing, tokens, rows):
    shape = Planner(1, packing, budget, 8192, CUDNN.slot_counts).arrange([100] * 400).shape
    assert (shape.tokens, shape.rows) == (tokens, rows)


def test_full_rows_take_plain_causal_attention_and_mixed_lengths_are_packed_tightly():
    planner = Planner(1, True, 16384, 8192, CUDNN.slot_counts)
    shape = planner.arrange([4096] * 16).shape
    assert (shape.tokens, shape.rows, shape.slots) == (16384, 4, 1)
    assert len(planner.arrange([2049] * 70).bins) == 10
