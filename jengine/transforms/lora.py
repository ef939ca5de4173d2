"""Low-rank adapters on a frozen model."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from jengine.errors import ConfigError, require_positive, suggest
from jengine.kernels.matmul import Multiply, adapted_linear, einsum
from jengine.model import Architecture, Blueprint, Part, parameter

MAX_RANK = 4096


@dataclasses.dataclass(frozen=True)
class Lora:
    """Train W + (alpha / rank) · B·A in place of W.

    `targets` are the ends of linear layers' names, such as "q_proj" or "layers.0.mlp.up_proj", and by default all of
    those in the language model's layers. `experts` also adapts each routed expert.
    """

    rank: int = 16
    alpha: float = 32
    targets: Sequence[str] | None = None
    experts: bool = False

    def __post_init__(self) -> None:
        require_positive("lora.rank", self.rank, integer=True)
        if self.rank > MAX_RANK:
            raise ConfigError(f"lora.rank: expected at most {MAX_RANK}, got {self.rank}")
        require_positive("lora.alpha", self.alpha)
        if not isinstance(self.experts, bool):
            raise ConfigError(f"lora.experts: expected true or false, got {self.experts!r}")
        targets = (self.targets,) if isinstance(self.targets, str) else self.targets
        if targets is not None:
            if not isinstance(targets, Collection) or not all(isinstance(name, str) for name in targets):
                raise ConfigError(f"lora.targets: expected a list of names such as 'q_proj', got {self.targets!r}")
            if not targets and not self.experts:
                raise ConfigError("lora.targets: expected at least one name, or experts=True")
            # PEFT's word for the default.
            object.__setattr__(self, "targets", None if list(targets) == ["all-linear"] else tuple(targets))

    @property
    def scale(self) -> float:
        return float(self.alpha / self.rank)


class Adapter(nnx.Module):
    """The update of an [out, in] matrix, or of one for each expert. It starts at zero."""

    def __init__(self, shape: tuple[int, ...], rank: int, scale: float) -> None:
        *experts, outputs, inputs = shape
        # The variance of PEFT's uniform start.
        self.a = parameter(*experts, rank, inputs, std=(3 * inputs) ** -0.5, by_expert=bool(experts))
        self.b = parameter(*experts, outputs, rank, by_expert=bool(experts))
        self.scale = scale

    def linear(self, x: jax.Array, weight: jax.Array, multiply: Multiply | None = None) -> jax.Array:
        return adapted_linear(x, weight, self.a[...], self.b[...], self.scale, multiply)

    def merged(self, weight: jax.Array) -> jax.Array:
        return weight + self.scale * einsum("eor,eri->eoi", self.b[...], self.a[...], jnp.float32)


def adapter_of(module: nnx.Module, tensor: str) -> Adapter | None:
    """A module must ask this for each tensor that it declares `adaptable`."""
    return getattr(module, f"{tensor}_adapter", None)


def with_adapters(architecture: Architecture, lora: Lora, ranks: Mapping[str, int] | None = None) -> Architecture:
    """`ranks` gives some tensors a rank of their own, at the same scale."""
    chosen, base = _choose(architecture, lora), frozen(architecture)
    adapters = {
        name: tuple(f"{name.removesuffix('.weight')}.lora_{side}.weight" for side in "AB")
        for name in base.tensors
        if name in chosen
    }
    attach = functools.cache(functools.partial(_attach, lora.scale))

    def adapted(part: Part) -> Part:
        paths = tuple(path for path, name in part.names.items() if name in chosen)
        added = {
            f"{path}_adapter.{side}": name
            for path in paths
            for side, name in zip("ab", adapters[part.names[path]], strict=True)
        }
        own = tuple((path, (ranks or {}).get(part.names[path], int(lora.rank))) for path in paths)
        return Part(attach(part.blueprint, own), {**part.names, **added}) if own else part

    return dataclasses.replace(base.map_parts(adapted), adapters=adapters)


def frozen(architecture: Architecture) -> Architecture:
    @functools.cache
    def still(blueprint: Blueprint) -> Blueprint:
        return blueprint.with_specs({path: spec._replace(trainable=False) for path, spec in blueprint.tensors})

    return architecture.map_parts(lambda part: Part(still(part.blueprint), part.names))


def _choose(architecture: Architecture, lora: Lora) -> set[str]:
    adaptable = {name: spec for name, spec in architecture.tensors.items() if spec.adaptable}
    linears = [name for name, spec in adaptable.items() if not spec.by_expert]
    experts = adaptable.keys() - linears
    if lora.experts and not experts:
        raise ConfigError("lora.experts: this model has no experts")
    of_layers = {name for layer in architecture.layers for name in layer.names.values()}.intersection(linears)
    chosen = (of_layers if lora.targets is None else set()) | (experts if lora.experts else set())
    for target in lora.targets or ():
        if not (matches := [name for name in linears if f".{name}".endswith(f".{target}.weight")]):
            ends = {name.split(".")[-2] for name in linears}
            of_experts = experts and target in ("gate_proj", "up_proj", "down_proj", "gate_up_proj")
            hint = "routed experts are chosen by experts=True alone" if of_experts else suggest(target, ends)
            raise ConfigError(f"lora.targets: {target!r} names no linear of the layers; {hint}")
        chosen.update(matches)
    if not chosen:
        raise ConfigError("lora: this model's family declares no tensor that can be adapted")
    return chosen


def _attach(scale: float, blueprint: Blueprint, ranks: tuple[tuple[str, int], ...]) -> Blueprint:
    specs, module = dict(blueprint.tensors), blueprint.unbound()
    owners = {".".join(map(str, path)): node for path, node in nnx.iter_graph(module)}
    for path, rank in ranks:
        owner, _, tensor = path.rpartition(".")
        setattr(owners[owner], f"{tensor}_adapter", Adapter(specs[path].shape, rank, scale))
    return Blueprint.of(module).with_specs(specs)
