"""The arguments with which vLLM 0.35 takes an adapter. It works none of them out from the adapter's config."""

from collections.abc import Mapping
from typing import Any

_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # The only values of `max_lora_rank`.


def how_to_serve(adapter_config: Mapping[str, Any]) -> str:
    rank = max([adapter_config["r"], *adapter_config.get("rank_pattern", {}).values()])
    experts = adapter_config.get("target_parameters", [])
    if rank > _RANKS[-1]:
        return f"vLLM takes no rank above {_RANKS[-1]}, so serve the merged model"
    if any(name.endswith(".up_proj") for name in experts):  # It would cut their update in two, for a gate and an up.
        return "vLLM takes no fused adapter of experts without a gate, so serve the merged model"
    engine = f"enable_lora=True, max_lora_rank={min(allowed for allowed in _RANKS if allowed >= rank)}"
    if not experts:
        return f"vLLM needs LLM(..., {engine})"
    return (
        f"vLLM needs LLM(..., {engine}, enable_mixed_moe_lora_format=True) and LoRARequest(..., is_3d_lora_weight=True)"
    )
