"""load_model."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jengine.errors import ConfigError, require_choice
from jengine.fp8.convert import RECIPES, with_fp8
from jengine.io.hub import WEIGHT_FILES, locate
from jengine.io.model_config import read_config
from jengine.io.peft import read_adapter, read_overrides
from jengine.io.tensors import SafetensorsSource
from jengine.kernels import transformer_engine
from jengine.kernels.fp8 import Recipe, product
from jengine.model import Model
from jengine.transforms.freeze import with_frozen
from jengine.transforms.heads import with_heads
from jengine.transforms.lora import Lora, with_adapters


def load_model(
    name_or_folder: str | os.PathLike[str],
    *,
    dtype: Any = None,
    pretrained: bool = True,
    fp8: str | None = None,
    lora: Lora | str | os.PathLike[str] | None = None,
    heads: Mapping[str, Any] | None = None,
    freeze: str | Sequence[str] = (),
    kernels: str = "auto",
    **config_overrides: Any,
) -> Model:
    """Open a Hugging Face model. No weight is read until `engine.init`.

    Args:
        name_or_folder: A name on the Hub, or a folder with config.json and safetensors.
        dtype: The compute type. By default, bfloat16 on a GPU and float32 on a CPU.
        pretrained: False gives random weights, and needs only config.json.
        fp8: "delayed" or "current" runs the layers' linears in FP8, with that scaling.
        lora: Freezes the model and adds an adapter: a new one for a `Lora`, or PEFT's from a folder or the Hub.
        heads: Flax NNX modules on the final hidden states, by name.
        freeze: Patterns of the names of tensors that do not train.
        kernels: "te" selects Transformer Engine.
        **config_overrides: Values that replace those of config.json.

    Returns:
        The architecture, and where its weights lie.

    Raises:
        ConfigError: If the files cannot be read, or the model or a setting is not supported.
    """
    if fp8 is not None:
        require_choice("fp8", fp8, RECIPES)
    if not isinstance(lora, Lora | str | os.PathLike | None):
        raise ConfigError(f"lora: expected a jengine.Lora or an adapter's folder, got {lora!r}")
    if dtype is None:
        dtype = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    dtype = float_type(dtype, ("float32", "bfloat16"))
    require_choice("kernels", kernels, ("auto", "te"))
    if kernels == "te":
        transformer_engine.require(jax.local_devices()[0], dtype, with_fp8=fp8 is not None)
    folder = locate(name_or_folder)
    overrides = config_overrides if isinstance(lora, Lora | None) else read_overrides(lora) | config_overrides
    config, family = read_config(folder, overrides)
    architecture = base = family.build(family.with_defaults(config))
    preset: dict[str, Any] = {}
    if isinstance(lora, Lora):
        architecture = with_adapters(base, lora)
    elif lora is not None:
        architecture, lora, preset = read_adapter(lora, base)
    if heads is not None:
        architecture, weights = with_heads(architecture, heads)
        preset |= weights
    architecture = with_frozen(architecture, freeze)
    if fp8 is not None:
        delayed = fp8 == "delayed"
        recipe = transformer_engine.recipe(delayed) if kernels == "te" else Recipe(delayed, product)
        architecture = with_fp8(architecture, recipe, config.get("text_config", config).get("bos_token_id"))
    # The weights are downloaded last, once the config is known to be usable.
    source = SafetensorsSource(locate(name_or_folder, WEIGHT_FILES), base) if pretrained else None
    return Model(str(name_or_folder), config, architecture, dtype, folder, source, lora, preset, overrides, kernels)


def float_type(dtype: Any, choices: tuple[str, ...]) -> jnp.dtype:
    try:
        name = jnp.dtype(dtype).name
    except TypeError:
        name = dtype
    require_choice("dtype", name, choices)
    return jnp.dtype(name)
