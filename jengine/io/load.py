"""load_model."""

import os
from typing import Any

import jax
import jax.numpy as jnp

from jengine.errors import ConfigError, require_choice
from jengine.io.hub import WEIGHT_FILES, locate
from jengine.io.model_config import read_config
from jengine.io.tensors import SafetensorsSource
from jengine.model import Model


def load_model(
    name_or_folder: str | os.PathLike[str],
    *,
    dtype: Any = None,
    pretrained: bool = True,
    fp8: str | None = None,
    lora: Any = None,
    **config_overrides: Any,
) -> Model:
    """An architecture and where its weights lie; `engine.init` reads them.

    `dtype` is the compute type: by default bfloat16 on a GPU and float32 on a CPU. `pretrained=False` needs only
    config.json and gives random weights. Other keywords override keys of config.json.
    """
    for setting, value in (("fp8", fp8), ("lora", lora)):
        if value is not None:
            raise ConfigError(f"{setting}: not supported yet, so expected None, got {value!r}")
    if dtype is None:
        dtype = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    dtype = float_type(dtype, ("float32", "bfloat16"))
    folder = locate(name_or_folder)
    config, family = read_config(folder, config_overrides)
    architecture = family.build({**family.defaults, **config})
    # The weights are downloaded last, once the config is known to be usable.
    source = SafetensorsSource(locate(name_or_folder, WEIGHT_FILES), architecture) if pretrained else None
    return Model(str(name_or_folder), config, architecture, dtype, folder, source)


def float_type(dtype: Any, choices: tuple[str, ...]) -> jnp.dtype:
    try:
        name = jnp.dtype(dtype).name
    except TypeError:
        name = dtype
    require_choice("dtype", name, choices)
    return jnp.dtype(name)
