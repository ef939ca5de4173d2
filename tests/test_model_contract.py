"""A model that brings its own statistics, auxiliary loss, buffer, Optax link and batch info needs no engine change."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jengine
from jengine import Statistic
from jengine.model import Architecture, AttentionSpec, Blueprint, LayerOutput, Part, buffer, parameter
from support import chat, datum, make_engine, write_rows


class Counter(nnx.Module):
    """Adds gain² a weighted token to the loss, and counts tokens."""

    def __init__(self):
        self.gain, self.seen = parameter(2, mean=3.0), buffer(value=7.0)

    def __call__(self, hidden, context):
        tokens, real = context.tokens, context.tokens.datum >= 0
        statistics = {
            "count": Statistic(real.sum()),
            "last": Statistic(jnp.where(real, tokens.positions, 0).max(), "max"),
        }
        return LayerOutput(hidden, {"penalty": tokens.weights.sum() * self.gain[0] ** 2}, statistics)


def count_tokens(updates, state, params, *, statistics, **_):
    return updates | {f"counter.{n}.seen": 0.001 * statistics["count"].value[n] for n in range(2)}, state


def counting(model):
    counters = [Part.under(f"counter.{n}", Blueprint.of(Counter())) for n in range(2)]
    architecture = dataclasses.replace(
        model.architecture,
        layers=[counters[0], *model.architecture.layers, counters[1]],
        links={"count": optax.GradientTransformationExtraArgs(lambda _: (), count_tokens)},
        post_batch_info=jax.tree_util.Partial(
            lambda found: jengine.BatchForwardInfo(
                {"counts": found["count"].value, "longest": found["last"].value[0] + 1}
            )
        ),
    )
    return dataclasses.replace(model, architecture=architecture)


@pytest.mark.parametrize(
    ("mesh", "recompute"),
    [
        ({}, "none"),
        pytest.param({"data": 2, "replica": 2}, "full", marks=pytest.mark.meshes),
        pytest.param({"pipeline": 3, "context": 2}, "selective", marks=pytest.mark.quick),
    ],
)
def test_statistics_fold_once_and_the_models_link_runs_once_a_step(tiny_folder, mesh, recompute):
    model = counting(jengine.load_model(tiny_folder, pretrained=False, dtype="bfloat16"))
    engine = make_engine(model, optax.adamw(0.1, weight_decay=0.5), mesh, microbatch_tokens=10, recompute=recompute)
    state, first = engine.forward_backward(engine.init(), [datum([1] * n) for n in (2, 10, 3, 9, 8, 7)])
    engine.forward(state, [datum([1] * 4)])
    state, second = engine.forward_backward(state, [datum([0, 0.5, 0])])
    gradients = engine.gradients(state)
    state, step = engine.optim_step(state)

    assert [x.info["counts"].tolist() for x in (first, second, step)] == [[39, 39], [3, 3], [42, 42]]
    assert [x.info["longest"] for x in (first, second, step)] == [10, 3, 10]
    assert [x.info["penalty"] for x in (first, second, step)] == pytest.approx([18, 18, 18])
    assert step.loss < 10
    np.testing.assert_allclose(gradients["counter.1.gain"], [6, 0], rtol=1e-6)
    assert "counter.0.seen" not in gradients
    assert engine.weights(state)["counter.0.seen"] == pytest.approx(7.042)

    before = engine.weights(state)
    state, step = engine.optim_step(engine.forward_backward(state, [datum([0, 0])])[0])
    assert step.skipped
    chex.assert_trees_all_equal(engine.weights(state), before)


def test_an_architecture_takes_its_records_fields_by_their_own_names(model):
    parts = [getattr(model.architecture, name) for name in ("embed", "layers", "head", "positional")]
    built = Architecture(*parts, vocab_size=7, attention_width=16, attention_heads=(4, 2))
    changed = dataclasses.replace(built, attention_width=32, attends_only=True)
    assert (changed.vocab_size, changed.sizes.vocab_size, changed.traits.attends_only) == (7, 7, True)
    assert changed.sizes.attention == [AttentionSpec(4, 2, 32)] * 2
    with pytest.raises(TypeError, match="no field 'link'"):
        dataclasses.replace(built, link={})


def test_a_large_models_state_keeps_its_tree_when_auxiliary_losses_need_room(model, monkeypatch):
    monkeypatch.setattr("jengine.engine.programs.RESERVED_WEIGHTS", 0)
    counters = counting(model).architecture
    small = dataclasses.replace(model, architecture=counters.replace(layers=counters.layers[::3]))
    engine = make_engine(small, optax.sgd(0.1), donate=False)
    start = engine.init()
    opened, _ = engine.forward_backward(start, [datum([1, 1])], denominator=8)
    np.testing.assert_allclose(engine.gradients(opened)["counter.1.gain"], [6, 0], rtol=1e-6)
    chex.assert_trees_all_equal_structs(start, opened)
    chex.assert_trees_all_equal_shapes(start, engine.discard_gradients(opened))
    assert not any(x.size for x in start.auxiliary.values())


def test_a_snapshot_scores_as_its_state_did_before_the_step(engine, state):
    datums, snapshot = [datum([1, 1, 1])], engine.snapshot(state)
    stepped, _ = engine.optim_step(engine.forward_backward(state, datums)[0])
    before = engine.forward(state, datums).loss
    assert engine.forward(stepped, datums, weights=snapshot).loss == before > engine.forward(stepped, datums).loss
    with pytest.raises(jengine.LifecycleError, match="what this engine's snapshot"):
        engine.forward(state, datums, weights=engine.weights(state))


def test_the_loop_hands_a_hook_the_models_losses_and_info(model, tmp_path, monkeypatch):
    monkeypatch.setattr("jengine.recipes.open_model.load_model", lambda *_, **__: counting(model))
    rows, infos = write_rows(tmp_path / "rows.jsonl", [chat("a", "b")]), []
    jengine.train({"model.name": "counting", "data.train": rows, "output_dir": tmp_path / "run"}, [infos.append])
    (info,) = infos
    assert isinstance(info, jengine.TrainStepInfo) and isinstance(info.data_info, jengine.DataBatchInfo)
    assert info.auxiliary_losses == {"penalty": pytest.approx(18)}
    assert info.total_loss == pytest.approx(info.loss + 18)
    assert info["counts"] == [info.step_consumed_tokens] * 2 == [22, 22]
