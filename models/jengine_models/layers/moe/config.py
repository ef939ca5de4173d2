"""The settings of a model's expert layers, read from a Hugging Face config."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, get_args

from jengine.errors import ConfigError, require_choice
from jengine.model import Scope
from jengine_models.layers.config import count, factor, flag, strength

# Keys of every MoE family. All but the first are jengine's own.
MOE_DEFAULTS: dict[str, Any] = {
    "router_aux_loss_coef": None,
    "router_balance_loss_coef": None,
    "router_z_loss_coef": 0.0,
    "router_loss_scope": "datum",
}
_MAX_EXPERTS = 2**17  # In all layers together. A checkpoint has names for each.


class SigmoidRouting(NamedTuple):
    """A token chooses by biased sigmoid scores, among the experts of its best `kept_groups` groups."""

    groups: int
    kept_groups: int
    scale: float
    bias_speed: float

    @classmethod
    def read(cls, config: Mapping[str, Any], experts: int, top_k: int) -> "SigmoidRouting":
        groups, kept = (1 if config[key] is None else count(config, key) for key in ("n_group", "topk_group"))
        if experts % groups or (groups > 1 and experts < 2 * groups):
            raise ConfigError(f"n_group: expected equal groups of at least 2 of the {experts} experts, got {groups}")
        if not (least := -(-top_k * groups // experts)) <= kept <= groups:
            raise ConfigError(f"topk_group: expected {least} to {groups}, to choose {top_k} experts from, got {kept}")
        return cls(groups, kept, factor(config, "routed_scaling_factor"), strength(config, "router_bias_update_speed"))


@dataclasses.dataclass(frozen=True)
class MoEConfig:
    experts: int
    top_k: int
    expert_width: int
    normalize: bool  # Whether a token's k weights are scaled to add up to 1.
    balance_coef: float
    z_coef: float
    scope: Scope
    sigmoid: SigmoidRouting | None = None  # None for softmax scores.
    latent_width: int | None = None  # Of the rows that the experts take, where it is not the model's.
    gated: bool = True

    @classmethod
    def read(
        cls,
        config: Mapping[str, Any],
        experts_key: str,
        width_key: str,
        *,
        layers: int,
        top_k_key: str = "num_experts_per_tok",
    ) -> "MoEConfig":
        """`layers` of the model's layers have experts."""
        experts, top_k = count(config, experts_key), count(config, top_k_key)
        if experts * layers > _MAX_EXPERTS:
            raise ConfigError(
                f"{experts_key}: expected at most {_MAX_EXPERTS:,} in all, got {experts} in {layers} layers"
            )
        if top_k > experts:
            raise ConfigError(f"{top_k_key}: expected at most {experts_key}={experts}, got {top_k}")
        require_choice("router_loss_scope", config["router_loss_scope"], get_args(Scope))
        # transformers does not divide by top-k, and averages over the layers where jengine adds them up.
        balance = strength(config, "router_aux_loss_coef") * top_k / max(layers, 1)
        if config["router_balance_loss_coef"] is not None:
            balance = strength(config, "router_balance_loss_coef")
        return cls(
            experts,
            top_k,
            count(config, width_key),
            flag(config, "norm_topk_prob"),
            balance,
            strength(config, "router_z_loss_coef"),
            config["router_loss_scope"],
        )


def sparse_layers(config: Mapping[str, Any], depth: int) -> list[bool]:
    """Every `decoder_sparse_step`-th layer has experts, unless it is among the `mlp_only_layers`."""
    step = count(config, "decoder_sparse_step")
    dense = [] if config["mlp_only_layers"] is None else config["mlp_only_layers"]
    if not isinstance(dense, list | tuple) or any(type(layer) is not int for layer in dense):
        raise ConfigError(f"mlp_only_layers: expected a list of layer numbers, got {dense!r}")
    return [layer not in dense and (layer + 1) % step == 0 for layer in range(depth)]
