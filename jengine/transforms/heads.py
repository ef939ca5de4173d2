"""Heads of the user's own, such as a value or a reward, on the final hidden states."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jengine.errors import ConfigError
from jengine.model import Architecture, Blueprint, Part, TensorSpec


def with_heads(architecture: Architecture, modules: Any) -> tuple[Architecture, dict[str, np.ndarray]]:
    """The architecture with these NNX modules as further heads, and their weights, from which training starts."""
    if not isinstance(modules, Mapping) or not all(isinstance(x, str) and x.isidentifier() for x in modules):
        raise ConfigError(f"heads: expected a dict such as {{'value': nnx.Linear(...)}}, got {modules!r:.80}")
    heads: dict[str, Part] = {}
    weights: dict[str, np.ndarray] = {}
    for name, module in modules.items():
        _check(name, module, architecture.sizes.width)
        graph, state = nnx.split(module)
        values = {".".join(map(str, path)): np.array(x[...], np.float32) for path, x in nnx.to_flat_state(state)}
        tensors = tuple((path, TensorSpec(x.shape, dtype=x.dtype)) for path, x in values.items())
        heads[name] = Part.under(f"heads.{name}", Blueprint(graph, jax.tree.structure(state), tensors))
        weights |= {heads[name].names[path]: x for path, x in values.items()}
    return architecture.replace(heads=heads), weights


def _check(name: str, module: Any, width: int) -> None:
    if not isinstance(module, nnx.Module):
        raise ConfigError(f"heads[{name!r}]: expected a Flax NNX module, got {type(module).__name__}")
    for path, x in nnx.to_flat_state(nnx.state(module)):
        if not isinstance(x, nnx.Param):
            where = ".".join(map(str, path))
            raise ConfigError(f"heads[{name!r}]: expected no state but nnx.Param, got {type(x).__name__} at {where}")
    expected = f"heads[{name!r}]: expected a module from [tokens, {width}] to [tokens, ...]"
    tokens = 7
    try:
        result = jax.eval_shape(lambda x: module(x), jax.ShapeDtypeStruct((tokens, width), jnp.float32))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{expected}, and calling it failed: {error}") from None
    if getattr(result, "shape", ())[:1] != (tokens,):
        raise ConfigError(f"{expected}, got {result} for {tokens} tokens")
