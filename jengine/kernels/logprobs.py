"""The log-probability of one target in each row of logits."""

import jax
import jax.numpy as jnp

Saved = tuple[jax.Array, jax.Array, jax.Array, jax.Array]


@jax.custom_vjp
def target_logprobs(logits: jax.Array, targets: jax.Array) -> jax.Array:
    """log softmax(logits)[target] for float32 [n, vocabulary] logits; 0 where the target is negative."""
    return _forward(logits, targets)[0]


def _forward(logits: jax.Array, targets: jax.Array) -> tuple[jax.Array, Saved]:
    # Kept apart: adding a large maximum to the log-sum would round away most of 1 - p for a confident token.
    top = logits.max(axis=-1)
    log_sum = jnp.log(jnp.exp(logits - top[:, None]).sum(axis=-1))
    picked = jnp.take_along_axis(logits, targets[:, None], axis=-1, mode="clip")[:, 0]
    return jnp.where(targets >= 0, picked - top - log_sum, 0.0), (logits, targets, top, log_sum)


def _backward(saved: Saved, cotangent: jax.Array) -> tuple[jax.Array, None]:
    # One element-wise pass, where autodiff would keep the exponentials and scatter into a second array.
    logits, targets, top, log_sum = saved
    is_target = jax.lax.broadcasted_iota(targets.dtype, logits.shape, 1) == targets[:, None]
    cotangent = jnp.where(targets >= 0, cotangent, 0.0)
    return cotangent[:, None] * (is_target - jnp.exp(logits - top[:, None] - log_sum[:, None])), None


target_logprobs.defvjp(_forward, _backward)
