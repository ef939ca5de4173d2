"""Schedules, the cut into stages and the context split, without devices."""

import itertools

import numpy as np
import pytest

import jengine
from jengine.kernels.attention import BLOCKWISE_CPU
from jengine.model import AttentionSpec
from jengine.parallel.context import ContextSplit, HeadShare
from jengine.parallel.schedule import IDLE, forward_only, one_forward_one_backward
from jengine.parallel.stages import balance, fill_slots, head_cost
from support import make_engine, make_mesh

pytestmark = pytest.mark.quick
SIZES = list(itertools.product([1, 2, 3, 5, 16], [1, 2, 3, 4], [1, 2, 3]))


def simulate(schedule, microbatches, positions):
    """Run a table as the executor does, on labels. Returns the micro-batches scored, and those taken back."""
    stages = schedule.forward.shape[1]
    hidden, d_hidden, kept, scored, finished = [None] * stages, [None] * stages, {}, [], []
    for tick in range(schedule.lengths[microbatches]):
        for stage in range(stages):
            number, position, place = schedule.forward[tick, stage]
            if IDLE != number < microbatches:
                assert position % stages == stage
                assert position == 0 or hidden[stage] == (number, position)
                hidden[stage] = number, position + 1
                if (schedule.backward[..., 0] != IDLE).any():
                    assert (stage, place) not in kept and place < schedule.depth
                    kept[stage, place] = number, position
                if position == positions - 1:
                    scored.append(number)
                    d_hidden[stage] = number, position
            number, position, place = schedule.backward[tick, stage]
            if IDLE != number < microbatches:
                assert d_hidden[stage] == kept.pop((stage, place)) == (number, position)
                d_hidden[stage] = number, position - 1
                finished += [number] * int(position == 0)
        hidden, d_hidden = [hidden[-1], *hidden[:-1]], [*d_hidden[1:], d_hidden[0]]
    assert not kept
    return scored, finished


def test_every_pass_finds_its_input_and_its_activations_for_any_count_up_to_the_tables():
    for capacity, stages, chunks in SIZES:
        both, ahead = one_forward_one_backward(capacity, stages, chunks), forward_only(capacity, stages, chunks)
        for count in range(capacity + 1):
            assert simulate(both, count, stages * chunks) == ([*range(count)], [*range(count)])
            assert simulate(ahead, count, stages * chunks) == ([*range(count)], [])


def test_1f1b_on_two_stages_is_the_table_worked_out_by_hand():
    schedule = one_forward_one_backward(3, 2)
    assert schedule.forward[..., 0].T.tolist() == [[0, 1, 2, IDLE, IDLE], [IDLE, 0, 1, 2, IDLE]]
    assert schedule.backward[..., 0].T.tolist() == [[IDLE, IDLE, 0, 1, 2], [IDLE, 0, 1, 2, IDLE]]


@pytest.mark.parametrize(("stages", "chunks", "depth"), [(1, 1, 1), (2, 1, 3), (4, 1, 7), (4, 2, 11), (8, 3, 31)])
def test_kept_activations_depend_on_the_stages_and_not_on_the_micro_batches(stages, chunks, depth):
    assert [one_forward_one_backward(count, stages, chunks).depth for count in (64, 256)] == [depth, depth]


@pytest.mark.parametrize(("count", "stages", "chunks"), [(8, 1, 1), (8, 4, 1), (32, 8, 1), (8, 4, 2), (16, 4, 4)])
def test_the_bubble_of_even_stages_is_the_textbooks(count, stages, chunks):
    bubble = one_forward_one_backward(count, stages, chunks).bubble([1] * stages * chunks)
    assert bubble == pytest.approx((stages - 1) / (count * chunks + stages - 1))


@pytest.mark.parametrize(
    ("layers", "positions", "head", "counts"),
    [
        (30, 4, 0, [8, 8, 7, 7]),
        (30, 4, 8, [10, 9, 9, 2]),
        (32, 2, 2.4, [17, 15]),
        (4, 4, 0.5, [1, 1, 1, 1]),
        (4, 3, 9, [2, 2, 0]),
        (7, 1, 9, [7]),
    ],
)
def test_the_head_counts_when_layers_are_dealt(layers, positions, head, counts):
    assert balance(layers, positions, head) == counts


def test_smollm2s_head_costs_eight_of_its_layers(tiny_folder):
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49152, "num_hidden_layers": 30}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}
    model = jengine.load_model(tiny_folder, pretrained=False, **sizes, **heads)
    assert head_cost(model.architecture) == pytest.approx(49152 / (2 * 576 + 2 * 192 + 3 * 1536))


def test_a_slot_holds_one_kind_of_layer():
    layers = [jengine.model.Part(kind, {}) for kind in "ddmmmm"]
    assert fill_slots(layers, [3, 3]) == [[0, None], [1, None], [2, 3], [None, 4], [None, 5]]


def test_stages_whose_patterns_are_out_of_step_share_slots():
    """Following the first stage would take seven."""
    layers = [jengine.model.Part(kind, {}) for kind in "abcd" + "dabc"]
    assert fill_slots(layers, [4, 4]) == [[None, 4], [0, 5], [1, 6], [2, 7], [3, None]]


@pytest.mark.parametrize(
    ("mesh", "settings", "message"),
    [
        ({"pipeline": 4, "data": 2}, {}, r"4 stages are more than the model's 2 layer.*\[1, 2\]"),
        ({"pipeline": 2}, {"pipeline_chunks": 2}, r"pipeline_chunks: 2 stages of 2 chunks.*\[1\]"),
        ({"pipeline": 2}, {"pipeline_chunks": 0}, "pipeline_chunks: expected a positive integer"),
        ({"context": 2}, {"context_strategy": "ring"}, "context_strategy: 'ring'.*all_gather, all_to_all, auto"),
    ],
)
def test_a_layout_that_cannot_be_built_is_refused_with_the_choices(model, mesh, settings, message):
    with pytest.raises(jengine.ConfigError, match=message):
        make_engine(model, mesh=mesh, **settings)


@pytest.mark.parametrize(
    ("heads", "shards", "queries", "strategy"),
    [
        ((32, 8), 8, 4, "all_to_all"),
        ((32, 4), 8, 4, "all_to_all"),
        ((9, 3), 3, 3, "all_to_all"),
        ((9, 3), 2, 5, "all_gather"),
        ((9, 3), 4, 3, "all_gather"),
        ((4, 2), 8, 1, "all_gather"),
    ],
)
def test_all_to_all_is_the_default_where_it_pads_no_head(heads, shards, queries, strategy):
    assert HeadShare.of(*heads, shards).queries == queries
    assert (
        ContextSplit.choose(
            lambda _: BLOCKWISE_CPU, [AttentionSpec(*heads, 8)], make_mesh(context=shards), "auto"
        ).strategy
        == strategy
    )


@pytest.mark.parametrize(("lengths", "spread"), [([131072], 1.0), ([65536, *[1024] * 64], 1.03), ([88], 1.0)])
def test_all_gather_gives_every_shard_the_same_attention_work(lengths, spread):
    keys_seen = np.concatenate([np.arange(1, n + 1) for n in lengths])
    pieces = ContextSplit(BLOCKWISE_CPU, 4, "all_gather").pieces(len(keys_seen))
    assert (np.diff(pieces) > 0).all() and sorted(pieces.flat) == [*range(pieces.size)]
    work = keys_seen.reshape(pieces.size, -1)[pieces].sum(axis=(1, 2))
    assert work.max() <= spread * work.mean()
