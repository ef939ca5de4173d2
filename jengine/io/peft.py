"""PEFT's adapter folders."""

import json
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jengine.errors import ConfigError, require_positive
from jengine.io.hub import locate, read_json
from jengine.io.tensors import listing, open_tensors
from jengine.model import Architecture, Model
from jengine.transforms.lora import Lora, with_adapters

logger = logging.getLogger(__name__)
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# What the adapter was trained with, in place of the base's own.
TEMPLATE, OVERRIDES = "chat_template.jinja", "base_overrides.json"
_PREFIX = "base_model.model."
# Each of these makes the adapter something other than W + scale · B·A.
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "fan_in_fan_out", "rank_pattern", "alpha_pattern"),
    *("modules_to_save", "trainable_token_indices", "layer_replication", "alora_invocation_tokens"),
    *("arrow_config", "kasa_config"),
)
# Other starts, such as PiSSA, also change the base.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def read_overrides(name_or_folder: Any) -> dict[str, Any]:
    file = locate(name_or_folder, (CONFIG, OVERRIDES)) / OVERRIDES
    return read_json(file) if file.exists() else {}


def read_adapter(name_or_folder: Any, base: Architecture) -> tuple[Architecture, Lora, dict[str, np.ndarray]]:
    """The base with the adapter, its settings, and its weights. What it adapts is told by its tensors."""
    folder = locate(name_or_folder, (CONFIG, WEIGHTS))
    rank, alpha, doubled = _settings(folder / CONFIG)
    with open_tensors(folder / WEIGHTS) as file:
        stored = {name: file.get_tensor(name).astype(np.float32) for name in file.keys()}  # noqa: SIM118
    modules = {name.removeprefix(_PREFIX).rpartition(".lora_")[0] for name in stored}
    adaptable = {name: spec for name, spec in base.tensors.items() if "adapter" in spec.accepts}
    held = [name for name, module in _modules(base, adaptable).items() if module in modules]
    if not held:
        raise ConfigError(f"{folder}: the adapter fits no layer of this model; it {listing('has', set(stored))}")
    targets = [name.removesuffix(".weight") for name in held if not adaptable[name].by_expert]
    lora = Lora(rank, alpha, targets, experts=len(targets) < len(held))
    architecture = with_adapters(base, lora, {name: 2 * rank for name in held if doubled and _is_fused(name)})
    names = _stored_names(architecture)
    missing, unused = set(names.values()) - set(stored), set(stored) - set(names.values())
    if missing or unused:
        problems = filter(None, (listing("lacks", missing), listing("has the unused", unused)))
        raise ConfigError(f"{folder}: the adapter {' and '.join(problems)}")
    weights = {}
    for name, key in names.items():
        shape = architecture.tensors[name].shape
        if stored[key].shape != (expected := _folded(name, np.broadcast_to(np.int8(0), shape)).shape):
            raise ConfigError(f"{folder}: tensor {key!r}: expected the shape {expected}, got {stored[key].shape}")
        weights[name] = _unfolded(name, stored[key], shape)
    return architecture, lora, weights


def own_template(adapter: str) -> Path | None:
    """The chat template that an adapter was trained with, if that was not its base's."""
    template = locate(adapter, (CONFIG, TEMPLATE)) / TEMPLATE
    return template if template.exists() else None


def adapter_tensors(architecture: Architecture, weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    names = _stored_names(architecture)
    return {key: np.ascontiguousarray(_folded(name, weights[name])) for name, key in names.items()}


def adapter_config(model: Model) -> dict[str, Any]:
    architecture, lora = model.architecture, model.lora
    assert lora is not None
    experts = [name for name in architecture.tuning.adapters if architecture.tensors[name].by_expert]
    ranks = {architecture.tensors[a].shape[-2] for a, _ in architecture.tuning.adapters.values()}
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model.origin,
        "r": int(lora.rank),
        "lora_alpha": int(lora.alpha) if lora.alpha == int(lora.alpha) else float(lora.alpha),
        "lora_dropout": 0.0,
        "bias": "none",
        # Whole names, because PEFT takes a bare "down_proj" for the experts' too.
        "target_modules": [
            name.removesuffix(".weight") for name in architecture.tuning.adapters if name not in experts
        ],
        **({"target_parameters": [_in_transformers(architecture, name) for name in experts]} if experts else {}),
        **({} if ranks == {lora.rank} else _doubled(lora.rank, lora.alpha)),
    }


def _doubled(rank: int, alpha: float) -> dict[str, Any]:
    """Asked for the experts' gate and up by name, PEFT gives their fused tensor twice the rank at the same scale."""
    return {"rank_pattern": {r".*\.gate_up_proj": 2 * rank}, "alpha_pattern": {r".*\.gate_up_proj": 2 * alpha}}


def _is_fused(name: str) -> bool:
    return name.endswith(".gate_up_proj")


def _settings(path: Path) -> tuple[int, float, bool]:
    """The rank, alpha, and whether the experts' fused tensor has both `_doubled`."""
    config = read_json(path)
    rank, alpha = config.get("r", 8), config.get("lora_alpha", 8)
    require_positive(f"{path}: r", rank, integer=True)
    require_positive(f"{path}: lora_alpha", alpha)
    patterns = _doubled(rank, alpha)
    if doubled := not config.get("use_rslora") and all(config.get(key) == x for key, x in patterns.items()):
        config |= dict.fromkeys(patterns)
    if isinstance(parameters := config.get("target_parameters"), list) and len(parameters) == 1:
        raise ConfigError(f"{path}: target_parameters: expected the experts' gate_up_proj and down_proj together")
    plain = {"peft_type": ("LORA",), "bias": ("none", None), "init_lora_weights": (*_PLAIN_STARTS, None)}
    unsupported = [key for key, values in plain.items() if config.get(key) not in values]
    unsupported += [key for key in _VARIANTS if config.get(key)]
    if unsupported:
        key = unsupported[0]
        raise ConfigError(f"{path}: only plain LoRA is supported, and {key} is {json.dumps(config.get(key)):.80}")
    if config.get("lora_dropout"):
        logger.warning("the adapter was trained with dropout, which is left out here")
    return rank, alpha * math.sqrt(rank) if config.get("use_rslora") else alpha, doubled


def _in_transformers(architecture: Architecture, name: str) -> str:
    return next(iter(architecture.checkpoint.spellings(name, architecture.tensors[name].shape)[-1]))


def _modules(architecture: Architecture, adapted: Any) -> dict[str, str]:
    """Where PEFT keeps each tensor's adapter. It wraps the experts once for each tensor, the first innermost."""
    modules = {name: _in_transformers(architecture, name).rpartition(".")[0] for name in adapted}
    return {name: f"{module}.base_layer" if _is_fused(name) else module for name, module in modules.items()}


def _stored_names(architecture: Architecture) -> dict[str, str]:
    return {
        name: f"{_PREFIX}{module}.lora_{side}.weight"
        for adapted, module in _modules(architecture, architecture.tuning.adapters).items()
        for side, name in zip("AB", architecture.tuning.adapters[adapted], strict=True)
    }


def _folded(name: str, x: np.ndarray) -> np.ndarray:
    """PEFT holds the experts' A as [experts · rank, in], and their B as [out, rank · experts]."""
    if x.ndim == 2:
        return x
    return x.reshape(-1, x.shape[2]) if ".lora_A." in name else x.transpose(1, 2, 0).reshape(x.shape[1], -1)


def _unfolded(name: str, x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if len(shape) == 2 or ".lora_A." in name:
        return x.reshape(shape)
    return x.reshape(*shape[1:], shape[0]).transpose(2, 0, 1)
