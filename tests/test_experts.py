"""The experts' kernels and their exchange between shards, against every expert run on every token."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jengine
from jengine.kernels.experts import Experts
from jengine.parallel.exchange import Transfer, wants_padding
from jengine.parallel.expert import ExpertSplit
from support import (
    assert_matches,
    every_expert,
)

TOKENS, EXPERTS, K = 96, 8, 2


def over_experts(function, shards):
    mesh = jengine.make_mesh(expert=shards, devices=jax.devices()[:shards])
    return jax.shard_map(function, mesh=mesh, in_specs=P("expert"), out_specs=P("expert"), check_vma=False)


def mix(shards, padded=False):
    split = ExpertSplit(shards, padded)
    return over_experts(lambda x, chosen, w, *both: split.apply(x, chosen, w, Experts(*both)), shards)


def with_gradients(function):
    def run(x, chosen, *weights):
        y, pull_back = jax.vjp(lambda x, *weights: function(x, chosen, *weights), x, *weights)
        return dict(enumerate((y, *pull_back(jnp.cos(jnp.arange(y.size)).reshape(y.shape).astype(y.dtype)))))

    return jax.jit(run)


@pytest.mark.quick
@pytest.mark.parametrize(("shards", "padded"), [(1, False), (4, False), (8, False), (4, True)])
def test_no_token_is_dropped_however_skewed_the_routing(shards, padded):
    rng = np.random.default_rng(0)
    x, weights, *experts = (
        rng.normal(size=shape).astype(np.float32)
        for shape in ((TOKENS, 6), (TOKENS, K), (EXPERTS, 10, 6), (EXPERTS, 6, 5))
    )
    run, reference = with_gradients(mix(shards, padded)), with_gradients(every_expert)
    # From even loads to every token on the same two experts, which takes several rounds.
    for skew in (0, 1, 3, 100):
        chosen = np.argsort(rng.gumbel(size=(TOKENS, EXPERTS)) + skew * rng.permutation(EXPERTS))[:, -K:]
        chosen[rng.random(TOKENS) < 0.1] = chosen[: 12 * (skew == 1)] = -1
        with jax.default_matmul_precision("highest"):
            found, expected = (jax.device_get(f(x, chosen, weights, *experts)) for f in (run, reference))
        assert_matches(found, expected)
        unused = np.setdiff1d(np.arange(EXPERTS), chosen)
        assert not found[3][unused].any() and not found[4][unused].any()
    assert len(unused) == EXPERTS - K


@pytest.mark.parametrize(("shards", "padded"), [(2, False), (2, True), (1, False)])
def test_a_transfer_writes_each_run_at_the_offset_that_its_sender_names(shards, padded):
    def trade(rows, into, *offsets):
        return Transfer(*offsets).write(rows, into, padded=padded)

    # By shard: input offsets, sizes sent, output offsets and sizes received, for two runs to each shard.
    offsets, expected = {
        1: ([[2, 0], [2, 1], [0, 3], [2, 1]], [12, 13, -1, 10, -1]),
        2: (
            [[0, 1, 1, 3, 0, 2, 3, 3], [1, 0, 2, 1, 2, 1, 0, 1], [0, 3, 0, 3, 1, 4, 2, 4], [1, 0, 2, 1, 2, 1, 0, 1]],
            [10, 14, 15, -1, 16, 11, 12, -1, 13, 17],
        ),
    }[shards]
    rows, into = 10.0 + jnp.arange(4 * shards)[:, None], jnp.full((5 * shards, 1), -1.0)
    assert jax.jit(over_experts(trade, shards))(rows, into, *jnp.array(offsets))[:, 0].tolist() == expected


@pytest.mark.parametrize(
    ("setting", "card", "sizes", "padded"),
    [
        ("", "NVIDIA H100 80GB HBM3", {"data": 4, "expert": 8}, False),
        ("", "NVIDIA A100-SXM4-80GB", {"expert": 4, "context": 2}, False),
        ("", "NVIDIA H100 80GB HBM3", {"expert": 16}, True),
        ("", "NVIDIA H100 80GB HBM3", {"expert": 2, "context": 8}, True),
        ("", "NVIDIA GeForce RTX 4090", {"expert": 2}, True),
        ("", "NVIDIA A100-PCIE-40GB", {"expert": 2}, True),
        ("", "NVIDIA L40S", {"expert": 2}, True),
        ("ragged", "NVIDIA GB200", {"expert": 64}, False),
        ("padded", "NVIDIA H200", {"expert": 8}, True),
    ],
)
def test_rows_travel_padded_unless_nvlink_joins_the_cards(monkeypatch, setting, card, sizes, padded):
    monkeypatch.setenv("JENGINE_EXPERT_EXCHANGE", setting)
    assert wants_padding(sizes, card) == padded


def test_the_exchange_follows_the_nodes_and_its_variable_and_a_wrong_value_is_refused(monkeypatch):
    mesh = jengine.make_mesh(expert=2)
    assert ExpertSplit.over(mesh) == ExpertSplit(2, padded=False)
    monkeypatch.setattr("jengine.parallel.mesh._node", lambda device: device.id)
    assert ExpertSplit.over(mesh) == ExpertSplit(2, padded=True)
    monkeypatch.setenv("JENGINE_EXPERT_EXCHANGE", "paded")
    with pytest.raises(jengine.ConfigError, match=r"JENGINE_EXPERT_EXCHANGE.*padded"):
        ExpertSplit.over(mesh)


def test_memory_follows_the_routed_tokens_and_not_tokens_times_experts():
    def temporary_bytes(experts):
        x, chosen = jax.ShapeDtypeStruct((16384, 256), jnp.float32), jax.ShapeDtypeStruct((16384, 4), jnp.int32)
        weights = (jax.ShapeDtypeStruct(x, jnp.float32) for x in ((16384, 4), (experts, 256, 256), (experts, 256, 128)))
        return with_gradients(mix(1)).lower(x, chosen, *weights).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(64) < 1.5 * temporary_bytes(8)
