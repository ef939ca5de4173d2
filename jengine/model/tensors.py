"""Modules without weights, and the names of their tensors."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

Tensors = dict[str, jax.Array]


class TensorSpec(NamedTuple):
    """A tensor's shape, its random start (mean + std * normal), and whether gradients train it."""

    shape: tuple[int, ...]
    mean: float = 0.0
    std: float = 0.0
    trainable: bool = True
    float32: bool = False  # Whether the step reads it unrounded, whatever the compute type.
    by_expert: bool = False  # Whether its first axis counts experts. A layer sees only those of its own expert shard.
    adaptable: bool = False  # Whether LoRA may adapt it; see `lora.adapter_of`.
    scalable: bool = False  # Whether it may run in FP8; see `fp8.layer.scaling_of`.
    narrow: jnp.dtype | None = None  # The type of its compute copy, where `Architecture.casts` makes that.
    derived: bool = False  # See `derived`.
    observed: bool = False  # Whether what comes back as its gradient is a maximum, which the window folds as one.
    frozen: bool = False  # Whether `freeze` keeps it from training. It keeps its master, so that it is never rounded.

    @property
    def fixed(self) -> bool:
        """Whether nothing can change it, so that it is held in the compute type alone."""
        return not (self.trainable or self.float32 or self.frozen)

    def held_type(self, compute_type: jnp.dtype) -> jnp.dtype:
        if self.narrow is not None:
            return self.narrow
        return jnp.dtype(jnp.float32) if self.float32 else compute_type

    def held_shape(self, expert_shards: int) -> tuple[int, ...]:
        """The shape that a layer sees."""
        return (self.shape[0] // expert_shards, *self.shape[1:]) if self.by_expert else self.shape


def parameter(*shape: int, **settings: Any) -> nnx.Param:
    """Declare a trainable tensor, with fields of TensorSpec. A module holds only its shape until a value is bound."""
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32), spec=TensorSpec(shape, **settings))


def buffer(*shape: int, value: float = 0.0) -> nnx.Variable:
    """Declare a tensor that stays in float32 and that only the model's own Optax links change."""
    spec = TensorSpec(shape, value, trainable=False, float32=True)
    return nnx.Variable(jax.ShapeDtypeStruct(shape, jnp.float32), spec=spec)


def derived(*shape: int, observed: bool = False) -> nnx.Variable:
    """Declare a buffer that no model file holds. `Architecture.derive` starts it, and a link gives its next value."""
    spec = TensorSpec(shape, trainable=False, float32=True, derived=True, observed=observed)
    return nnx.Variable(jax.ShapeDtypeStruct(shape, jnp.float32), spec=spec)


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """A module without weights. Equal blueprints are traced once."""

    graph: Any
    structure: Any
    tensors: tuple[tuple[str, TensorSpec], ...]

    @classmethod
    def of(cls, module: nnx.Module) -> "Blueprint":
        graph, state = nnx.split(module)
        tensors = tuple((".".join(map(str, path)), x.spec) for path, x in nnx.to_flat_state(state))
        return cls(graph, jax.tree.structure(state), tensors)

    def bind(self, values: Mapping[str, Any]) -> Any:
        """The module, holding the values given for its own tensor paths."""
        return nnx.merge(self.graph, jax.tree.unflatten(self.structure, [values[path] for path, _ in self.tensors]))

    def unbound(self) -> Any:
        """The module as it was declared, to build another from."""
        return self.bind({path: jax.ShapeDtypeStruct(spec.shape, jnp.float32) for path, spec in self.tensors})

    def with_specs(self, specs: Mapping[str, TensorSpec]) -> "Blueprint":
        return dataclasses.replace(self, tensors=tuple((path, specs.get(path, spec)) for path, spec in self.tensors))


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """A blueprint and the model's name for each of its tensors. Two parts that use one name share the tensor."""

    blueprint: Blueprint
    names: Mapping[str, str]

    @classmethod
    def under(cls, prefix: str, blueprint: Blueprint) -> "Part":
        return cls(blueprint, {path: f"{prefix}.{path}" for path, _ in blueprint.tensors})

    def bind(self, weights: Tensors) -> Any:
        return self.blueprint.bind({path: weights[name] for path, name in self.names.items()})
