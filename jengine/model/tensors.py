"""Declare a module's tensors: their shapes, their first values, and what may change them."""

import enum
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jengine.errors import ConfigError
from jengine.kernels.codes import WORD, Form

Tensors = dict[str, jax.Array]
# What an axis counts. The expert axis splits "expert", and the tensor axis those that a block names: see
# `Context.tensor_shard`. FSDP splits the first axis that divides, whatever its name.
# "gate_up" is two "mlp" axes in one: a gate's rows, and then an up projection's. In "gate_up_pairs" they take
# turns. A tensor with a "bias" axis is a stack of biases, and one with a "looked_up" axis a stack of embeddings.
# Neither is a matrix.
Axis = (
    Literal["expert", "vocab", "embed", "heads", "kv_heads", "mlp", "gate_up", "gate_up_pairs", "bias", "looked_up"]
    | None
)
Adaptable = bool | Literal["if named"]
_FLOAT32 = jnp.dtype(jnp.float32)


class Role(enum.Enum):
    """What changes a tensor. All but BASE have a float32 master."""

    TRAINED = enum.auto()  # The optimizer.
    FROZEN = enum.auto()  # Nothing, because `freeze` names it. Its master keeps an export from rounding it.
    BASE = enum.auto()  # Nothing: it lies under LoRA, or is not `trainable`. Held in the compute type, or quantised.
    BUFFER = enum.auto()  # The model's own Optax links, if any.
    DERIVED = enum.auto()  # The model's own Optax links. No model file holds it.
    OBSERVED = enum.auto()  # As DERIVED. The backward pass returns a maximum for it, in place of a gradient.


class TensorSpec(NamedTuple):
    """A tensor without its values. A random one starts at mean + std * normal."""

    shape: tuple[int, ...]
    mean: float = 0.0
    std: float = 0.0
    role: Role = Role.TRAINED
    axes: tuple[Axis, ...] = ()  # The names of its leading axes.
    dtype: jnp.dtype | None = None  # Of the copy that the step reads; None for the compute type.
    accepts: frozenset[str] = frozenset()  # The kinds of LinearOp that its module applies.
    form: Form | None = None  # Of a quantised base.

    @property
    def trainable(self) -> bool:
        return self.role is Role.TRAINED

    @property
    def derived(self) -> bool:
        return self.role in (Role.DERIVED, Role.OBSERVED)

    @property
    def float32(self) -> bool:
        """Whether the step reads it unrounded, whatever the compute type."""
        return self.dtype is not None and self.dtype == _FLOAT32

    @property
    def matrix(self) -> bool:
        return len(self.shape) > 1 and {"bias", "looked_up"}.isdisjoint(self.axes)

    @property
    def by_expert(self) -> bool:
        return self.axes[:1] == ("expert",)

    @property
    def held(self) -> "TensorSpec":
        """The array that a state holds for it. A quantised tensor's is one of words, with its codes and scales."""
        if self.form is None:
            return self
        return self._replace(shape=self.form.held_shape(self.shape), dtype=WORD, form=None)

    def held_type(self, compute_type: jnp.dtype) -> jnp.dtype:
        return compute_type if self.dtype is None else self.dtype

    def held_shape(self, expert_shards: int) -> tuple[int, ...]:
        """The shape that a layer sees: only the experts of its own shard."""
        return (self.shape[0] // expert_shards, *self.shape[1:]) if self.by_expert else self.shape

    def shared_with(self, other: "TensorSpec", name: str) -> "TensorSpec":
        """The spec of a tensor that two parts declare. LoRA and FP8 may change it only if both apply them."""
        for field in ("shape", "role", "by_expert"):
            first, second = getattr(self, field), getattr(other, field)
            if first != second:
                raise ConfigError(f"two parts share the tensor {name!r}, and give its {field} as {first} and {second}")
        dtype = other.dtype if other.float32 else self.dtype
        return self._replace(dtype=dtype, accepts=self.accepts & other.accepts)


def parameter(
    *shape: int,
    mean: float = 0.0,
    std: float = 0.0,
    axes: tuple[Axis, ...] = (),
    float32: bool = False,
    adaptable: Adaptable = False,
    scalable: bool = False,
    trainable: bool = True,
    by_expert: bool = False,
    table: bool = False,
) -> nnx.Param:
    """Declare a tensor of the checkpoint. A module holds only its shape until a value is bound.

    Args:
        *shape: Its shape.
        mean: The mean of its first values, in a model with random weights.
        std: Their standard deviation.
        axes: The names of its leading axes, such as ("mlp", "embed").
        float32: Whether the step reads it unrounded, whatever the compute type.
        adaptable: Whether LoRA may adapt it. The module must then multiply by it through `apply_linear`.
            "if named" leaves it out of the default targets.
        scalable: Whether it may run in FP8, on the same condition.
        trainable: False for a tensor that never changes.
        by_expert: Short for `axes=("expert",)`.
        table: Whether it is the embedding's or the head's [vocabulary, width], which LoRA and new tokens may change.
            The module must then read it through `look_up` or `apply_linear`.
    """
    role = Role.TRAINED if trainable else untrained_role(float32)
    axes = ("expert", *axes[1:]) if by_expert else axes
    kinds = {"adapter": adaptable, "scaling": scalable, "table": table, "if named": adaptable == "if named"}
    accepts = frozenset(kind for kind, allowed in kinds.items() if allowed)
    spec = TensorSpec(shape, mean, std, role, axes, _FLOAT32 if float32 else None, accepts)
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32), spec=spec)


def untrained_role(float32: bool) -> Role:
    """A tensor that must stay unrounded keeps its master."""
    return Role.BUFFER if float32 else Role.BASE


def buffer(*shape: int, value: float = 0.0) -> nnx.Variable:
    """Declare a float32 tensor of the checkpoint that only the model's own Optax links change."""
    spec = TensorSpec(shape, value, role=Role.BUFFER, dtype=_FLOAT32)
    return nnx.Variable(jax.ShapeDtypeStruct(shape, jnp.float32), spec=spec)


def derived(*shape: int, observed: bool = False) -> nnx.Variable:
    """Declare a buffer that no model file holds. The architecture's `derive` starts it, and a link replaces it."""
    spec = TensorSpec(shape, role=Role.OBSERVED if observed else Role.DERIVED, dtype=_FLOAT32)
    return nnx.Variable(jax.ShapeDtypeStruct(shape, jnp.float32), spec=spec)
