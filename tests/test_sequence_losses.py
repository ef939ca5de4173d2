"""`over_sequences`: what its function sees, its gradient, and that new lengths compile nothing."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jengine
from jengine.losses import dpo, over_sequences
from support import assert_matches, compilations, datum, random_datums, with_inputs


def ranking(scores, datums):
    """It reads all four arrays, and an input of the Datums."""
    means = scores.sums / scores.weight_sums
    centres = scores.pad([one.loss_fn_inputs["centre"] for one in datums])
    spread = jnp.sum(scores.weights * jnp.square(scores.logprobs - centres))
    loss = jax.nn.softplus(means[1::2] - means[::2]).sum() + 0.01 * spread + 0.02 * scores.logprobs.sum()
    return loss, len(datums) // 2, {"spread": spread}


def centred(seed, lengths):
    return with_inputs(random_datums(seed, lengths), centre=[np.linspace(-6, -4, n) for n in lengths])


def test_the_function_sees_weighted_sums_and_padded_rows():
    seen = []
    datums = [datum([0, 0.5, 2]), datum([1])]
    over_sequences(lambda *given: seen.extend(given))(datums, [np.float32([np.nan, -2, -3]), np.float32([-4])])
    scores, passed = seen
    assert passed is datums
    assert (scores.sums.tolist(), scores.weight_sums.tolist()) == ([-7, -4], [2.5, 1])
    np.testing.assert_array_equal(scores.logprobs, np.pad([[np.nan, -2, -3], [-4, 0, 0]], ((0, 0), (0, 4093))))
    np.testing.assert_array_equal(scores.weights, np.pad([[0, 0.5, 2], [1, 0, 0]], ((0, 0), (0, 4093))))
    assert over_sequences(lambda x, _: x.weights.shape)([datum(np.ones(4097))], [np.ones(4097)]) == (1, 8192)
    assert over_sequences(lambda x, _: x.logprobs, padded=False)(datums[1:], [np.ones(1)]) is None


def test_the_gradient_is_that_of_the_plain_model(model, engine, state):
    datums = centred(0, [9, 4, 4, 9])

    def expected(weights):
        means, rest = [], 0.0
        for one in datums:
            inputs = one.loss_fn_inputs
            logits = jengine.apply(model, weights, one.model_inputs["input_ids"])
            logprobs = jax.nn.log_softmax(logits)[np.arange(len(logits)), inputs["target_tokens"]]
            means.append(logprobs @ inputs["weights"] / inputs["weights"].sum())
            rest += 0.01 * jnp.square(logprobs - inputs["centre"]) @ inputs["weights"] + 0.02 * logprobs.sum()
        return (jax.nn.softplus(means[1] - means[0]) + jax.nn.softplus(means[3] - means[2]) + rest) / 2

    loss, gradients = jax.jit(jax.value_and_grad(expected))(engine.weights(state))
    ranked = over_sequences(ranking)
    for fn in (ranked, lambda datums, logprobs: ranked(datums, logprobs)):
        after, result = engine.forward_backward_custom(state, datums, fn)
        assert_matches(engine.gradients(after), jax.device_get(gradients))
        assert result.loss == pytest.approx(float(loss), rel=1e-5)
        assert [list(x) for x in result.outputs] == [["logprobs"]] * 4


def test_shared_datums_are_scored_without_reading_them_again(engine, state):
    def cross_entropy(scores, datums):
        assert datums is shared
        return -jnp.sum(scores.sums / scores.weight_sums * scores.weight_sums, where=scores.weight_sums > 0), total

    def read(indices):
        asked.append(indices)
        return [datums[index] for index in indices]

    # The last has no weight, so its mean and that mean's gradient are NaN.
    datums, asked = [*random_datums(0, [9, 30]), datum([0.0, 0.0])], []
    shared = jengine.SharedDatums([9, 30, 2], read, datums[0])
    total = sum(one.loss_fn_inputs["weights"].sum() for one in datums)
    after, _ = engine.forward_backward_custom(state, shared, over_sequences(cross_entropy))
    assert_matches(engine.gradients(after), engine.gradients(engine.forward_backward(state, datums)[0]))
    assert len(asked) == 2  # Once for each pass.


@pytest.mark.quick
def test_new_lengths_compile_nothing_and_keep_no_array(engine, state):
    def call(seed):
        lengths = np.random.default_rng(seed).integers(1, 160, size=4)
        return float(engine.forward_backward_custom(state, centred(seed, lengths), over_sequences(ranking))[1].loss)

    def held():
        gc.collect()
        return sum(x.nbytes for x in jax.live_arrays())

    call(0)
    before = held()
    with compilations() as compiled:
        assert len({call(seed) for seed in range(1, 21)}) == 20
    assert not compiled
    assert held() <= before


def test_the_manuals_where_keeps_the_padding_out_of_a_loss_and_its_gradient():
    @over_sequences
    def unlikelihood(scores, _):
        logprobs = jnp.where(scores.weights > 0, scores.logprobs, -1.0)
        return (scores.weights * jnp.log1p(-jnp.exp(logprobs))).sum(), 1

    loss, [gradient] = jax.value_and_grad(lambda x: unlikelihood([datum([0, 2])], x)[0])([jnp.log(jnp.array([1, 0.2]))])
    assert [loss, *gradient] == pytest.approx([2 * np.log(0.8), 0, -2 * 0.2 / 0.8])


def test_a_direct_call_takes_no_datums_and_names_log_probabilities_that_do_not_fit():
    assert dpo([], []) == (0, 0, {"reward_margin": 0, "reward_accuracy": 0})
    assert over_sequences(lambda x, _: x.logprobs.shape)([], []) == (0, 4096)
    pair = with_inputs([datum([1, 1])] * 2, reference_logprobs=[np.zeros(2)] * 2)
    with pytest.raises(jengine.DatumError, match=r"Datum 1: expected log-probabilities of shape \(2,\), got \(1,\)"):
        dpo(pair, [np.zeros(2), np.zeros(1)])
    with pytest.raises(jengine.DatumError, match=r"for each of 2 Datum\(s\), got 1"):
        dpo(pair, [np.zeros(2)])


def test_mistakes_are_named(engine, state):
    def short(scores, _):
        return scores.pad([[1.0]])

    with pytest.raises(jengine.ConfigError, match=r"expected a function of \(scores, datums\)"):
        over_sequences("dpo")
    datums = random_datums(0, [9, 9])
    for error, fn, message in [
        (jengine.DatumError, over_sequences(ranking), "loss ranking: it reads 'centre'"),
        (jengine.DatumError, over_sequences(short), "loss short: scores.pad: .* each of the 2 Datum"),
        (jengine.ConfigError, over_sequences(short, padded=False), "needs .*padded=True"),
        (jengine.ConfigError, over_sequences(lambda x, _: (x.sums, 2)), "expected a scalar as loss_sum"),
    ]:
        with pytest.raises(error, match=message):
            engine.forward_backward_custom(state, datums, fn)
    with pytest.raises(jengine.ConfigError, match="loss ranking compares Datums"):
        engine.forward_backward(state, datums, over_sequences(ranking))
