"""Mamba-2's chunked state space against its definition, a token at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jengine.kernels import state_space
from jengine.kernels.state_space import StateSpaceInputs
from support import assert_matches, rms_error
from test_delta_rule import LENGTHS, random_inputs, starts_of


def token_by_token(starts, inputs):
    """The outputs, and a function from their gradient to the inputs'. In float64, by PyTorch."""
    leaves = q, k, v, log_decay = [torch.tensor(np.float64(x), requires_grad=True) for x in inputs]
    q, k, outputs = q.repeat_interleave(2, 1), k.repeat_interleave(2, 1), []
    for start, q_t, k_t, v_t, decay in zip(starts, q, k, v, log_decay.exp(), strict=True):
        if start:
            state = torch.zeros(4, 8, 6, dtype=torch.float64)
        state = state * decay[:, None, None] + k_t[:, :, None] * v_t[:, None]
        outputs.append((state * q_t[:, :, None]).sum(1))
    out = torch.stack(outputs)
    return out.detach().numpy(), lambda dy: [x.numpy() for x in torch.autograd.grad(out, leaves, torch.tensor(dy))]


def test_packed_datums_and_their_gradients_match_the_definition():
    starts, inputs = starts_of(LENGTHS), StateSpaceInputs(*random_inputs(sum(LENGTHS))[:4])
    expected, expected_gradients = token_by_token(starts, inputs)
    out, pull_back = jax.vjp(jax.jit(lambda x: state_space.over_datums(starts, x)), inputs)
    dy = np.random.default_rng(1).standard_normal(out.shape, np.float32)
    assert_matches({"out": out}, {"out": expected})
    assert_matches(pull_back(dy)[0]._asdict(), StateSpaceInputs(*expected_gradients(dy))._asdict())


def test_in_bfloat16_the_state_is_float32_and_a_long_memory_stays_close():
    starts, (q, k, v, log_decay, _) = starts_of([1000]), random_inputs(1000)
    narrow = StateSpaceInputs(*map(jnp.bfloat16, (q, k, v)), log_decay)
    out, state = jax.jit(state_space.scan)(jnp.zeros((4, 8, 6)), starts, narrow)
    assert (out.dtype, state.dtype) == (jnp.bfloat16, jnp.float32)
    assert rms_error({"out": np.float32(out)}, {"out": token_by_token(starts, narrow)[0]}) < 2**-7
