"""Call a user's loss function on a chunk, and check what it returns. Every check runs while tracing."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jengine.batching.statistics import PAIRWISE, Mean, Statistic, is_statistic, neutral
from jengine.errors import ConfigError, DatumError
from jengine.losses import LossFn, ModelOutput
from jengine.model import Tensors


class ChunkOutputs(NamedTuple):
    per_call: dict[str, Statistic | Mean]  # Reduced over the chunk.
    per_token: dict[str, Any]  # Arrays, and statistics that are reduced per Datum when read.


def as_pytree(loss_fn: Any) -> LossFn:
    """A loss that can be an argument of jit: a plain function is static, and a pytree's settings are traced."""
    if not callable(loss_fn):
        raise ConfigError(f"loss_fn: expected a function of (output, inputs), got {loss_fn!r}")
    if getattr(loss_fn, "compares_datums", False):
        raise ConfigError(f"loss {loss_name(loss_fn)} compares Datums, so pass it to forward_backward_custom")
    if jax.tree_util.all_leaves([loss_fn]):
        return jax.tree_util.Partial(loss_fn)
    for leaf in jax.tree.leaves(loss_fn):
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float):
            raise ConfigError(
                f"loss {loss_name(loss_fn)}: expected numbers as its leaves, got {leaf!r}; make that static"
            )
    return _WithClasses(loss_fn, _classes(jax.tree.structure(loss_fn)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _WithClasses:
    """Makes the classes of a user's loss a part of jit's key, for the reason given at `register_loss`."""

    func: LossFn
    classes: tuple[type, ...] = dataclasses.field(metadata={"static": True})

    def __call__(self, output: ModelOutput, inputs: Mapping[str, jax.Array]) -> Any:
        return self.func(output, inputs)


def _classes(structure: Any) -> tuple[type, ...]:
    if (node := structure.node_data()) is None:
        return ()
    return (node[0], *(cls for child in structure.children() for cls in _classes(child)))


def call_loss(loss_fn: LossFn, output: ModelOutput, inputs: Tensors) -> tuple[jax.Array, ChunkOutputs]:
    """The chunk's Σ w·loss and its outputs."""
    name, weights = loss_name(loss_fn), inputs["weights"]
    try:
        returned = loss_fn(dataclasses.replace(output, heads=_Heads(output.heads)), _Inputs(inputs))
    except DatumError as error:
        raise DatumError(f"loss {name}: {error}") from None
    loss, outputs = returned if isinstance(returned, tuple) and len(returned) == 2 else (returned, {})
    if not isinstance(loss, jax.Array) or loss.shape not in ((), weights.shape):
        raise ConfigError(
            f"loss {name}: expected one loss a token, of shape {weights.shape}, or an already weighted scalar sum, "
            f"got {describe(loss)}"
        )
    if not isinstance(outputs, Mapping) or not all(isinstance(key, str) for key in outputs):
        raise ConfigError(f"loss {name}: expected a dict of named outputs beside the loss, got {describe(outputs)}")
    loss = loss.astype(jnp.float32)
    total = jnp.sum(weights * jnp.where(weights > 0, loss, 0.0)) if loss.ndim else loss
    sorted_outputs = ChunkOutputs({}, {})
    for key, value in outputs.items():
        _add_output(sorted_outputs, key, value, weights, f"loss {name}: output {key!r}")
    return total, sorted_outputs


def _add_output(outputs: ChunkOutputs, key: str, output: Any, weights: jax.Array, where: str) -> None:
    value = output.value if is_statistic(output) else output
    if not isinstance(value, jax.Array) or value.shape[:1] != weights.shape:
        raise ConfigError(
            f"{where}: expected one entry a token, of shape ({len(weights)}, ...), got {describe(value)}; "
            "to reduce entries, wrap them in jengine.Statistic"
        )
    if not is_statistic(output):
        outputs.per_token[key] = value
        return
    # Only weighted tokens count, so that a statistic is the same when the head skips the others.
    weighted = jnp.expand_dims(weights > 0, range(1, value.ndim))
    if (output.reduction, output.per) == ("mean", "call"):
        outputs.per_call[key] = Mean(jnp.where(weighted, value, 0).sum(axis=0, dtype=jnp.float32), weighted.sum())
        return
    if output.reduction not in PAIRWISE or output.per not in ("call", "datum"):
        raise ConfigError(
            f"{where}: expected the reduction sum, max or min, per call or datum, or mean per call, "
            f"got {output.reduction!r} per {output.per!r}"
        )
    value = value.astype(jnp.float32 if jnp.issubdtype(value.dtype, jnp.floating) else jnp.int32)
    value = jnp.where(weighted, value, neutral(dataclasses.replace(output, value=value)).value)
    if output.per == "datum":
        outputs.per_token[key] = dataclasses.replace(output, value=value)
    else:
        outputs.per_call[key] = dataclasses.replace(output, value=getattr(jnp, output.reduction)(value, axis=0))


@jax.tree_util.register_pytree_node_class
class _Inputs(dict[str, jax.Array]):
    def __missing__(self, key: str) -> jax.Array:
        raise DatumError(f"it reads {key!r}, and the Datums' loss_fn_inputs hold only {sorted(self)}")

    def tree_flatten(self) -> tuple[list[jax.Array], tuple[str, ...]]:
        return list(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, keys: tuple[str, ...], values: list[jax.Array]) -> "_Inputs":
        return cls(zip(keys, values, strict=True))


@jax.tree_util.register_pytree_node_class
class _Heads(_Inputs):
    def __missing__(self, key: str) -> jax.Array:
        raise DatumError(f"it reads the head {key!r}, and the model was loaded with the heads {sorted(self)}")


def loss_name(loss_fn: Any) -> str:
    while hasattr(loss_fn, "func"):
        loss_fn = loss_fn.func
    return getattr(loss_fn, "__name__", type(loss_fn).__name__)


def describe(value: Any) -> str:
    return f"shape {value.shape}" if isinstance(value, jax.Array | np.ndarray) else type(value).__name__
