"""AdamW with warm-up and decay."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jengine.recipes.config import OptimizerConfig


def schedule(config: OptimizerConfig, steps: int) -> optax.Schedule:
    """The rate rises to its peak at the last warm-up step, and falls to `final_ratio` of it at the last step."""
    peak = config.learning_rate
    warmup = max(1, steps // 20 if config.warmup_steps is None else config.warmup_steps)
    falling = max(1, steps - warmup)
    decay = {
        "cosine": optax.cosine_decay_schedule(1.0, falling, config.final_ratio),
        "linear": optax.linear_schedule(1.0, config.final_ratio, falling),
        "constant": optax.constant_schedule(1.0),
    }[config.decay]

    def rate(done: jax.Array) -> jax.Array:
        step = done + 1
        return peak * jnp.where(step < warmup, step / warmup, decay(jnp.maximum(step - warmup, 0)))

    return rate


def adamw(config: OptimizerConfig, steps: int) -> optax.GradientTransformation:
    def matrices(params: dict[str, Any]) -> dict[str, bool]:
        return {name: x.ndim > 1 for name, x in params.items()}

    # Only the rate is injected: an injected value is state, and a checkpoint's would override the config's.
    def with_rate(learning_rate: jax.Array) -> optax.GradientTransformation:
        return optax.adamw(
            learning_rate, config.beta1, config.beta2, config.eps, weight_decay=config.weight_decay, mask=matrices
        )

    return optax.inject_hyperparams(with_rate)(schedule(config, steps))
