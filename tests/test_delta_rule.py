"""The chunked delta rule and the convolution against their definitions, a token at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jengine.kernels import convolution, delta_rule
from jengine.kernels.delta_rule import DeltaInputs
from support import assert_matches, equations, rms_error

# Datums begin at a chunk's first and last token and within one, and the longest lies across two blocks of chunks.
LENGTHS = [64, 1, 62, 1, 3, 1990, 90]


def starts_of(lengths):
    return np.isin(np.arange(sum(lengths)), np.cumsum([0, *lengths]))


def random_inputs(tokens, seed=0):
    """Of its four heads, the first hardly forgets and the last forgets at once."""
    rng = np.random.default_rng(seed)
    q, k = rng.standard_normal((2, tokens, 2, 8), np.float32)
    log_decay = -np.float32([1e-3, 0.1, 2, 40]) * rng.random((tokens, 4), np.float32)
    return DeltaInputs(q, k, rng.standard_normal((tokens, 4, 6), np.float32), log_decay, rng.random((tokens, 4), "f"))


def token_by_token(starts, inputs):
    """The outputs, and a function from their gradient to the inputs'. In float64, by PyTorch."""
    leaves = q, k, v, log_decay, beta = [torch.tensor(np.float64(x), requires_grad=True) for x in inputs]
    q, k = ((x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)).repeat_interleave(2, 1) for x in (q, k))
    outputs = []
    for start, q_t, k_t, v_t, decay, beta_t in zip(starts, q, k, v, log_decay.exp(), beta, strict=True):
        if start:
            state = torch.zeros(4, 8, 6, dtype=torch.float64)
        state = state * decay[:, None, None]
        error = v_t - (state * k_t[:, :, None]).sum(1)
        state = state + k_t[:, :, None] * (beta_t[:, None] * error)[:, None]
        outputs.append((state * q_t[:, :, None]).sum(1) / 8**0.5)
    out = torch.stack(outputs)
    return out.detach().numpy(), lambda dy: [x.numpy() for x in torch.autograd.grad(out, leaves, torch.tensor(dy))]


@pytest.mark.parametrize("case", ["random keys", "one key", "one key, mostly overwritten"])
def test_packed_datums_and_their_gradients_match_the_definition(case):
    starts, inputs = starts_of(LENGTHS), random_inputs(sum(LENGTHS))
    if case != "random keys":  # With no decay, the triangular system is then far from the identity.
        beta = 0.5 + 0.5 * inputs.beta if case == "one key" else np.full_like(inputs.beta, 0.9)
        inputs = inputs._replace(k=np.ones_like(inputs.k), log_decay=np.zeros_like(beta), beta=beta)
    expected, expected_gradients = token_by_token(starts, inputs)
    out, pull_back = jax.vjp(jax.jit(lambda x: delta_rule.over_datums(starts, x)), inputs)
    dy = np.random.default_rng(1).standard_normal(out.shape, np.float32)
    assert_matches({"out": out}, {"out": expected})
    found, wanted = pull_back(dy)[0]._asdict(), DeltaInputs(*expected_gradients(dy))._asdict()
    if case == "one key":  # The terms of this gradient then partly cancel, in transformers' chunks too.
        assert_matches({"log_decay": found.pop("log_decay")}, {"log_decay": wanted.pop("log_decay")}, 1e-4)
    elif case != "random keys":  # They cancel so far that float32 is about 1e-4 off, by an amount that varies by CPU.
        del found["log_decay"], wanted["log_decay"]
    assert_matches(found, wanted)


def test_in_bfloat16_the_state_is_float32_and_a_long_memory_stays_close():
    starts, inputs = starts_of([1000]), random_inputs(1000)
    narrow = inputs._replace(**{name: jnp.bfloat16(getattr(inputs, name)) for name in "qkv"})
    out, state = jax.jit(delta_rule.scan)(jnp.zeros((4, 8, 6)), starts, narrow)
    assert (out.dtype, state.dtype) == (jnp.bfloat16, jnp.float32)
    assert rms_error({"out": np.float32(out)}, {"out": token_by_token(starts, narrow)[0]}) < 2**-7


def test_a_state_carries_a_datum_from_call_to_call():
    starts, inputs = starts_of([3, 70, 28]), random_inputs(101)
    state, outputs, scan = jnp.ones((4, 8, 6)), [], jax.jit(delta_rule.scan)  # The first token forgets these ones.
    for part in (slice(0, 1), slice(1, 100), slice(100, 101)):
        out, state = scan(state, starts[part], DeltaInputs(*(x[part] for x in inputs)))
        outputs.append(out)
    assert_matches({"out": np.concatenate(outputs)}, {"out": token_by_token(starts, inputs)[0]})


def test_no_loop_runs_over_tokens_and_what_is_kept_is_little_more_than_the_inputs():
    tokens = 65536
    inputs = jax.tree.map(lambda x: jax.ShapeDtypeStruct((tokens, *x.shape[1:]), x.dtype), random_inputs(1))

    def pull_back(starts, inputs):
        return jax.vjp(lambda x: delta_rule.over_datums(starts, x), inputs)[1]

    program, kept = jax.make_jaxpr(pull_back, return_shape=True)(jax.ShapeDtypeStruct((tokens,), bool), inputs)
    assert [x.params["length"] for x in equations(program) if x.primitive.name == "scan"] == [32, 32]
    assert sum(x.size for x in jax.tree.leaves(kept)) < 1.25 * sum(x.size for x in inputs)


@pytest.mark.parametrize("taps", [1, 4])
def test_the_convolution_is_pytorchs_on_each_datum_however_the_tokens_are_cut(taps):
    rng, lengths = np.random.default_rng(0), [1, 2, 9, 1, 5]
    x, weight = rng.standard_normal((18, 2, 3), np.float32), rng.standard_normal((2, 3, taps), np.float32)
    datums = torch.tensor(x).reshape(-1, 6).T.split(lengths, dim=1)
    filters = torch.tensor(weight).reshape(6, 1, taps)
    convolved = [torch.conv1d(torch.nn.functional.pad(one, (taps - 1, 0)), filters, groups=6) for one in datums]
    expected = {"out": torch.nn.functional.silu(torch.cat(convolved, 1)).T.reshape(x.shape).numpy()}
    starts = starts_of(lengths)
    assert_matches({"out": jax.jit(convolution.over_datums)(starts, x, weight)}, expected)
    earlier, outputs, scan = jnp.ones((2, taps - 1, 3)), [], jax.jit(convolution.scan)
    for part in (slice(at, at + 2) for at in range(0, 18, 2)):
        out, earlier = scan(earlier, starts[part], x[part], weight)
        outputs.append(out)
    assert_matches({"out": np.concatenate(outputs)}, expected)
