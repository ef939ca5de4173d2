"""Nemotron-H and Nemotron 3: each layer is Mamba-2, attention without RoPE, an ungated MLP, or ungated experts."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from jengine.kernels import state_space
from jengine.model import Architecture, Family, Part
from jengine.model.checkpoint_map import Spelling
from jengine_models.layers.attention import SelfAttention
from jengine_models.layers.basic import UngatedMLP
from jengine_models.layers.config import DECODER_DEFAULTS, DecoderConfig, count, factor, flag, require_fixed
from jengine_models.layers.mamba import MAMBA_DEFAULTS, Mamba2, MambaConfig
from jengine_models.layers.moe.config import MOE_DEFAULTS, MoEConfig, SigmoidRouting
from jengine_models.layers.moe.layer import moe_decoder
from jengine_models.layers.moe.ungated import UngatedMixture
from jengine_models.layers.one_mixer import (
    ATTENTION,
    EXPERTS,
    MAMBA,
    MLP,
    PATTERN,
    OneMixerLayer,
    layer_pattern,
    with_pattern,
)

_FIXED = {
    "mlp_hidden_act": "relu2",
    "mamba_hidden_act": "silu",
    # transformers ignores these. Other implementations do not.
    "tie_word_embeddings": False,
    "attention_bias": False,
    "sliding_window": None,
    "n_shared_experts": 1,
    "hidden_dropout": 0,
}
DEFAULTS = {
    **MAMBA_DEFAULTS,
    **MOE_DEFAULTS,
    **_FIXED,
    PATTERN: "ME*-",
    "num_hidden_layers": 4,
    "vocab_size": 131072,
    "hidden_size": 4096,
    "intermediate_size": 21504,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "attention_dropout": 0,
    "max_position_embeddings": 4096,
    "layer_norm_epsilon": 1e-5,
    "initializer_range": 0.02,
    "mlp_bias": False,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 7688,
    "moe_shared_expert_intermediate_size": 7688,
    "moe_latent_size": None,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
    "router_bias_update_speed": 0.001,
}
_SYNONYMS = {"num_local_experts": "n_routed_experts", "mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel"}
_SYNONYMS |= {"mamba_conv_bias": "use_conv_bias", "mamba_dt_limit": "time_step_limit"}
_NAMES = {"model.embed_tokens.weight": "model.embeddings.weight", "model.norm.weight": "model.norm_f.weight"}


def build(config: Mapping[str, Any]) -> Architecture:
    require_fixed(config, _FIXED)
    # The pad token's row trains like any other.
    own = {"rms_norm_eps": factor(config, "layer_norm_epsilon"), "pad_token_id": None}
    sizes = DecoderConfig.read({**DECODER_DEFAULTS, **config, **own})
    pattern, mamba, bias = layer_pattern(config, sizes.depth), MambaConfig.read(config), flag(config, "mlp_bias")
    moe = MoEConfig.read(config, "n_routed_experts", "moe_intermediate_size", layers=pattern.count(EXPERTS))
    latent = None if config["moe_latent_size"] is None else count(config, "moe_latent_size")
    sigmoid = SigmoidRouting.read(config, moe.experts, moe.top_k)
    moe = dataclasses.replace(moe, sigmoid=sigmoid, latent_width=latent, gated=False)
    mixers = {
        MAMBA: Mamba2(sizes, mamba),
        ATTENTION: SelfAttention(sizes, qkv_bias=False, out_bias=False, rotary=False),
        MLP: UngatedMLP(sizes.width, sizes.mlp_width, bias=bias, std=sizes.std),
        EXPERTS: UngatedMixture(sizes, moe, count(config, "moe_shared_expert_intermediate_size"), bias=bias),
    }
    layers = {kind: OneMixerLayer(sizes, mixer) for kind, mixer in mixers.items()}
    decoder = moe_decoder(sizes, moe, [layers[kind] for kind in pattern], lambda _: None)
    return decoder.map_parts(_renamed).replace(
        spellings=functools.partial(_spellings, decoder),
        adapter_prefixes={"backbone.": "model."},
        export_config={PATTERN: pattern},
        logs=[*decoder.reporting.logs, functools.partial(state_space.log_kernel, mamba.state_size, mamba.head_dim)],
        left_out={"mtp.": "the multi-token-prediction layers"},
        left_out_counts={"num_nextn_predict_layers": ["mtp."]} if config.get("num_nextn_predict_layers") else {},
    )


def _renamed(part: Part) -> Part:
    return Part(part.blueprint, {path: _NAMES.get(name, name) for path, name in part.names.items()})


def _spellings(decoder: Architecture, name: str, shape: tuple[int, ...]) -> list[Spelling]:
    """The published files say "backbone" where transformers' modules say "model"."""
    names = name.replace("model.", "backbone.", 1), name
    return [spelling for one in names for spelling in decoder.checkpoint.spellings(one, shape)]


FAMILY = Family(DEFAULTS, build, synonyms=_SYNONYMS, respell=with_pattern)
