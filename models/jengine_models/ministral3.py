"""The language model of Ministral 3 and Devstral 2: Mistral with YaRN, whose queries grow with their position."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jengine.errors import ConfigError
from jengine.model import Architecture, Context, Family
from jengine_models import mistral
from jengine_models.layers.attention import SelfAttention
from jengine_models.layers.basic import GatedMLP
from jengine_models.layers.config import DecoderConfig, count, strength, with_one_window
from jengine_models.layers.decoder import DecoderLayer, decoder
from jengine_models.layers.rope import Rope

_BETA, _ORIGINAL = "llama_4_scaling_beta", "original_max_position_embeddings"
_YARN = {"rope_type": "yarn", "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 1.0, _ORIGINAL: 16384, _BETA: 0.1}
DEFAULTS = mistral.DEFAULTS | {
    "vocab_size": 131072,
    "num_hidden_layers": 34,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "pad_token_id": 11,
    "sliding_window": None,
    "rope_theta": 1e6,
    "rope_scaling": _YARN,
}


class GrowingQueries(SelfAttention):
    """A query is multiplied by 1 + beta · log(1 + ⌊position / period⌋)."""

    def __init__(self, sizes: DecoderConfig, window: int | None, beta: float, period: int) -> None:
        super().__init__(sizes, qkv_bias=False, out_bias=False, window=window)
        self.beta, self.period = beta, period

    tensor_axes = SelfAttention.tensor_axes

    def position(self, q: jax.Array, k: jax.Array, context: Context) -> tuple[jax.Array, jax.Array]:
        q, k = super().position(q, k, context)
        gains = 1 + self.beta * jnp.log1p(context.tokens.positions // self.period)
        return (q * gains[:, None, None]).astype(q.dtype), k


def build(config: Mapping[str, Any]) -> Architecture:
    sizes, window = with_one_window(config)
    scaling = config["rope_scaling"] or {}
    if scaling.get(_BETA) is None or _ORIGINAL not in scaling:  # transformers could not run an export without them.
        raise ConfigError(f"rope_scaling: expected it to have {_BETA} and {_ORIGINAL}, got {scaling!r:.200}")
    attention = GrowingQueries(sizes, window, strength(scaling, _BETA), count(scaling, _ORIGINAL))
    mlp = GatedMLP(sizes.width, sizes.mlp_width, bias=False, std=sizes.std)
    of_rope = {key: x for key, x in scaling.items() if key not in (_BETA, "max_position_embeddings")}
    rope = Rope.from_config({**config, "rope_scaling": of_rope}, sizes.head_width)
    return decoder(sizes, [DecoderLayer(sizes, attention, mlp)] * sizes.depth, rope)


FAMILY = Family(DEFAULTS, build)
