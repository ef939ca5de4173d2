"""Choose each token's experts, in float32."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jengine.batching.statistics import ratio
from jengine.kernels.matmul import EXPENSIVE, linear
from jengine.kernels.routes import one_hot
from jengine.model import buffer, parameter
from jengine_models.layers.config import DecoderConfig
from jengine_models.layers.moe.config import MoEConfig, SigmoidRouting


class Routing(NamedTuple):
    chosen: jax.Array  # [tokens, k]; -1 for padding.
    weights: jax.Array  # [tokens, k]
    picked: jax.Array  # [tokens, experts], boolean.
    logits: jax.Array  # [tokens, experts]
    shares: jax.Array  # [tokens, experts]: the scores that were chosen by, scaled to add up to 1.


class Router(nnx.Module):
    def __init__(self, sizes: DecoderConfig, config: MoEConfig, *, bias: bool = False) -> None:
        self.config, shape = config, (config.experts, sizes.width)
        self.weight = parameter(*shape, std=sizes.std, float32=True)
        self.bias = parameter(config.experts, float32=True) if bias else None
        self.e_score_correction_bias = buffer(config.experts) if config.sigmoid else None

    @jax.named_scope("router")
    def __call__(self, x: jax.Array, real: jax.Array, recorded: jax.Array | None = None) -> Routing:
        """`recorded` experts take the place of a token's best, unless they are -1."""
        config, logits = self.config, linear(x.astype(jnp.float32), self.weight[...])
        if self.bias is not None:
            logits += self.bias[...][None]
        if config.sigmoid is None or self.e_score_correction_bias is None:
            scores = shares = jax.nn.softmax(logits)
            ranked, scale = logits, 1.0
        else:
            scores, scale = jax.nn.sigmoid(logits), config.sigmoid.scale
            biased = scores + self.e_score_correction_bias[...][None]
            allowed = _in_best_groups(biased, config.sigmoid)
            ranked, shares = jnp.where(allowed, biased, -jnp.inf), jnp.where(allowed, biased, 0.0)
            shares = ratio(shares, shares.sum(axis=1, keepdims=True))
        best = _best(ranked, config.top_k)
        best = best if recorded is None else jnp.where(recorded >= 0, recorded, best)
        # Kept, because the experts' saved activations are of no use if a near tie falls the other way a second time.
        chosen = checkpoint_name(jnp.where(real[:, None], best, -1), EXPENSIVE)
        picks = one_hot(chosen, config.experts)
        weights = jnp.where(picks, scores[:, None], 0.0).sum(axis=2)
        if config.normalize:
            # Padding's weights add up to 0, and the gradient squares the divisor.
            weights /= jnp.maximum(weights.sum(axis=1, keepdims=True), 1e-15)
        return Routing(chosen, scale * weights, picks.any(axis=1), logits, shares)


def _in_best_groups(scores: jax.Array, routing: SigmoidRouting) -> jax.Array:
    """A group is as good as the sum of its best two."""
    if routing.kept_groups == routing.groups:
        return jnp.ones(scores.shape, bool)
    grouped = scores.reshape(len(scores), routing.groups, -1)
    kept = one_hot(_best(lax.top_k(grouped, 2)[0].sum(axis=2), routing.kept_groups), routing.groups).any(axis=1)
    return jnp.repeat(kept, grouped.shape[2], axis=1)


def _best(scores: jax.Array, k: int) -> jax.Array:
    return lax.top_k(lax.stop_gradient(scores), k)[1]
