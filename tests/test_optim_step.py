"""The Optax chain: normalise, clip, optimize, and skip a bad step whole."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jengine
from jengine import SkipReason
from jengine.optim.scheduled import with_scheduled_overrides
from support import assert_matches, datum, make_engine, random_datums

DATUMS = random_datums(0, [20, 7, 31])


def norm(tensors):
    return np.sqrt(sum(np.square(x, dtype=np.float64).sum() for x in tensors.values()))


def take_step(engine, state, **overrides):
    """The new state, the result, the gradient, and how far each weight fell."""
    before = engine.weights(state)
    state, _ = engine.forward_backward(state, DATUMS)
    gradients = engine.gradients(state)
    state, step = engine.optim_step(state, **overrides)
    return state, step, gradients, {name: before[name] - x for name, x in engine.weights(state).items()}


def scaled(tensors, factor):
    return {name: x * factor for name, x in tensors.items()}


@pytest.mark.parametrize("limit", [0.5, 1000.0])
def test_the_norm_spans_every_shard_and_clips_by_one_factor(model, limit):
    engine = make_engine(model, optax.sgd(10.0), {"data": 4, "replica": 2}, max_grad_norm=limit)
    _, step, gradients, fall = take_step(engine, engine.init())
    assert 0.5 < norm(gradients) < 1000
    assert step.grad_norm == pytest.approx(norm(gradients), rel=1e-5)
    assert_matches(fall, scaled(gradients, 10 * min(1, limit / norm(gradients))))
    assert step.learning_rate is None


def test_an_override_holds_for_one_step(engine, state):
    for overrides, rate in (({"learning_rate": 2}, 2), ({}, 0.1), ({"learning_rate": jnp.float32(0.5)}, 0.5)):
        state, step, gradients, fall = take_step(engine, state, **overrides)
        assert step.learning_rate == pytest.approx(rate)
        assert_matches(fall, scaled(gradients, rate), 1e-3)  # The fall is a difference of float32 weights.


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"learning_rat": 1.0}, "did you mean 'learning_rate'"),
        ({"learning_rate": float("nan")}, "finite number"),
        ({"learning_rate": "1e-5"}, "finite number"),
        ({"learning_rate": [0.1, 0.2]}, "finite number"),
    ],
)
def test_a_bad_override_is_refused(engine, state, overrides, message):
    with pytest.raises(jengine.ConfigError, match=message):
        take_step(engine, state, **overrides)


@pytest.fixture(scope="module")
def scheduled(model):
    optimizer = optax.chain(optax.identity(), optax.inject_hyperparams(optax.adamw)(lambda count: 0.01 * (count + 1)))
    return make_engine(model, optimizer, {"data": 2}, skip_grad_norm=100.0, donate=False)


def times(output, inputs):
    return -output.logprobs * inputs["factor"]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("weights", "factor", "reason"),
    [
        ([1, 1], np.nan, SkipReason.NON_FINITE),
        ([1, 1], np.inf, SkipReason.NON_FINITE),
        ([1, 1], 1e4, SkipReason.GRAD_NORM),
        ([0, 0], 1.0, SkipReason.ZERO_WEIGHT),
    ],
)
def test_a_bad_step_changes_nothing_and_the_next_one_takes_its_place(scheduled, weights, factor, reason):
    def run(state, weights, factor):
        return scheduled.optim_step(scheduled.forward_backward(state, [datum(weights, factor=factor)], times)[0])

    state, first = run(scheduled.init(), [1, 1], 1.0)
    after, step = run(state, weights, factor)
    assert step.skipped and step.skip_reason == reason
    chex.assert_trees_all_equal(after, state)
    _, second = run(after, [1, 1], 1.0)
    assert [first.learning_rate, second.learning_rate] == pytest.approx([0.01, 0.02]) and not second.skipped


def test_a_nested_hyperparameter_is_overridden(scheduled):
    state = scheduled.init()
    plain, decayed = (take_step(scheduled, state, weight_decay=value)[3] for value in (0.0, 50.0))
    assert_matches({name: decayed[name] - plain[name] for name in plain}, scaled(scheduled.weights(state), 0.01 * 50))


@pytest.mark.quick
def test_an_override_replaces_a_schedule_for_one_step_even_where_it_is_zero(model):
    optimizer = optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(0.0, 4.0, 4))
    engine = make_engine(model, optimizer, {"data": 2}, max_grad_norm=None)
    state = engine.init()
    for overrides, rate in (({"learning_rate": 0.5}, 0.5), ({}, 1), ({"learning_rate": 3}, 3)):
        state, step, gradients, fall = take_step(engine, state, **overrides)
        assert step.learning_rate == rate
        assert_matches(fall, scaled(gradients, rate), 1e-3)


@pytest.mark.quick
@pytest.mark.parametrize(
    "wrap", [lambda x: optax.apply_if_finite(x, 3), lambda x: optax.MultiSteps(x, 2)], ids=range(2)
)
def test_a_schedule_out_of_an_overrides_reach_is_refused_and_never_ignored(model, wrap):
    engine = make_engine(model, wrap(optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(1.0, 2.0, 4))))
    state, _ = engine.forward_backward(engine.init(), DATUMS)
    with pytest.raises(jengine.ConfigError, match="'learning_rate' follows a schedule"):
        engine.optim_step(state, learning_rate=0.1)
    assert not engine.optim_step(state)[1].skipped


class Doubling:
    """A stateful schedule: 1, 2, 4 and so on."""

    def init(self):
        return jnp.float32(1)

    def update(self, state, **_):
        return 2 * state

    def __call__(self, state, **_):
        return state


@pytest.mark.quick
def test_an_override_reaches_every_group_and_their_schedules_still_advance():
    sgd = optax.inject_hyperparams(optax.sgd)
    groups = {"a": sgd(Doubling()), "b": sgd(optax.constant_schedule(3.0)), "c": sgd(lambda count: 5.0 + count)}
    groups["d"] = optax.inject_hyperparams(lambda gain: optax.chain(optax.scale(gain), sgd(Doubling())))(gain=4.0)
    optimizer = optax.chain(optax.identity(), optax.partition(groups, {name: name for name in groups}))
    ones = dict.fromkeys(groups, jnp.ones(()))

    @jax.jit
    def two_steps(rate):
        first, state = with_scheduled_overrides(optimizer, {"learning_rate": rate})(ones, optimizer.init(ones), ones)
        return first, optimizer.update(ones, state, ones)[0]

    overridden, scheduled = two_steps(np.float32(0.5))
    assert overridden == {"a": -0.5, "b": -0.5, "c": -0.5, "d": -2}
    assert scheduled == {"a": -2, "b": -3, "c": -6, "d": -8}


def test_an_infinite_rate_of_one_tensor_skips_the_step(model):
    rates = {False: optax.sgd(0.1), True: optax.sgd(lambda count: 0.1 / jnp.sqrt(count))}
    engine = make_engine(model, optax.partition(rates, lambda params: {name: "embed" in name for name in params}))
    _, step, _, fall = take_step(engine, engine.init())
    assert step.skip_reason == SkipReason.NON_FINITE and norm(fall) == 0


def test_bfloat16_training_keeps_small_updates_in_float32_masters(tiny_folder):
    engine = make_engine(jengine.load_model(tiny_folder, pretrained=False, dtype="bfloat16"), optax.adam(1e-5))
    state, _, _, fall = take_step(engine, engine.init())
    np.testing.assert_allclose(np.abs(fall["model.norm.weight"]), 1e-5, rtol=0.02)
    assert {x.dtype for x in jax.tree.leaves(state.compute)} == {jnp.dtype("bfloat16")}


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.contrib.schedule_free_adamw(1e-2),
        optax.chain(optax.add_noise(1e-6, 0.5, key=0), optax.adam(1e-2, mu_dtype=jnp.bfloat16)),
        optax.chain(optax.contrib.muon(1e-2), optax.contrib.reduce_on_plateau()),
    ],
    ids=["holds-the-weights", "holds-a-key", "reads-the-loss"],
)
def test_unusual_optimizer_states_train_and_survive_a_checkpoint(model, optimizer, tmp_path):
    with jax.numpy_rank_promotion("allow"):
        engine = make_engine(model, optimizer, {"data": 2})
        state, first, _, _ = take_step(engine, engine.init())
        jengine.save_checkpoint(tmp_path, engine, state)
        expected, second, _, _ = take_step(engine, state)
        found, _, _, _ = take_step(engine, jengine.load_checkpoint(tmp_path, engine))
    assert second.loss < first.loss
    chex.assert_trees_all_equal(found.params, expected.params)


@pytest.mark.parametrize(
    "settings",
    [
        {"max_grad_norm": 0},
        {"skip_grad_norm": float("nan")},
        {"microbatch_tokens": 1.5},
        {"recompute": "all"},
        {"optimizer": optax.adam},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_bad_engine_setting_is_named(model, settings):
    with pytest.raises(jengine.ConfigError, match=f"^{next(iter(settings))}: "):
        jengine.Engine(model, **settings)
