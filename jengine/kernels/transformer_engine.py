"""Packed attention and FP8 products on NVIDIA's Transformer Engine. The only file that touches that package.

It is called on one device's arrays, inside the step's shard_map, so none of its own parallelism is used.
"""

import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp

from jengine.errors import ConfigError
from jengine.kernels import cudnn_graph, fp8
from jengine.kernels.matmul import EXPENSIVE


def require(device: Any, dtype: jnp.dtype, *, with_fp8: bool) -> None:
    if device.platform != "gpu":
        raise ConfigError(f"kernels='te' needs an NVIDIA GPU, and JAX found only a {device.platform}")
    if dtype != jnp.bfloat16:
        raise ConfigError(f"kernels='te' needs dtype bfloat16, got {dtype}")
    if with_fp8 and not fp8.has_hardware(device):
        raise ConfigError(f"kernels='te' cannot emulate FP8, and {device.device_kind} has no FP8 hardware")
    try:
        _module("attention")
    except (ImportError, OSError, RuntimeError, AssertionError) as error:  # It checks its libraries as it loads.
        raise ConfigError(f"kernels='te' needs jengine's te extra, and importing it failed: {error}") from None


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def attention(q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array, scale: float) -> jax.Array:
    """See `Attention.apply`."""
    with _unsharded():
        return _attend(segments, scale, q, k, v)


def _forward(q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array, scale: float) -> Any:
    with _unsharded():
        return jax.vjp(functools.partial(_attend, segments, scale), q, k, v)


def _backward(_: float, pull_back: Any, cotangent: jax.Array) -> Any:
    with _unsharded():
        return *pull_back(cotangent), None


attention.defvjp(_forward, _backward)


def _unsharded() -> Any:
    """Under a mesh, each pass of its attention asks a global setting which axes it may use."""
    sharding = _module("sharding")
    return sharding.global_shard_guard(sharding.MeshResource())


def _attend(segments: jax.Array, scale: float, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    te, (tokens, heads, _), (rows, slots) = _module("attention"), q.shape, segments.shape
    if slots == 1:
        layout, mask = te.QKVLayout.BSHD_BSHD_BSHD, te.AttnMaskType.CAUSAL_MASK
        sequences = te.SequenceDescriptor.from_seqlens(jnp.full(rows, tokens // rows, jnp.int32))
    else:
        layout, mask = te.QKVLayout.THD_THD_THD, te.AttnMaskType.PADDING_CAUSAL_MASK
        # It reads the offsets as JAX's own cuDNN binding does.
        sequences = te.SequenceDescriptor.from_seqlens_and_offsets(*cudnn_graph.ragged_layout(segments, tokens))
    out = te.fused_attn(
        tuple(x.reshape(rows, tokens // rows, *x.shape[1:]) for x in (q, k, v)),
        bias=None,
        sequence_descriptor=sequences,
        seed=None,
        attn_bias_type=te.AttnBiasType.NO_BIAS,
        attn_mask_type=mask,
        qkv_layout=layout,
        softmax_type=te.AttnSoftmaxType.VANILLA_SOFTMAX,
        scaling_factor=scale,
        dropout_probability=0.0,
        is_training=True,
        max_segments_per_seq=slots,
        context_checkpoint_name=EXPENSIVE,
    )
    return out.reshape(tokens, heads, -1)


def product(a: fp8.Scaled, b: fp8.Scaled, axes: tuple[int, int], dtype: jnp.dtype) -> jax.Array:
    """See `fp8.Product`. The scales stay jengine's: this package would send its maxima back as gradients."""
    quantize = _module("quantize")

    def operand(x: fp8.Scaled, axis: int) -> Any:
        # Hopper sums only over both operands' last axis.
        values = x.values if axis == 1 else x.values.T
        values = jnp.pad(values, ((0, 0), (0, -values.shape[1] % fp8.MULTIPLE)))
        mode = quantize.ScalingMode.DELAYED_TENSOR_SCALING
        return quantize.ScaledTensorFactory.create_1x(values, x.scale.reshape(1), scaling_mode=mode, dq_dtype=dtype)

    return _module("cpp_extensions").gemm(operand(a, axes[0]), operand(b, axes[1]), contracting_dims=((1,), (1,)))


def recipe(delayed: bool) -> fp8.Recipe:
    return fp8.Recipe(delayed, product, "te-fp8-product")


def _module(name: str) -> Any:
    return importlib.import_module(f"transformer_engine.jax.{name}")
