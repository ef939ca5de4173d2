"""The portable kernels on this device, against their formulas. The fast kernels are only as right as these twins."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jengine.doctor.cases import Figures
from jengine.errors import require
from jengine.kernels import fp8
from jengine.kernels.attention import BLOCKWISE_GPU
from jengine.kernels.logprobs import target_logprobs
from jengine.kernels.matmul import linear
from jengine.testing import assert_matches

# The lengths of a micro-batch's Datums. Padding fills the rest.
_LAYOUTS = ([512] * 4, [700, 1000], [1], [900, 700, 300, 65, 7, 1], [37] * 50, [600, 600, 600])
_TOKENS = 2048


def check(name: str) -> Figures:
    rng = np.random.default_rng(0)
    for one in [_attention] if name == "blockwise-attention" else [_linear, _logprobs, _fp8_casts]:
        one(rng)
    return {}


def dense_attention(q: Any, k: Any, v: Any, visible: Any, scale: float) -> jax.Array:
    """Attention written out in full, in float32. `visible` is [queries, keys]."""
    q, k, v = (jnp.repeat(x.astype(jnp.float32), q.shape[1] // x.shape[1], axis=1) for x in (q, k, v))
    scores = jnp.einsum("qhd,khd->hqk", q, k, precision="highest") * scale
    return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(jnp.where(visible[None], scores, -1e30)), v, precision="highest")


@functools.partial(jax.jit, static_argnums=0)
def _both_passes(function: Callable[..., Any], inputs: dict[str, Any], cotangent: Any, *fixed: Any) -> dict[str, Any]:
    output, pull_back = jax.vjp(lambda inputs: function(*fixed, **inputs), inputs)
    gradients = {f"the gradient of {name}": x for name, x in pull_back(cotangent)[0].items()}
    return {name: x.astype(jnp.float32) for name, x in ({"the output": output} | gradients).items()}


def _attention(rng: np.random.Generator) -> None:
    def blockwise(segments: Any, real: Any, **qkv: Any) -> jax.Array:
        return BLOCKWISE_GPU.apply(**qkv, segments=segments, scale=0.125) * real

    def written_out(owner: Any, real: Any, **qkv: Any) -> jax.Array:
        return dense_attention(**qkv, visible=jnp.tril(owner[:, None] == owner[None, :]), scale=0.125) * real

    q, k, v, cotangent = (rng.standard_normal((_TOKENS, heads, 64), np.float32) for heads in (4, 2, 2, 4))
    for lengths in _LAYOUTS:
        with_padding = [*lengths, *[1] * (_TOKENS - sum(lengths))]
        segments = np.pad(with_padding, (0, _TOKENS - len(with_padding)))
        owner, real = np.arange(_TOKENS).repeat(segments), (np.arange(_TOKENS) < sum(lengths))[:, None, None]
        found = _both_passes(blockwise, {"q": q, "k": k, "v": v}, cotangent, segments[None], real)
        expected = _both_passes(written_out, {"q": q, "k": k, "v": v}, cotangent, owner, real)
        assert_matches(*jax.device_get((found, expected)))


def _linear(rng: np.random.Generator) -> None:
    """The weight's gradient is float32, and was never rounded to bfloat16."""
    x, weight, dy = (rng.normal(size=size).astype(jnp.bfloat16) for size in ((512, 64), (96, 64), (512, 96)))
    found = jax.device_get(_both_passes(linear, {"x": x, "weight": weight.astype(np.float32)}, dy))
    x, weight, dy = (array.astype(np.float64) for array in (x, weight, dy))
    of_weight = {"the gradient of weight": dy.T @ x}
    assert_matches(found, {"the output": x @ weight.T, "the gradient of x": dy @ weight} | of_weight, 2**-7)
    assert_matches({name: found[name] for name in of_weight}, of_weight)


def _logprobs(rng: np.random.Generator) -> None:
    logits, cotangent = 5 * rng.standard_normal((64, 999), np.float32), rng.standard_normal(64, np.float32)
    is_target = np.eye(999, dtype=bool)[rng.integers(999, size=64)]
    found = _both_passes(lambda logits: target_logprobs(logits, is_target.argmax(1)), {"logits": logits}, cotangent)
    shares = np.exp(logits.astype(np.float64))
    shares /= shares.sum(axis=1, keepdims=True)
    expected = {
        "the output": np.log(shares[is_target]),
        "the gradient of logits": cotangent[:, None] * (is_target - shares),
    }
    assert_matches(jax.device_get(found), expected)


def _fp8_casts(_: np.random.Generator) -> None:
    """Every finite bfloat16 rounds as in NumPy, a value past the range saturates, and infinity becomes NaN."""
    bits = np.arange(2**16, dtype=np.uint16)
    values = bits[bits & 0x7F80 != 0x7F80].view(jnp.bfloat16)
    for dtype in (fp8.E4M3, fp8.E5M2):
        cast = jax.jit(functools.partial(fp8.cast, scale=jnp.float32(0.25), dtype=dtype))
        limit = float(jnp.finfo(dtype).max)
        expected = np.clip(4 * values.astype(np.float64), -limit, limit).astype(dtype).astype(np.float64)
        require(np.array_equal(np.asarray(cast(values), np.float64), expected), f"a cast to {dtype} rounds wrongly")
        extremes = np.asarray(cast(np.array([1e5, -1e38, np.inf, np.nan], np.float32)), np.float64)
        saturates = np.array_equal(extremes, [limit, -limit, np.nan, np.nan], equal_nan=True)
        require(saturates, f"a cast to {dtype} gives {extremes.tolist()} for 1e5, -1e38, infinity and NaN")
