"""Linear, norm and MLP. Weights arrive as float32, and activations keep the compute type."""

import jax
import jax.numpy as jnp
from flax import nnx

from jengine.kernels.matmul import linear
from jengine.model import parameter


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, *, bias: bool, std: float) -> None:
        self.weight = parameter(outputs, inputs, std=std)
        self.bias = parameter(outputs) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = linear(x, self.weight[...])
        return y if self.bias is None else (y + self.bias[...][None]).astype(x.dtype)


class RMSNorm(nnx.Module):
    def __init__(self, width: int, eps: float) -> None:
        self.weight = parameter(width, mean=1.0)
        self.eps = eps

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        scale = jax.lax.rsqrt(jnp.mean(jnp.square(wide), axis=-1, keepdims=True) + self.eps)
        return (wide * scale * jnp.broadcast_to(self.weight[...], x.shape)).astype(x.dtype)


class GatedMLP(nnx.Module):
    def __init__(self, width: int, inner: int, *, bias: bool, std: float) -> None:
        self.gate_proj = Linear(width, inner, bias=bias, std=std)
        self.up_proj = Linear(width, inner, bias=bias, std=std)
        self.down_proj = Linear(inner, width, bias=bias, std=std)

    @jax.named_scope("mlp")
    def __call__(self, x: jax.Array) -> jax.Array:
        gate, up = self.gate_proj(x).astype(jnp.float32), self.up_proj(x).astype(jnp.float32)
        return self.down_proj((jax.nn.silu(gate) * up).astype(x.dtype))
