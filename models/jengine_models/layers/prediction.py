"""Multi-token prediction: a layer after the last, which learns the token after next (arXiv:2412.19437)."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jengine.errors import ConfigError
from jengine.model import Architecture, Blueprint, Context, LayerOutput, Part
from jengine_models.layers.basic import Linear, RMSNorm
from jengine_models.layers.config import DecoderConfig, strength
from jengine_models.layers.decoder import DecoderLayer, Embedding

_COEF = "mtp_loss_coef"
PREDICTION_DEFAULTS: dict[str, Any] = {_COEF: 0.0}  # The key is jengine's own.
# The name of the loss, and of a carried value: the embedded tokens, until the prediction takes their place.
_LOSS = "mtp_loss"


def predicts(config: Mapping[str, Any], *count_keys: str) -> bool:
    """Whether the layer is to train. The `count_keys` are those under which a config may count such layers."""
    if not strength(config, _COEF):
        return False
    for key in count_keys:
        if config.get(key, 1) != 1:
            raise ConfigError(f"{_COEF}: expected one multi-token-prediction layer, but {key} is {config[key]!r:.80}")
    return True


class _CarryingEmbedding(Embedding):
    def __call__(self, context: Context) -> LayerOutput:
        rows: Any = super().__call__(context)
        return LayerOutput(rows, carried={_LOSS: context.with_images(rows)})


class PredictionLayer(DecoderLayer):
    """It joins a token's final hidden state with the next token's embedding, and leaves the hidden states alone."""

    def __init__(
        self,
        sizes: DecoderConfig,
        attention: Callable[[jax.Array, Context], jax.Array],
        mlp: Callable[[jax.Array, Context], LayerOutput],
    ) -> None:
        super().__init__(sizes, attention, mlp)
        norms = (RMSNorm(sizes.width, sizes.eps, sizes.norm_offset) for _ in range(4))
        self.final_norm, self.hnorm, self.enorm, self.norm = norms
        # Checkpoints in FP8 leave it out too.
        self.eh_proj = Linear(2 * sizes.width, sizes.width, bias=False, std=sizes.std, scalable=False)

    @jax.named_scope("mtp")
    def __call__(self, x: jax.Array, context: Context) -> LayerOutput:
        embedded = context.following(context.carried[_LOSS])
        joined = self.eh_proj(jnp.concatenate([self.enorm(embedded), self.hnorm(self.final_norm(x))], axis=1))
        # A Datum's last token has no next one, so the router takes it for padding.
        tokens = dataclasses.replace(context.tokens, datum=context.following(context.tokens.datum + 1) - 1)
        output = super().__call__(joined, dataclasses.replace(context, tokens=tokens))
        return dataclasses.replace(output, hidden=x, carried={_LOSS: self.norm(output.hidden)})


def with_prediction(
    config: Mapping[str, Any], sizes: DecoderConfig, decoder: Architecture, prefix: str, names: Mapping[str, str]
) -> Architecture:
    """Train the `decoder`'s last layer, a PredictionLayer. Its modules lie under `prefix`, unless `names` has them."""
    *layers, last = decoder.layers
    modules = {**names, "final_norm": decoder.head.names["norm.weight"].removesuffix(".weight")}

    def stored(path: str) -> str:
        module, _, rest = path.partition(".")
        return f"{modules[module]}.{rest}" if module in modules else f"{prefix}.{path}"

    return decoder.replace(
        embed=Part(Blueprint.of(_CarryingEmbedding(sizes)), decoder.embed.names),
        layers=[*layers, Part(last.blueprint, {path: stored(path) for path in last.names})],
        lookahead={_LOSS: strength(config, _COEF)},
        auxiliary_gradient=True,
        training_keys=[_COEF],
        flops_per_token=lambda keys: decoder.sizes.flops_per_token(keys) + 6 * sizes.vocab_size * sizes.width,
    )
