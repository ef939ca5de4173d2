"""The rotation of rotary position embeddings."""

import jax
import jax.numpy as jnp

# Cosines, and sines that are negated in the first half, each [tokens, 1, 2, width / 2] in float32.
Rotation = tuple[jax.Array, jax.Array]


def rotated_width(rotation: Rotation) -> int:
    return 2 * rotation[0].shape[-1]


def rotate(x: jax.Array, rotation: Rotation) -> jax.Array:
    """Rotate feature i with feature i + width / 2. Features past the rotation's width stay as they are."""
    if (width := rotated_width(rotation)) < x.shape[2]:
        return jnp.concatenate([rotate(x[:, :, :width], rotation), x[:, :, width:]], axis=2)
    cos, sin = rotation
    # A flip fuses with its neighbours, where a concatenation does not.
    halves = x.astype(jnp.float32).reshape(*x.shape[:2], 2, -1)
    return (halves * cos + jnp.flip(halves, axis=2) * sin).reshape(x.shape).astype(x.dtype)
