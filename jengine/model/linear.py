"""The one way in which LoRA, FP8 or a quantised base changes how a module multiplies by a weight."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import nnx

from jengine.kernels.matmul import Multiply, linear, product

# The kinds of LinearOp, innermost first: an adapter adds its update to the product that FP8 makes.
KINDS = ("scaling", "adapter", "rows")
# A matrix's row for each token, given their indices.
Take = Callable[[jax.Array, jax.Array], jax.Array]


class LinearOp(Protocol):
    def multiply(self, inner: Multiply, shared: dict[str, Any], x: jax.Array, weight: jax.Array) -> jax.Array:
        """What takes the place of `inner(x, weight)`. Linears that read the same `x` get the same `shared` dict."""


def apply_linear(module: nnx.Module, tensor: str, x: jax.Array, shared: dict[str, Any] | None = None) -> jax.Array:
    """[tokens, in] times the module's [out, in] `tensor`, through each LinearOp that is attached to it."""
    multiply: Multiply = product
    for kind in KINDS:
        if (op := op_of(module, tensor, kind)) is not None:
            multiply = functools.partial(op.multiply, multiply, {} if shared is None else shared)
    return linear(x, getattr(module, tensor)[...], multiply)


def look_up(module: nnx.Module, tensor: str, ids: jax.Array, pad_id: int | None = None) -> jax.Array:
    """The float32 rows of the module's [vocabulary, width] `tensor`, with what each attached op adds to them."""

    def take(matrix: jax.Array, index: jax.Array) -> jax.Array:
        rows = matrix[index]
        if pad_id is None:
            return rows
        # As in transformers, looking up the pad token gives its row no gradient.
        return jnp.where((ids == pad_id)[:, None], jax.lax.stop_gradient(rows), rows)

    rows = take(getattr(module, tensor)[...], ids)
    for kind in KINDS:
        if (op := op_of(module, tensor, kind)) is not None:
            rows = rows + op.look_up(take, ids)
    return rows


def is_plain(module: nnx.Module, tensor: str, *but: str) -> bool:
    """Whether the tensor has no LinearOp `but` those of some kinds, so that a fused kernel may read it directly."""
    return all(op_of(module, tensor, kind) is None for kind in KINDS if kind not in but)


def op_of(module: nnx.Module, tensor: str, kind: str) -> Any:
    return getattr(module, op_path(tensor, kind), None)


def op_path(path: str, kind: str) -> str:
    """Where the op of the tensor at `path` lies: beside it, in the same module."""
    return f"{path}_{kind}"


def attach(root: nnx.Module, kind: str, ops: dict[str, LinearOp]) -> None:
    """Give each tensor its op. The keys of `ops` are the tensors' paths in `root`."""
    modules = {".".join(map(str, path)): node for path, node in nnx.iter_graph(root)}
    for path, op in ops.items():
        owner, _, tensor = path.rpartition(".")
        setattr(modules[owner], op_path(tensor, kind), nnx.data(op))
