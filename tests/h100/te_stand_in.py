"""Transformer Engine's own Python, with its compiled library and three of its kernels replaced.

The package's argument checks, shape rules and handling of offsets run as they are. The arithmetic is this file's.
"""

import enum
import importlib
import importlib.util
import re
import sys
import types
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from test_attention import dense_attention

SPEC = importlib.util.find_spec("transformer_engine")


def install():
    """For the rest of the process."""
    root = Path(SPEC.submodule_search_locations[0])
    source = "".join(file.read_text() for file in (root / "jax").rglob("*.py"))
    library = mock.MagicMock(**{"get_device_compute_capability.return_value": 90, "registrations.return_value": {}})
    library.get_cuda_version.return_value, library.get_cublasLt_version.return_value = 12090, 120900
    for kind in set(re.findall(r"\b(NVTE_\w+_(?:Type|Layout|Format|Backend)|JAXX_\w+|DType)\.\w", source)):
        members = sorted(set(re.findall(rf"{kind}\.(\w+)", source)))
        setattr(library, kind, enum.IntEnum(kind, members))
    library.get_fused_attn_backend.return_value = library.NVTE_Fused_Attn_Backend.NVTE_F16_arbitrary_seqlen, ""
    for sizes in (library.get_fused_attn_fwd_workspace_sizes, library.get_fused_attn_bwd_workspace_sizes):
        sizes.return_value = (1,), library.DType.kByte
    library.nvte_get_qkv_format = lambda layout: library.NVTE_QKV_Format[
        "NVTE_THD" if "THD" in layout.name else "NVTE_BSHD"
    ]
    sys.modules["transformer_engine_jax"] = library
    for name in ("transformer_engine", "transformer_engine.common", "transformer_engine.jax"):  # These load it.
        sys.modules[name] = package = types.ModuleType(name)
        package.__path__ = [str(root.joinpath(*name.split(".")[1:]))]
    sys.modules["transformer_engine"].__spec__ = SPEC
    sys.modules["transformer_engine.common"].decode_cudnn_version = lambda _: (9, 15, 0)

    # JAX's CUDA plugin, once loaded, would refuse the library's handlers.
    with mock.patch.multiple(jax.ffi, register_ffi_type=mock.DEFAULT, register_ffi_target=mock.DEFAULT):
        importlib.import_module("transformer_engine.jax.cpp_extensions")
    gemm, attention = (
        importlib.import_module(f"transformer_engine.jax.cpp_extensions.{x}") for x in ("gemm", "attention")
    )
    kernels = {
        gemm.GemmPrimitive: _gemm,
        attention.FusedAttnFwdPrimitive: _forward,
        attention.FusedAttnBwdPrimitive: _backward,
    }
    for primitive, kernel in kernels.items():
        mlir.register_lowering(primitive.inner_primitive, _lowering(kernel), platform="cpu")


def _lowering(kernel):
    """The results that `kernel` does not give, such as workspaces, are zeros."""

    def lower(context, *arguments, **settings):
        def run(*arguments):
            results = kernel(*arguments, **settings)
            return *results, *(jnp.zeros(x.shape, x.dtype) for x in context.avals_out[len(results) :])

        return mlir.lower_fun(run)(context, *arguments)

    return lower


def _gemm(a, a_scale, b, b_scale, *_, contracting_dims, out_dtype, **__):
    a, b = a.astype(jnp.float32) * a_scale[0], b.astype(jnp.float32) * b_scale[0]
    return [jax.lax.dot_general(a, b, (contracting_dims, ((), ()))).astype(out_dtype)]


def _attend(q, k, v, ends, starts, config):
    rows, length = q.shape[:2]
    sizes = jnp.minimum(jnp.diff(ends), length)
    starts = starts.reshape(-1)[: len(sizes)] if config.qkv_layout.is_thd() else jnp.arange(rows) * length
    token = jnp.arange(rows * length)[:, None]
    inside = (starts[None] <= token) & (token < (starts + sizes)[None])
    segment = inside.argmax(-1)
    assert config.attn_mask_type.is_causal() and len(sizes) == rows * config.max_segments_per_seq
    flat = (x.reshape(rows * length, *x.shape[2:]) for x in (q, k, v))
    out = dense_attention(*flat, jnp.tril(segment[:, None] == segment[None, :]), config.scaling_factor)
    return jnp.where(inside.any(-1)[:, None, None], out, jnp.nan).reshape(q.shape).astype(q.dtype)


def _forward(q, k, v, bias, offset, seed, ends, _, starts, *__, config):
    return [_attend(q, k, v, ends, starts, config)]


def _backward(q, k, v, bias, offset, aux, rng, out, cotangent, ends, _, starts, *__, config):
    return jax.vjp(lambda *qkv: _attend(*qkv, ends, starts, config), q, k, v)[1](cotangent)
