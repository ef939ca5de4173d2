"""Attention with normed queries, keys and values, in which later layers may reuse an earlier one's keys and values."""

from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx

from jengine.model import AttentionSpec, Context, LayerOutput, Tensors
from jengine.model.tensors import Axis
from jengine_models.layers.basic import Linear, RMSNorm, normalised, project
from jengine_models.layers.config import DecoderConfig

# Whether a layer keeps its keys and values to itself, passes them on, or has none but those passed on.
Sharing = Literal["own", "lends", "borrows"]


class SharedAttention(nnx.Module):
    def __init__(
        self,
        config: DecoderConfig,
        spec: AttentionSpec,
        kind: str,
        sharing: Sharing,
        *,
        bias: bool,
        keys_as_values: bool,
    ) -> None:
        """Layers of one `kind` share. With `keys_as_values`, both come from `k_proj`."""
        self.spec, self.kind, self.sharing, self.eps = spec, kind, sharing, config.eps
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim

        def to_keys() -> Linear:
            return Linear(config.width, keys, bias=bias, std=config.std, axes=("kv_heads", "embed"))

        borrows = sharing == "borrows"
        self.q_proj = Linear(config.width, queries, bias=bias, std=config.std, axes=("heads", "embed"))
        self.k_proj = None if borrows else to_keys()
        self.v_proj = None if borrows or keys_as_values else to_keys()
        self.o_proj = Linear(queries, config.width, bias=bias, std=config.std, axes=("embed", "heads"))
        self.q_norm = RMSNorm(spec.head_dim, config.eps)
        # The scores have no factor of their own, so random weights put the usual one here.
        self.k_norm = None if borrows else RMSNorm(spec.head_dim, config.eps, start=spec.head_dim**-0.5)

    @property
    def tensor_axes(self) -> dict[Axis, int]:
        """Keys and values pass between layers with all their heads, so a layer that shares them stays whole."""
        return {"kv_heads": self.spec.kv_heads, "heads": self.spec.heads} if self.sharing == "own" else {}

    @jax.named_scope("attention")
    def __call__(self, x: jax.Array, context: Context) -> LayerOutput:
        shard = context.tensor_shard(self)
        output = shard.block.on_tokens(shard.gather(x), shard.context)
        return LayerOutput(shard.scatter(output.hidden), carried=output.carried)

    def on_tokens(self, x: jax.Array, context: Context) -> LayerOutput:
        linears = [linear for linear in (self.q_proj, self.k_proj, self.v_proj) if linear is not None]
        q, *own = (y.reshape(len(x), -1, self.spec.head_dim) for y in project(x, linears))
        if self.k_norm is None:
            k, v = (context.carried[name] for name in _names(self.kind))
        else:
            k, v = self.k_norm(own[0], context.positional), normalised(own[-1], self.eps)
        out = context.attend(self.q_norm(q, context.positional), k, v, self.spec)
        lent = dict(zip(_names(self.kind), (k, v), strict=True)) if self.sharing == "lends" else {}
        return LayerOutput(self.o_proj(out.reshape(len(x), -1)), carried=lent)


def nothing_lent(kind: str, spec: AttentionSpec, context: Context) -> Tensors:
    """What the embedding starts the carried keys and values as."""
    zeros = jnp.zeros((len(context.tokens.input_ids), spec.kv_heads, spec.head_dim), context.dtype)
    return dict.fromkeys(_names(kind), zeros)


def sharing_of(kinds: list[str], borrowers: int) -> list[Sharing]:
    """The last `borrowers` layers borrow, each from the last layer of its kind before them."""
    first = len(kinds) - borrowers
    lenders = {kind: layer for layer, kind in enumerate(kinds[:first]) if kind in kinds[first:]}
    return ["borrows" if n >= first else "lends" if n in lenders.values() else "own" for n in range(len(kinds))]


def _names(kind: str) -> tuple[str, str]:
    return f"{kind} keys", f"{kind} values"
