"""The gated delta rule on Hopper, by the Mosaic GPU kernels of jax-linear-attention: the `deltanet` extra."""

import importlib.util
from typing import Any

import jax
import jax.numpy as jnp

from jengine.kernels import hopper

CHECK_NAME = "jla-delta-rule"
_WIDTHS = {64, 128}


def obstacle(dtype: jnp.dtype, key_dim: int, value_dim: int, device: Any = None) -> str | None:
    """What the kernels need and lack on a device, by default that of the mesh being traced for."""
    if not hopper.serves(dtype, device):
        return "needs the Hopper kernels and bfloat16"
    if not {key_dim, value_dim} <= _WIDTHS:
        return "needs heads of 64 or 128"
    return None if importlib.util.find_spec("jla") else "needs the deltanet extra"


@jax.custom_vjp
def delta_rule(starts: jax.Array, inputs: Any) -> jax.Array:
    """See `delta_rule.over_datums`. The library promotes ranks in both passes, which a program may have forbidden."""
    with jax.numpy_rank_promotion("allow"):
        return _run(starts, *inputs)


def _forward(starts: jax.Array, inputs: Any) -> tuple[jax.Array, Any]:
    with jax.numpy_rank_promotion("allow"):
        return jax.vjp(lambda inputs: _run(starts, *inputs), inputs)


def _backward(pull_back: Any, d_out: jax.Array) -> tuple[Any, ...]:
    with jax.numpy_rank_promotion("allow"):
        return None, *pull_back(d_out)


delta_rule.defvjp(_forward, _backward)


def _run(starts: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, log_decay: Any, beta: Any) -> jax.Array:
    # The library's own entry asks JAX's default device, and so refuses to plan or compile for a card that is not there.
    from jla.ops.mosaic_gpu import scalar_gate

    out, _ = scalar_gate.run(
        *(x[None] for x in (q, k, v, log_decay, beta)),
        delta=True,
        scale=q.shape[-1] ** -0.5,
        initial_state=None,
        output_final_state=False,
        segment_ids=jnp.cumsum(starts)[None],
        use_qk_l2norm=True,
        # Only long micro-batches would take this kernel, so the check before first use would not cover it.
        piece_scan_kernel=False,
    )
    return out[0]
