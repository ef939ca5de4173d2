"""Random Datums with inputs of all three layouts, and a loss that reads and returns every kind of value."""

import jax.numpy as jnp
import numpy as np

import jengine
from jengine import Layout, Statistic
from support import VOCAB, assert_matches

# Like SmolLM2's, the heads divide by neither 2 nor 4. Nine layers divide over no pipeline that is tested.
DEEP = {"num_hidden_layers": 9, "num_attention_heads": 9, "num_key_value_heads": 3, "initializer_range": 0.1}


def mixed_datums(seed, lengths):
    rng, datums = np.random.default_rng(seed), []
    for n in lengths:
        tokens = rng.integers(VOCAB, size=n + 1)
        # Some Datums have weights only at their end, so that whole shards have none.
        weights = (0.1 + rng.random(n)) * (np.arange(n) >= rng.choice([0, n // 2, n - 1]))
        inputs = {"scale": 0.5 + rng.random((n, 2)), "reward": 0.5 + rng.random(), "mix": [0.25, 0.5, 0.125]}
        layouts = {"scale": Layout.PER_TOKEN, "reward": Layout.PER_DATUM, "mix": Layout.REPLICATED}
        inputs |= {"target_tokens": tokens[1:], "weights": weights}
        datums.append(jengine.Datum({"input_ids": tokens[:-1]}, inputs, layouts, {"scale": 1.0}))
    return datums


def mixed_loss(output, inputs):
    logprobs, mix = output.logprobs, inputs["mix"]
    loss = -logprobs * inputs["reward"] * (mix[0] / inputs["scale"][:, 0] + mix[1]) + mix[2] * output.entropy
    return loss, {
        "logprobs": logprobs,
        "scale": inputs["scale"],
        "even": inputs["target_tokens"] % 2 == 0,
        "total": Statistic(logprobs, per="datum"),
        "lowest": Statistic(logprobs, "min"),
        "weighted": Statistic(jnp.ones(len(logprobs), jnp.int32)),
    }


def assert_outputs_match(found, datums, expected):
    assert len(found) == len(datums) == len(expected)
    for name in ("logprobs", "total") if datums else ():
        assert_matches(*({n: np.asarray(x[name]) for n, x in enumerate(side)} for side in (found, expected)))
    for output, datum in zip(found, datums, strict=True):
        np.testing.assert_array_equal(output["scale"], datum.loss_fn_inputs["scale"].astype(np.float32), strict=True)
        np.testing.assert_array_equal(output["even"], datum.loss_fn_inputs["target_tokens"] % 2 == 0, strict=True)
