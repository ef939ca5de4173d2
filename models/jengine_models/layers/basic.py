"""Linear, norm and MLP. Weights arrive as float32, and activations keep the compute type."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jengine.fp8.layer import scaled_mlp
from jengine.kernels.experts import relu_squared
from jengine.kernels.matmul import add_bias, fan_out
from jengine.kernels.mlp import GATES, Gate, adapted_mlp, gated_mlp
from jengine.kernels.norm import rms_norm, rms_norm_and_residual
from jengine.kernels.recompute import keeping_inputs
from jengine.kernels.rotary import Rotation
from jengine.model import Context, LayerOutput, apply_linear, parameter
from jengine.model.linear import is_plain, op_of
from jengine.model.tensors import Adaptable, Axis
from jengine.transforms.lora import adapter_of, shared_by


class Weight(nnx.Module):
    """Tensors that a checkpoint names as a module's."""

    def __init__(self, weight: nnx.Param, bias: nnx.Param | None = None) -> None:
        self.weight, self.bias = weight, bias


class Linear(nnx.Module):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        bias: bool,
        std: float,
        axes: tuple[Axis, ...] = (),
        scalable: bool = True,
        adaptable: Adaptable = True,
    ) -> None:
        """`axes` name the outputs and the inputs. One that is not `scalable` stays out of FP8."""
        self.weight = parameter(outputs, inputs, std=std, axes=axes, adaptable=adaptable, scalable=scalable)
        self.bias = parameter(outputs, axes=axes[:1]) if bias else None

    def __call__(self, x: jax.Array, shared: dict[str, Any] | None = None) -> jax.Array:
        y = apply_linear(self, "weight", x, shared)
        return y if self.bias is None else add_bias(y, self.bias[...])

    @property
    def plain(self) -> bool:
        """Whether its weight is all there is to it, so that a fused kernel can take its place."""
        return self.bias is None and is_plain(self, "weight")

    def lone_op(self, kind: str) -> Any:
        """Its LinearOp of that kind, if that and its weight are all there is to it."""
        return op_of(self, "weight", kind) if self.bias is None and is_plain(self, "weight", kind) else None


def project(x: jax.Array, linears: Sequence[Linear]) -> list[jax.Array]:
    """Each linear of one input, which FP8 then casts once, and adapters read once."""
    adapters = [adapter for one in linears if (adapter := adapter_of(one, "weight"))]
    copies = fan_out(x, len(linears) + bool(adapters))
    shared = shared_by(adapters, copies.pop()) if adapters else {}
    return [one(copy, shared) for one, copy in zip(linears, copies, strict=True)]


class RMSNorm(nnx.Module):
    def __init__(self, width: int, eps: float, offset: float = 0.0, *, start: float = 1.0) -> None:
        """It multiplies by offset + weight, which is `start` in a model with random weights."""
        self.weight = parameter(width, mean=start - offset)
        self.eps, self.offset = eps, offset

    def __call__(self, x: jax.Array, rotation: Rotation | None = None) -> jax.Array:
        return rms_norm(x, self.weight[...], self.eps, rotation, offset=self.offset)

    def with_residual(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return rms_norm_and_residual(x, self.weight[...], self.eps, offset=self.offset)


def normalised(x: jax.Array, eps: float) -> jax.Array:
    """An RMS norm with no weight."""
    return rms_norm(x, jnp.ones(x.shape[-1]), eps)


def scaled(x: jax.Array, scale: float) -> jax.Array:
    """In float32, so that the factor itself is not rounded."""
    return x if scale == 1 else (x.astype(jnp.float32) * scale).astype(x.dtype)


class MLP(nnx.Module):
    """A block that treats each token alone."""

    @jax.named_scope("mlp")
    def __call__(self, x: jax.Array, context: Context) -> LayerOutput:
        if not isinstance(context, Context):  # An encoder's layer has none to pass.
            return LayerOutput(self.transform(x))
        shard = context.tensor_shard(self)
        return LayerOutput(context.by_tiles(lambda rows: shard.scatter(shard.block.transform(shard.gather(rows))), x))

    def transform(self, x: jax.Array) -> jax.Array:
        raise NotImplementedError


def takes_tiles(block: Any) -> bool:
    """Whether it is an MLP that gives nothing but hidden states. One with its own `__call__` may do more."""
    return type(block).__call__ is MLP.__call__


class GatedMLP(MLP):
    def __init__(self, width: int, inner: int, *, bias: bool, std: float, activation: Gate = "silu") -> None:
        self.activation = activation
        self.gate_proj = Linear(width, inner, bias=bias, std=std, axes=("mlp", "embed"))
        self.up_proj = Linear(width, inner, bias=bias, std=std, axes=("mlp", "embed"))
        self.down_proj = Linear(inner, width, bias=bias, std=std, axes=("embed", "mlp"))

    @property
    def tensor_axes(self) -> dict[Axis, int]:
        return {"mlp": self.up_proj.weight.shape[0]}

    def transform(self, x: jax.Array) -> jax.Array:
        gate, up, down = self.gate_proj, self.up_proj, self.down_proj
        weights = [one.weight[...] for one in (gate, up, down)]
        if gate.plain and up.plain and down.plain:
            return gated_mlp(x, weights[0], weights[1], weights[2], self.activation)
        if all(adapters := [one.lone_op("adapter") for one in (gate, up, down)]):
            return adapted_mlp(x, weights, [adapter.low_rank() for adapter in adapters], self.activation)
        in_fp8 = scaled_mlp(x, weights, [one.lone_op("scaling") for one in (gate, up, down)], self.activation)
        return down(GATES[self.activation](*project(x, (gate, up)))) if in_fp8 is None else in_fp8


class UngatedMLP(MLP):
    """Its activation is ReLU²."""

    def __init__(self, width: int, inner: int, *, bias: bool, std: float) -> None:
        self.up_proj = Linear(width, inner, bias=bias, std=std, axes=("mlp", "embed"))
        self.down_proj = Linear(inner, width, bias=bias, std=std, axes=("embed", "mlp"))

    tensor_axes = GatedMLP.tensor_axes

    def transform(self, x: jax.Array) -> jax.Array:
        activation = keeping_inputs(lambda up: relu_squared(up).astype(up.dtype))
        return self.down_proj(activation(self.up_proj(x)))
