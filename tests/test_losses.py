"""Custom losses, their inputs and their outputs. Most losses here read their values from the Datums."""

import dataclasses
import itertools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jengine
from jengine import Layout, Statistic, losses
from jengine.losses import policy, preference
from jengine.step import platform
from jengine.step.loss_call import as_pytree
from support import assert_matches, compilations, datum, make_engine, random_datums


def given(output, inputs):
    return inputs["value"]


@pytest.fixture(scope="module")
def sharded(model):
    engine = make_engine(model, mesh={"data": 2}, microbatch_tokens=9, donate=False)
    return engine, engine.init()


@pytest.mark.parametrize(
    ("samples", "loss_sum", "weight_sum"),
    [
        ([([4], [1]), ([1] * 9, [1] * 9)], 13, 10),
        ([([1, 2], [1, 1]), ([3], [1])], 6, 3),
        ([([1, 100], [1, 0]), ([3, 5], [0.5, 1])], 7.5, 2.5),
        ([([2, 4], [0.2, 0.3])], 1.6, 0.5),
        ([([2, np.nan], [1, 0]), ([np.inf] * 9, [0] * 9)], 2, 1),
    ],
)
def test_the_loss_is_a_weighted_mean_over_all_tokens(sharded, samples, loss_sum, weight_sum):
    engine, state = sharded
    result = engine.forward(state, [datum(w, value=np.float32(x)) for x, w in samples], given)
    assert [result.loss_sum, result.weight_sum, result.loss] == pytest.approx(
        [loss_sum, weight_sum, loss_sum / weight_sum]
    )


@pytest.mark.parametrize(("by", "loss"), [("token", 13 / 10), ("sample", 5 / 2), ("sqrt", (4 + 3) / (1 + 3))])
def test_datums_weigh_by_token_by_sample_or_by_square_root(sharded, by, loss):
    engine, state = sharded
    datums = [datum([0, 1], value=[7.0, 4.0]), datum([1] * 9, value=[1.0] * 9), datum([0], value=[5.0])]
    assert engine.forward(state, [one.weighted(by) for one in datums], given).loss == pytest.approx(loss)


def test_weight_zero_gives_a_loss_and_gradient_of_zero(engine, state):
    state, result = engine.forward_backward(state, [datum([0, 0, 0])])
    assert result.loss == 0 and result.weight_sum == 0
    assert not any(gradient.any() for gradient in engine.gradients(state).values())
    assert (result.outputs[0]["logprobs"] < 0).all()


@pytest.mark.quick
def test_inputs_of_every_layout_arrive_and_outputs_keep_order_shape_and_type(sharded):
    engine, state = sharded
    layouts = {"vector": Layout.PER_DATUM, "table": Layout.REPLICATED}

    def sample(n):
        features = np.arange(6 * n).reshape(n, 2, 3) + n
        return datum(
            [1] * n, layouts, {"features": -1}, features=features, vector=[n, 0.5], table=[1.0, 2, 3], flag=n > 3
        )

    def echo(output, inputs):
        count = len(inputs["weights"])
        assert (
            inputs["table"].shape == (3,) and inputs["flag"].shape == (count,) and inputs["vector"].shape == (count, 2)
        )
        outputs = {name: inputs[name] for name in ("features", "vector", "flag")}
        return jnp.full(count, inputs["table"].sum()), outputs | {"half": inputs["weights"].astype(jnp.bfloat16)}

    lengths = [3, 9, 2, 7, 3, 4]
    result = engine.forward(state, [sample(n) for n in lengths], echo)
    assert result.loss == 6
    for n, output in zip(lengths, result.outputs, strict=True):
        np.testing.assert_array_equal(
            output["features"], np.arange(6 * n, dtype=np.int32).reshape(n, 2, 3) + n, strict=True
        )
        np.testing.assert_array_equal(output["vector"], np.float32([[n, 0.5]] * n), strict=True)
        np.testing.assert_array_equal(output["flag"], np.full(n, n > 3), strict=True)
        assert output["half"].dtype == jnp.bfloat16


def test_the_head_scores_every_token_once_with_two_sizes_of_chunk(model, engine, state, monkeypatch):
    monkeypatch.setattr(platform, "default_sizes", lambda _: platform.Sizes(256, (64, 16)))
    laddered = make_engine(model, microbatch_tokens=160, donate=False)
    for length in (3, 16, 48, 49, 64, 65, 145, 160):
        datums = random_datums(length, [length])
        (expected, reference), (found, result) = (one.forward_backward(state, datums) for one in (engine, laddered))
        assert_matches(laddered.gradients(found), engine.gradients(expected))
        assert_matches(result.outputs[0], reference.outputs[0])


def test_a_scalar_return_is_an_already_weighted_sum(engine, state):
    datums = random_datums(0, [150, 20, 100])
    expected, result = engine.forward_backward(state, datums)
    found, scalar = engine.forward_backward(
        state, datums, lambda out, inputs: -jnp.sum(inputs["weights"] * out.logprobs)
    )
    assert_matches(engine.gradients(found), engine.gradients(expected))
    assert scalar.loss == pytest.approx(float(result.loss), rel=1e-6)
    assert scalar.outputs == [{}, {}, {}]


def test_a_loss_sees_pad_values_on_padding_even_in_a_full_microbatch(engine, state):
    def count_real(output, inputs):
        return jnp.sum(inputs["mark"] != -1).astype(jnp.float32)

    datums = [datum([1] * n, pads={"mark": -1}, mark=[0] * n) for n in (160, 3)]
    assert engine.forward(state, datums, count_real).loss_sum == 163


def test_padding_never_brings_a_per_datum_value_of_its_own(engine, state):
    def mean(output, inputs):
        return jnp.sum(inputs["weights"] / inputs["count"])

    assert engine.forward(state, [datum([1] * n, count=float(n)) for n in (2, 4)], mean).loss_sum == 2


def test_logprobs_entropy_logits_and_hidden_agree_with_numpy(engine, state):
    def everything(output, inputs):
        return -output.logprobs, {name: getattr(output, name) for name in ("logprobs", "entropy", "logits", "hidden")}

    sample = jengine.Datum({"input_ids": [5, 6, 7]}, {"target_tokens": [6, -100, 2], "weights": [1, 0, 1]})
    (output,) = engine.forward(state, [sample], everything).outputs
    logits = output["hidden"].astype(np.float64) @ engine.weights(state)["model.embed_tokens.weight"].T
    logprobs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    np.testing.assert_allclose(output["logits"], logits, atol=1e-5)
    np.testing.assert_allclose(output["logprobs"], [logprobs[0, 6], 0, logprobs[2, 2]], atol=1e-5)
    np.testing.assert_allclose(output["entropy"], -(np.exp(logprobs) * logprobs).sum(-1), atol=1e-5)


def test_a_loss_that_is_nan_on_unweighted_tokens_leaves_the_gradient_clean(engine, state):
    def scaled(output, inputs):
        return (jnp.sum(output.hidden, -1) - output.logprobs) / inputs["scale"]

    found, expected = (
        engine.forward_backward(state, [datum([1, 0, 1], scale=[1.0, x, 1.0])], scaled)[0] for x in (0.0, 1.0)
    )
    assert_matches(engine.gradients(found), engine.gradients(expected))


@pytest.mark.parametrize("outputs", [True, False])
def test_statistics_reduce_over_the_weighted_tokens_of_a_call_or_a_datum(sharded, outputs):
    engine, state = sharded

    def measured(output, inputs):
        x = inputs["value"]
        per_call = {"top": Statistic(x, "max"), "low": Statistic(x, "min"), "large": Statistic(x > 2)}
        return x, per_call | {"total": Statistic(x, per="datum"), "peak": Statistic(x, "max", "datum")}

    datums = [
        datum([1, 0, 2], value=[2.0, 999, 1]),
        datum([1] * 9, value=[100.0] + [3] * 8),
        datum([1] * 8, value=[1.5] * 8),
    ]
    result = engine.forward(state, datums, measured, outputs=outputs)
    assert result.statistics == {"top": 100, "low": 1, "large": 9}
    expected = [{"total": 3, "peak": 2}, {"total": 124, "peak": 100}, {"total": 12, "peak": 1.5}]
    assert result.outputs == (expected if outputs else [])


def test_new_settings_of_a_pytree_loss_compile_nothing(engine, state):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class Scaled:
        factor: float

        def __call__(self, output, inputs):
            return self.factor * inputs["value"]

    datums = [datum([1], value=[3.0])]
    assert engine.forward(state, datums, Scaled(2.0)).loss == 6
    with compilations() as compiled:
        loss = float(engine.forward(state, datums, Scaled(0.5)).loss)
    assert loss == 1.5 and not compiled


@pytest.mark.parametrize("nested", [False, True])
def test_a_pytree_loss_never_gets_the_program_of_another_class(nested):
    """Which classes JAX 0.10 mixes up depends on where they lie in memory, so this takes many."""

    def scaled(factor):
        @jax.tree_util.register_dataclass
        @dataclasses.dataclass(frozen=True)
        class Scaled:
            value: int

            def __call__(self, output, inputs):
                return factor * self.value

        return jax.tree_util.Partial(operator.call, Scaled(2)) if nested else Scaled(2)

    call = jax.jit(lambda loss: loss(None, None))
    assert [int(call(as_pytree(scaled(factor)))) for factor in range(100)] == list(range(0, 200, 2))


def test_built_in_losses_differ_as_arguments_of_a_users_jit():
    built_in = [losses.ppo, losses.cispo, policy.gspo, losses.dpo, losses.ipo, preference.OddsRatio()]
    assert not any(a == b for a, b in itertools.combinations(map(jax.tree.structure, built_in), 2))


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (lambda out, inputs: inputs["advantages"], jengine.DatumError, "loss broken: it reads 'advantages'"),
        (lambda out, inputs: out.logprobs[:, None], jengine.ConfigError, r"loss broken: .*got shape \(128, 1\)"),
        (lambda out, inputs: None, jengine.ConfigError, "loss broken: .*got NoneType"),
        (lambda out, inputs: (out.logprobs, [1]), jengine.ConfigError, "dict of named outputs"),
        (lambda out, inputs: (out.logprobs, {"mean": out.logprobs.mean()}), jengine.ConfigError, "output 'mean'"),
        (lambda out, inputs: (out.logprobs, {"x": Statistic(out.logprobs, "mode")}), jengine.ConfigError, "'mode'"),
    ],
)
def test_a_faulty_loss_is_named(engine, state, body, error, message):
    def broken(output, inputs):
        return body(output, inputs)

    with pytest.raises(error, match=message):
        engine.forward_backward(state, [datum([1, 1])], broken)


def test_a_pytree_loss_with_a_text_leaf_is_refused(engine, state):
    with pytest.raises(jengine.ConfigError, match="loss given: expected numbers.*'mean'"):
        engine.forward(state, [datum([1])], jax.tree_util.Partial(given, kind="mean"))


def test_cross_entropy_without_targets_names_the_field(engine, state):
    with pytest.raises(jengine.DatumError, match="cross_entropy.*'target_tokens'"):
        engine.forward(state, [jengine.Datum({"input_ids": [1]}, {"weights": [1]})])
