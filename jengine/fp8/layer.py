"""A layer whose linears run in FP8."""

import dataclasses
import functools
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jengine.kernels import fp8
from jengine.kernels.fp8 import INPUT, Recipe
from jengine.model import Context, LayerOutput, derived

HISTORY_STEPS = 16


class Scaling(Protocol):
    """How one linear multiplies. Linears that read the same input may share what the first one's `round` gives."""

    def round(self, x: jax.Array) -> Any: ...

    def linear(self, rounded: Any, x: jax.Array, weight: jax.Array) -> jax.Array: ...


def scaling_of(module: nnx.Module, tensor: str) -> Scaling | None:
    """A module must ask this for each tensor that it declares `scalable`, and multiply by that tensor once."""
    return getattr(module, f"{tensor}_scaling", None)


def attach(layer: nnx.Module, path: str, scaling: Scaling) -> None:
    """For one run of a layer that was just bound. It goes round Flax, as it is no part of the layer's state."""
    owner, _, tensor = path.rpartition(".")
    owners = {".".join(map(str, at)): node for at, node in nnx.iter_graph(layer)}
    vars(owners[owner])[f"{tensor}_scaling"] = scaling


class ScaledLayer(nnx.Module):
    def __init__(self, layer: nnx.Module, recipe: Recipe, paths: tuple[str, ...], fixed: frozenset[str]) -> None:
        """`paths` are the weights that run in FP8, each with a row of scales.

        The `fixed` ones are cast here, because they have no master, and an export must not find them rounded.
        """
        self.layer, self.recipe, self.paths, self.fixed = layer, recipe, paths, fixed
        self.scales = derived(len(paths), 3, observed=recipe.delayed)
        self.history = derived(len(paths), 3, HISTORY_STEPS) if recipe.delayed else None

    def __call__(self, x: jax.Array, context: Context) -> LayerOutput:
        scaling = functools.partial(_Scaling, self.recipe, context.tokens.datum >= 0)
        for path, scales in zip(self.paths, self.scales[...], strict=True):
            attach(self.layer, path, scaling(scales, path in self.fixed))
        return self.layer(x, context)


@dataclasses.dataclass(frozen=True, eq=False)
class _Scaling:
    recipe: Recipe
    real: jax.Array
    scales: jax.Array
    fixed: bool

    def round(self, x: jax.Array) -> fp8.Rounded:
        x, scales = lax.stop_gradient((x, self.scales))
        maximum = fp8.largest(jnp.where(self.real[:, None], x, 0))
        return fp8.Rounded.of(x, maximum, scales[INPUT] if self.recipe.delayed else None, fp8.E4M3)

    def linear(self, rounded: fp8.Rounded, x: jax.Array, weight: jax.Array) -> jax.Array:
        return fp8.linear(self.recipe, not self.fixed, x, rounded, weight, self.scales)
