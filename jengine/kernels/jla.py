"""The gated delta rule and Mamba-2 on Hopper, by jax-linear-attention's Mosaic GPU kernels: the `deltanet` extra."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jengine.kernels import hopper

DELTA_RULE, STATE_SPACE = "jla-delta-rule", "jla-state-space"  # The names of their checks.
_NARROW, _WIDE = 64, 128  # The widths that the kernels take.


def delta_rule_obstacle(dtype: jnp.dtype, key_dim: int, value_dim: int, device: Any = None) -> str | None:
    """What the kernels need and lack on a device, by default that of the mesh being traced for."""
    return _obstacle(dtype, device, None if {key_dim, value_dim} <= {_NARROW, _WIDE} else "needs heads of 64 or 128")


def state_space_obstacle(dtype: jnp.dtype, state_size: int, head_dim: int, device: Any = None) -> str | None:
    suits = (state_size == _NARROW or state_size % _WIDE == 0) and head_dim <= _WIDE
    return _obstacle(dtype, device, None if suits else "needs heads of up to 128, and a state of 64 or in steps of 128")


def _obstacle(dtype: jnp.dtype, device: Any, of_widths: str | None) -> str | None:
    if not hopper.serves(dtype, device):
        return "needs the Hopper kernels and bfloat16"
    return of_widths or (None if importlib.util.find_spec("jla") else "needs the deltanet extra")


def delta_rule(starts: jax.Array, inputs: Any) -> jax.Array:
    """See `delta_rule.over_datums`."""
    run = functools.partial(_run, delta=True, scale=inputs.q.shape[-1] ** -0.5, use_qk_l2norm=True)
    return _promoting_ranks(run, starts, tuple(inputs))


def state_space(starts: jax.Array, inputs: Any) -> jax.Array:
    """See `state_space.over_datums`. The state's rows do not mix, so a large one runs in parts that add up."""
    q, k, v, log_decay = inputs
    head_dim, parts = v.shape[-1], -(-q.shape[-1] // _WIDE)
    v = jnp.pad(v, ((0, 0), (0, 0), (0, -head_dim % _NARROW)))
    run = functools.partial(_run, delta=False, scale=1.0)
    pairs = zip(jnp.split(q, parts, axis=2), jnp.split(k, parts, axis=2), strict=True)
    outputs = [_promoting_ranks(run, starts, (*pair, v, log_decay, None)) for pair in pairs]
    return functools.reduce(jnp.add, outputs)[..., :head_dim]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _promoting_ranks(run: Callable[..., jax.Array], starts: jax.Array, inputs: Any) -> jax.Array:
    """The library promotes ranks in both passes, which a program may have forbidden."""
    with jax.numpy_rank_promotion("allow"):
        return run(starts, inputs)


def _forward(run: Callable[..., jax.Array], starts: jax.Array, inputs: Any) -> tuple[jax.Array, Any]:
    with jax.numpy_rank_promotion("allow"):
        return jax.vjp(functools.partial(run, starts), inputs)


def _backward(_: Any, pull_back: Any, d_out: jax.Array) -> tuple[Any, ...]:
    with jax.numpy_rank_promotion("allow"):
        return None, *pull_back(d_out)


_promoting_ranks.defvjp(_forward, _backward)


def _run(starts: jax.Array, inputs: Any, **settings: Any) -> jax.Array:
    """`inputs` are the queries, keys, values, log-decays and betas."""
    # The library's own entry asks JAX's default device, and so refuses to plan or compile for a card that is not there.
    from jla.ops.mosaic_gpu import scalar_gate

    out, _ = scalar_gate.run(
        *jax.tree.map(lambda x: x[None], inputs),
        initial_state=None,
        output_final_state=False,
        segment_ids=jnp.cumsum(starts)[None],
        # Only long micro-batches would take this kernel, so the check before first use would not cover it.
        piece_scan_kernel=False,
        **settings,
    )
    return out[0]
