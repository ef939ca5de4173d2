"""The gate of a gated MLP."""

import jax
import jax.numpy as jnp


@jax.custom_vjp
def swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    """silu(gate) * up, worked out in float32. The backward pass needs only the two inputs."""
    return _swiglu(gate, up)


def _swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return (jax.nn.silu(gate.astype(jnp.float32)) * up.astype(jnp.float32)).astype(gate.dtype)


swiglu.defvjp(lambda *inputs: (_swiglu(*inputs), inputs), lambda inputs, dy: jax.vjp(_swiglu, *inputs)[1](dy))
