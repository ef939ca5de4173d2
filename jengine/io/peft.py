"""PEFT's adapter folders."""

import json
import logging
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jengine.errors import ConfigError, require_choice, require_positive
from jengine.io import peft_tables
from jengine.io.hub import TOKENIZER_FILES, locate, read_json
from jengine.io.peft_tables import PREFIX
from jengine.io.stored import TensorFile
from jengine.io.tensors import listing
from jengine.model import Architecture, Model
from jengine.model.loaded import WeightSource, require_finite
from jengine.transforms.lora import Lora, with_adapters
from jengine.transforms.quantise import CHOICES
from jengine.transforms.tables import tables_of, trained_ids

logger = logging.getLogger(__name__)
Arrays = dict[str, np.ndarray]
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# The updates of layers that PEFT and vLLM do not run, and for whose names they would refuse the adapter.
PREDICTOR_WEIGHTS = "predictor/predictor.safetensors"
# What the adapter was trained with, in place of the base's own.
TEMPLATE, OVERRIDES = "chat_template.jinja", "base_overrides.json"
QUANTIZE = "base_quantize.json"  # How the base was held.
# Each of these makes the adapter something other than W + scale · B·A.
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "fan_in_fan_out", "rank_pattern", "alpha_pattern"),
    *("layer_replication", "alora_invocation_tokens", "arrow_config", "kasa_config", "monteclora_config"),
)
# Other starts, such as PiSSA, also change the base.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def read_overrides(name_or_folder: Any) -> dict[str, Any]:
    file = locate(name_or_folder, (CONFIG, OVERRIDES)) / OVERRIDES
    return read_json(file) if file.exists() else {}


def read_quantize(name_or_folder: Any) -> str | None:
    """The `quantize` that an adapter was trained with."""
    file = locate(name_or_folder, (CONFIG, QUANTIZE)) / QUANTIZE
    if not file.exists():
        return None
    quantize = read_json(file).get("quantize")
    require_choice(f"{file}: quantize", quantize, CHOICES)
    return quantize


def locate_adapter(name_or_folder: Any) -> Path:
    return locate(name_or_folder, (CONFIG, WEIGHTS, PREDICTOR_WEIGHTS, TEMPLATE, QUANTIZE, *TOKENIZER_FILES))


def vocab_size(folder: Path, base: Architecture) -> int:
    """More than the base's, if the adapter was trained with more tokens."""
    config, file = read_json(folder / CONFIG), TensorFile(folder / WEIGHTS)
    shapes = {_in_whole(base, name): tensor.shape for name, tensor in file.tensors().items()}
    return peft_tables.rows_needed(config, shapes, base)


def read_adapter(
    folder: Path, base: Architecture, source: WeightSource | None
) -> tuple[Architecture, Lora, dict[str, np.ndarray]]:
    """The base with the adapter, its settings, and its weights. What it adapts is told by its tensors."""
    rank, alpha, doubled = _settings(folder / CONFIG)
    config = read_json(folder / CONFIG)
    stored: Arrays = {}
    for path in (folder / WEIGHTS, *folder.glob(PREDICTOR_WEIGHTS)):
        with TensorFile(path).open() as content:
            stored |= {_in_whole(base, name): content.get_tensor(name) for name in content.keys()}  # noqa: SIM118
    for name, x in stored.items():
        require_finite(folder, name, x)
    if unrun := {name for name in stored if name.removeprefix(PREFIX).startswith(tuple(base.checkpoint.left_out))}:
        logger.warning("leaving out what the model does not run: the adapter %s", listing("has the", unrun))
        stored = {name: x for name, x in stored.items() if name not in unrun}
    rows, weights = peft_tables.read_rows(folder, config, stored, base, source)
    stored = {name: stored[name].astype(np.float32) for name in stored.keys() - peft_tables.table_keys(base)}
    modules = {name.removeprefix(PREFIX).rpartition(".lora_")[0] for name in stored}
    adaptable = [*(name for name, spec in base.tensors.items() if "adapter" in spec.accepts), *tables_of(base)]
    held = [name for name, module in _modules(base, adaptable).items() if module in modules]
    if single := {x for x in modules - {*_modules(base, held).values()} if re.search(r"\.experts\.\d+\.", x)}:
        raise ConfigError(
            f"{folder}: the adapter has a module for each expert, such as {min(single)!r}, and only the fused form of "
            "PEFT's target_parameters is read; merge it into its base with PEFT, and load that model"
        )
    if not held:
        raise ConfigError(f"{folder}: the adapter fits no layer of this model; it {listing('has', set(stored))}")
    targets = [name.removesuffix(".weight") for name in held if not _of_experts(base, name)]
    lora = Lora(rank, alpha, targets, experts=len(targets) < len(held), tokens=trained_ids(rows))
    architecture = with_adapters(base, lora, {name: 2 * rank for name in held if doubled and _is_fused(name)}, rows)
    names = _stored_names(architecture)
    missing, unused = set(names.values()) - set(stored), set(stored) - set(names.values())
    if missing or unused:
        problems = filter(None, (listing("lacks", missing), listing("has the unused", unused)))
        raise ConfigError(f"{folder}: the adapter {' and '.join(problems)}")
    for name, key in names.items():
        shape = architecture.tensors[name].shape
        if stored[key].shape != (expected := _folded(key, np.broadcast_to(np.int8(0), shape)).shape):
            raise ConfigError(f"{folder}: tensor {key!r}: expected the shape {expected}, got {stored[key].shape}")
        weights[name] = _unfolded(key, stored[key], shape)
    if config.get("ensure_weight_tying") and base.checkpoint.aliases.keys() & held:
        logger.warning("the adapter ties the updates of the embedding and the head, which train apart here")
    return architecture, lora, weights


def _in_whole(base: Architecture, key: str) -> str:
    for short, own in base.checkpoint.adapter_prefixes.items():
        if key.startswith(PREFIX + short):
            return PREFIX + own + key.removeprefix(PREFIX + short)
    return key


def own_template(adapter: str) -> Path | None:
    """The chat template that an adapter was trained with, if that was not its base's."""
    template = locate(adapter, (CONFIG, TEMPLATE)) / TEMPLATE
    return template if template.exists() else None


def adapter_tensors(architecture: Architecture, read: Callable[[str], np.ndarray]) -> tuple[Arrays, Arrays]:
    """Those for `WEIGHTS`, and those for `PREDICTOR_WEIGHTS`."""
    apart = _of_predictors(architecture)
    usual: Arrays = {}
    predictors: Arrays = {}
    for name, key in _stored_names(architecture).items():
        (predictors if name in apart else usual)[key] = np.ascontiguousarray(_folded(key, read(name)))
    return usual | peft_tables.rows_tensors(architecture, read), predictors


def _of_predictors(architecture: Architecture) -> set[str]:
    return {name for part in architecture.layers[len(architecture.sampled_layers) :] for name in part.names.values()}


def adapter_config(model: Model) -> dict[str, Any]:
    architecture, lora = model.architecture, model.lora
    assert lora is not None
    apart = _of_predictors(architecture)
    adapted = [name for name in architecture.tuning.adapters if name not in apart]
    experts = [name for name in adapted if _of_experts(architecture, name)]
    ranks = {architecture.tensors[a].shape[-2] for a, _ in architecture.tuning.adapters.values()}
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model.origin,
        **({} if model.commit is None else {"revision": model.commit}),
        "r": int(lora.rank),
        "lora_alpha": int(lora.alpha) if lora.alpha == int(lora.alpha) else float(lora.alpha),
        "lora_dropout": 0.0,
        "bias": "none",
        # Whole names, because PEFT takes a bare "down_proj" for the experts' too.
        "target_modules": [name.removesuffix(".weight") for name in adapted if name not in experts],
        **({"target_parameters": [_in_transformers(architecture, name) for name in experts]} if experts else {}),
        **({} if ranks == {lora.rank} else _doubled(lora.rank, lora.alpha)),
        **peft_tables.rows_config(architecture),
    }


def _doubled(rank: int, alpha: float) -> dict[str, Any]:
    """Asked for the experts' gate and up by name, PEFT gives their fused tensor twice the rank at the same scale."""
    return {"rank_pattern": {r".*\.gate_up_proj": 2 * rank}, "alpha_pattern": {r".*\.gate_up_proj": 2 * alpha}}


def _of_experts(architecture: Architecture, name: str) -> bool:
    return name in architecture.tensors and architecture.tensors[name].by_expert


def _is_fused(name: str) -> bool:
    return name.endswith(".gate_up_proj")


def _is_inner(name: str) -> bool:
    """Whether it is the first of the experts' two tensors."""
    return name.endswith((".gate_up_proj", ".up_proj"))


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
        raise ConfigError(
            f"{path}: target_parameters: expected the experts' gate_up_proj, or up_proj, and down_proj together"
        )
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
    if name in architecture.checkpoint.aliases:
        return name
    return next(iter(architecture.checkpoint.spellings(name, architecture.tensors[name].shape)[-1]))


def _modules(architecture: Architecture, adapted: Any) -> dict[str, str]:
    """Where PEFT keeps each tensor's adapter. It wraps the experts once for each tensor, the first innermost."""
    modules = {name: _in_transformers(architecture, name).rpartition(".")[0] for name in adapted}
    return {name: f"{module}.base_layer" if _is_inner(name) else module for name, module in modules.items()}


def _stored_names(architecture: Architecture) -> dict[str, str]:
    """PEFT holds an embedding's update transposed, so its A is our B."""
    looked_up = {name for name, table in tables_of(architecture).items() if table.part == "embed"}
    ends = {False: ("lora_A.weight", "lora_B.weight"), True: ("lora_embedding_B", "lora_embedding_A")}
    return {
        name: f"{PREFIX}{module}.{end}"
        for adapted, module in _modules(architecture, architecture.tuning.adapters).items()
        for end, name in zip(ends[adapted in looked_up], architecture.tuning.adapters[adapted], strict=True)
    }


def _folded(key: str, x: np.ndarray) -> np.ndarray:
    """PEFT holds the experts' A as [experts · rank, in], and their B as [out, rank · experts]."""
    if x.ndim == 2:
        return x.T if ".lora_embedding_" in key else x
    return x.reshape(-1, x.shape[2]) if ".lora_A." in key else x.transpose(1, 2, 0).reshape(x.shape[1], -1)


def _unfolded(key: str, x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if len(shape) == 2:
        return _folded(key, x)
    return x.reshape(shape) if ".lora_A." in key else x.reshape(*shape[1:], shape[0]).transpose(2, 0, 1)
