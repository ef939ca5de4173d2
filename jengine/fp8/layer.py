"""A layer whose linears run in FP8."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jengine.kernels import fp8, fp8_mlp
from jengine.kernels.fp8 import Recipe
from jengine.kernels.matmul import Multiply
from jengine.kernels.mlp import Gate
from jengine.model import Context, LayerOutput, derived
from jengine.model.linear import LinearOp, attach, op_of

HISTORY_STEPS = 16


class Scaling(abc.ABC):
    """A LinearOp that rounds its input first. Linears that read the same input share the first one's rounding."""

    @abc.abstractmethod
    def round(self, x: jax.Array) -> Any: ...

    @abc.abstractmethod
    def linear(self, rounded: Any, x: jax.Array, weight: jax.Array) -> jax.Array: ...

    def multiply(self, inner: Multiply, shared: dict[str, Any], x: jax.Array, weight: jax.Array) -> jax.Array:
        if "rounded" not in shared:
            shared["rounded"] = self.round(x)
        return self.linear(shared["rounded"], x, weight)


def scaling_of(module: nnx.Module, tensor: str) -> Scaling | None:
    """For a module that does not multiply by a `scalable` tensor through `apply_linear`. It must multiply once."""
    return op_of(module, tensor, "scaling")


def scaled_mlp(
    x: jax.Array, weights: Sequence[jax.Array], scalings: Sequence[Any], activation: Gate
) -> jax.Array | None:
    """As `gated_mlp`, given the `scaling_of` each of the `weights`. None unless all three run in FP8."""
    if not all(isinstance(one, _Fp8) for one in scalings):
        return None
    first, scales = scalings[0], [one.scales for one in scalings]
    weights = [weight.astype("float32") for weight in weights]
    # Under LoRA all weights are the base's, and otherwise none.
    return fp8_mlp.gated_mlp(first.recipe, first.already_cast, x, first.real[len(x)], weights, scales, activation)


def expert_scales(module: nnx.Module, gate_up: str, down: str) -> jax.Array | None:
    """`Experts.fp8_scales`, for the module's two `scalable` stacks of these names."""
    scalings = [op_of(module, tensor, "scaling") for tensor in (gate_up, down)]
    return jnp.stack([one.scales for one in scalings]) if isinstance(scalings[0], _Fp8) else None


class ScaledLayer(nnx.Module):
    def __init__(self, layer: nnx.Module, recipe: Recipe, paths: tuple[str, ...], base: frozenset[str]) -> None:
        """`paths` are the weights that run in FP8, each with a row of scales.

        Those of LoRA's `base` are cast here, because they have no master, and an export must not find them rounded.
        """
        self.layer, self.recipe, self.paths, self.base = layer, recipe, paths, base
        self.scales = derived(len(paths), 3, observed=recipe.delayed)
        self.history = derived(len(paths), 3, HISTORY_STEPS) if recipe.delayed else None

    def __call__(self, x: jax.Array, context: Context) -> LayerOutput:
        gathered = [] if context.tensor_mixer is None else [context.tensor_mixer.tokens]
        real = {len(tokens.datum): tokens.datum >= 0 for tokens in (context.tokens, *gathered)}
        scalings: dict[str, LinearOp] = {
            path: _Fp8(self.recipe, real, scales, already_cast=path not in self.base)
            for path, scales in zip(self.paths, self.scales[...], strict=True)
        }
        attach(self.layer, "scaling", scalings)
        # A scale covers the whole micro-batch, and the maxima of tiles would be added up.
        return self.layer(x, dataclasses.replace(context, tile=None))


@dataclasses.dataclass(frozen=True, eq=False)
class _Fp8(Scaling):
    recipe: Recipe
    real: dict[int, jax.Array]  # Which tokens are not padding, by their number: a tensor axis gathers more of them.
    scales: jax.Array
    already_cast: bool  # Whether the compute copy of the weight is in FP8.

    def round(self, x: jax.Array) -> fp8.Fp8Tensor:
        return fp8.round_input(self.recipe, x, self.real[len(x)], self.scales)

    def linear(self, rounded: fp8.Fp8Tensor, x: jax.Array, weight: jax.Array) -> jax.Array:
        return fp8.linear(self.recipe, self.already_cast, x, rounded, weight, self.scales)
