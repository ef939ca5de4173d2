"""Losses across Datums, and DPO."""

from math import exp, log

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jengine
from jengine.losses import dpo, ipo, simpo
from support import assert_matches, compilations, datum, make_engine, random_datums, with_inputs

LENGTHS = [150, 3, 1, 140, 70, 99]


def test_dpo_and_its_gradient_match_a_hand_calculation():
    pair = [datum([0, 1, 2], reference_logprobs=[np.nan, -2, -2]), datum([1], reference_logprobs=[-1.0])]
    logprobs, loss = [jnp.array([-5, -1, -1.5]), jnp.array([-3.0])], dpo.replace(beta=0.5)
    # The chosen gains 1 + 2 · ½ and the rejected -2, so the margin is 2.
    value, pairs, statistics = loss(pair, logprobs)
    assert (value, pairs) == (pytest.approx(log(1 + exp(-2))), 1)
    assert statistics == {"reward_margin": 2, "reward_accuracy": 1}
    chosen, rejected = jax.grad(lambda x: loss(pair, x)[0])(logprobs)
    slope = 0.5 / (1 + exp(2))
    np.testing.assert_allclose(np.concatenate([chosen, rejected]), [0, -slope, -2 * slope, slope], rtol=1e-6)


def test_ipo_and_simpo_match_a_hand_calculation():
    pair = [datum([0, 1, 2], reference_logprobs=[np.nan, -2, -2]), datum([1], reference_logprobs=[-1.0])]
    logprobs = [jnp.array([-5, -1, -1.5]), jnp.array([-3.0])]
    # For each unit of weight, the chosen gains 2/3 and the rejected -2. Their means are -4/3 and -3.
    assert ipo.replace(beta=0.5)(pair, logprobs)[:2] == (pytest.approx((2 / 3 + 2 - 1) ** 2), 1)
    assert simpo.replace(beta=3, gamma=1)(pair, logprobs)[:2] == (pytest.approx(log(1 + exp(-4))), 1)
    with pytest.raises(jengine.ConfigError, match="ipo: beta: expected a positive number"):
        ipo.replace(beta=0)


def test_a_dpo_pair_without_weight_does_not_count_and_alone_skips_the_step(engine, state):
    empty, one = (datum([weight], reference_logprobs=[-1.0]) for weight in (0, 1))
    assert dpo([empty, empty, empty, one], [jnp.array([-1.0])] * 4)[:2] == (pytest.approx(log(2)), 1)
    after, result = engine.forward_backward_custom(state, [empty, empty], dpo)
    assert (result.loss, result.statistics) == (0, {"reward_margin": 0, "reward_accuracy": 0})
    assert engine.optim_step(after)[1].skip_reason == jengine.SkipReason.ZERO_WEIGHT


def with_reference(engine, state, datums, shifts=None):
    outputs = engine.forward_backward(state, datums)[1].outputs
    return with_inputs(
        datums, reference_logprobs=[x["logprobs"] - s for x, s in zip(outputs, shifts or [0] * 99, strict=False)]
    )


@pytest.mark.quick
def test_dpo_starts_at_log_2_and_new_lengths_compile_nothing(engine, state):
    pairs = with_reference(engine, state, random_datums(0, LENGTHS))
    _, result = engine.forward_backward_custom(state, pairs[4:] + pairs[:4], dpo)
    assert (result.loss, result.weight_sum) == (pytest.approx(0.693147, abs=2e-6), 3)
    others = with_reference(engine, state, random_datums(1, [7, 131, 20, 8, 77, 60]))
    with compilations() as compiled:
        engine.forward_backward_custom(state, others, dpo.replace(beta=0.3))
    assert not compiled


def test_dpo_is_right_however_the_mesh_and_the_calls_separate_a_pair(model, engine, state):
    datums, shifts = random_datums(0, LENGTHS), [0.1, -0.5, 2.0, 0.05, -0.1, 0.02]
    pairs = with_reference(engine, state, datums, shifts)
    # By the chain rule, from the cross-entropy gradient of each Datum alone.
    weights = np.array([one.loss_fn_inputs["weights"].sum() for one in datums])
    margins = 0.1 * (weights * shifts).reshape(3, 2) @ [1, -1]
    factors = weights * np.outer(0.1 / (1 + np.exp(margins)), [1, -1]).ravel() / 3
    alone = [engine.gradients(engine.forward_backward(state, [one])[0]) for one in datums]
    expected = {name: sum(factor * own[name] for factor, own in zip(factors, alone, strict=True)) for name in alone[0]}

    spread = make_engine(model, mesh={"pipeline": 2, "context": 2, "data": 2}, microbatch_tokens=160)
    after, first = spread.forward_backward_custom(spread.init(), pairs[:2], dpo)
    after, second = spread.forward_backward_custom(after, pairs[2:], dpo)
    assert_matches(spread.gradients(after), expected)
    assert [first.loss_sum, second.loss] == pytest.approx(
        [np.logaddexp(0, -margins[0]), np.logaddexp(0, -margins[1:]).mean()], rel=1e-4
    )
    assert second.statistics["reward_margin"] == pytest.approx(margins[1:].mean(), rel=1e-4)
    np.testing.assert_allclose(
        second.outputs[1]["logprobs"] - 0.05, pairs[3].loss_fn_inputs["reference_logprobs"], 1e-5
    )


def test_a_function_may_use_tokens_of_weight_0_and_its_sums_close_the_window(engine, state):
    datums = random_datums(0, [9, 9])
    everywhere = with_inputs(datums, weights=[np.ones(9)] * 2)
    expected, result = engine.forward_backward(state, everywhere)
    after = engine.begin_accumulation(state, [datums[:1], datums[1:]])
    for one in datums:
        after, _ = engine.forward_backward_custom(after, [one], lambda _, logprobs: (-2 * logprobs[0].sum(), 18))
    assert_matches(engine.gradients(after), engine.gradients(expected))
    step = engine.optim_step(after)[1]
    assert (step.loss, step.weight_sum) == (pytest.approx(float(result.loss), rel=1e-6), 36)


def entropy(output, _):
    return output.entropy


def test_read_gives_the_function_other_values(engine, state):
    datums = with_inputs(random_datums(0, [9, 9]), weights=[np.ones(9)] * 2)
    after, result = engine.forward_backward_custom(
        state, datums, lambda _, x: (x[0].sum() + x[1].sum(), 18), read=entropy
    )
    expected, direct = engine.forward_backward(state, datums, entropy)
    assert_matches(engine.gradients(after), engine.gradients(expected))
    assert np.mean([x["values"] for x in result.outputs]) == pytest.approx(float(direct.loss), rel=1e-5)


def test_read_sees_the_datums_own_weights_in_both_passes(engine, state):
    def weighted(output, inputs):
        return -output.logprobs * inputs["weights"]

    datums = [jengine.Datum.from_tokens([1, 2, 3, 4, 5], [0, 0, 0.5, 1.5])]
    after, _ = engine.forward_backward_custom(state, datums, lambda _, x: (x[0].sum(), 2), read=weighted)
    assert_matches(engine.gradients(after), engine.gradients(engine.forward_backward(state, datums)[0]))


def test_a_bad_function_is_named_and_leaves_the_window_whole(model):
    engine, datums = make_engine(model, microbatch_tokens=160), random_datums(0, [9, 9])
    state, _ = engine.forward_backward_custom(engine.init(), datums, lambda _, x: (x[0].sum(), 1))
    before = engine.gradients(state)
    for error, data, fn, message in [
        (jengine.DatumError, datums, dpo, "loss dpo: it reads 'reference_logprobs'"),
        (jengine.ConfigError, datums, jengine.losses.ppo, "loss ppo .* pass it to forward_backward$"),
        (jengine.DatumError, datums[:1], dpo, "loss dpo: expected pairs"),
        (
            jengine.DatumError,
            with_inputs(datums, reference_logprobs=[0, 0]),
            dpo,
            r"Datum 0: .* shape \(9,\), got \(\)",
        ),
        (jengine.DatumError, engine.collate(datums), dpo, "expected a list of Datums, got Batch"),
        (jengine.ConfigError, datums, lambda _, x: x[0].sum(), r"loss <lambda>: expected \(loss_sum, weight_sum\)"),
        (jengine.ConfigError, datums, lambda _, x: (x[0], 1), r"expected a scalar as loss_sum, got shape \(9,\)"),
        (jengine.ConfigError, datums, lambda _, x: (x[0].sum(), -1), "expected a finite weight_sum of at least 0"),
    ]:
        with pytest.raises(error, match=message):
            engine.forward_backward_custom(state, data, fn)
    with pytest.raises(jengine.LifecycleError, match="divided by its custom losses' weight_sum"):
        engine.forward_backward(state, datums)
    with pytest.raises(jengine.ConfigError, match="pass it to forward_backward_custom"):
        engine.forward(state, datums, dpo)
    with pytest.raises(jengine.LifecycleError, match="cannot run under jit"):
        jax.jit(lambda state: engine.forward_backward_custom(state, datums, dpo))(state)
    assert_matches(engine.gradients(state), before, 0)
