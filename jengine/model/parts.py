"""Modules without weights, and the model's names for their tensors."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jengine.kernels.widen import widen
from jengine.model.tensors import Tensors, TensorSpec


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """A module without weights. Equal blueprints are traced once."""

    graph: Any
    structure: Any
    tensors: tuple[tuple[str, TensorSpec], ...]  # By their paths in the module, such as "mlp.up_proj.weight".

    def __hash__(self) -> int:
        """Without the graph, which is slow to hash."""
        return hash((self.structure, tuple(spec.shape for _, spec in self.tensors)))

    @classmethod
    def of(cls, module: nnx.Module) -> "Blueprint":
        graph, state = nnx.split(module)
        tensors = tuple((".".join(map(str, path)), x.spec) for path, x in nnx.to_flat_state(state))
        return cls(graph, jax.tree.structure(state), tensors)

    def bind(self, values: Mapping[str, Any]) -> Any:
        """The module, holding the values given for its own tensor paths."""
        return nnx.merge(self.graph, jax.tree.unflatten(self.structure, [values[path] for path, _ in self.tensors]))

    def widened(self, held: Tensors, *inputs: Any) -> Tensors:
        """What to bind for a call with `inputs`, from whole tensors as a state holds them.

        It is float32, but a quantised weight in the compute type. XLA cannot cancel two casts with a loop over tiles
        between them, and would keep a float32 copy.
        """
        values = {path: held[path].astype(jnp.float32) for path, spec in self.tensors if spec.form is None}
        for path, spec in self.tensors:
            if spec.form is not None:
                hidden, context = inputs  # Only layers are quantised.
                values[path] = widen(held[path], hidden, spec.form, spec.shape, context.dtype)
        return values

    def unbound(self) -> Any:
        """The module as it was declared, to build another from."""
        return self.bind({path: jax.ShapeDtypeStruct(spec.shape, jnp.float32) for path, spec in self.tensors})

    def with_specs(self, specs: Mapping[str, TensorSpec]) -> "Blueprint":
        return dataclasses.replace(self, tensors=tuple((path, specs.get(path, spec)) for path, spec in self.tensors))


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """A blueprint, and the model's name for each of its tensors.

    Two parts that use one name share the tensor, and its gradient is the sum over both.
    """

    blueprint: Blueprint
    names: Mapping[str, str]

    @classmethod
    def under(cls, prefix: str, blueprint: Blueprint) -> "Part":
        return cls(blueprint, {path: f"{prefix}.{path}" for path, _ in blueprint.tensors})

    def bind(self, weights: Tensors) -> Any:
        """The module, holding its tensors from among the model's."""
        return self.blueprint.bind({path: weights[name] for path, name in self.names.items()})
