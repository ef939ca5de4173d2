"""Low-rank adapters on a frozen model."""

import dataclasses
import functools
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jengine.errors import ConfigError, require_positive, suggest
from jengine.kernels.low_rank import LowRank, narrowed
from jengine.kernels.matmul import Multiply, einsum, linear, product
from jengine.model import Architecture, Blueprint, Part, parameter
from jengine.model.architecture import TrainedRows
from jengine.model.linear import LinearOp, Take, attach, op_of, op_path
from jengine.model.tensors import Axis, untrained_role
from jengine.transforms.tables import rows_of_tokens, tables_of, with_rows, with_table_op

MAX_RANK = 4096


@dataclasses.dataclass(frozen=True)
class Lora:
    """Train W + (alpha / rank) · B·A in place of W.

    Args:
        rank: The inner size of B·A.
        alpha: Scales the update, as in PEFT.
        targets: The ends of linear layers' names, such as "q_proj" or "layers.0.mlp.up_proj". By default, all of those
            in the language model's layers, less Mamba's `out_proj` and an indexer's. "embed_tokens" and "lm_head"
            name the embedding and the head.
        experts: Whether to adapt each routed expert too.
        tokens: Tokens, as ids or text, whose rows of the embedding and the head train in full.
    """

    rank: int = 16
    alpha: float = 32
    targets: Sequence[str] | None = None
    experts: bool = False
    tokens: Sequence[int | str] | None = None

    def __post_init__(self) -> None:
        require_positive("lora.rank", self.rank, integer=True)
        if self.rank > MAX_RANK:
            raise ConfigError(f"lora.rank: expected at most {MAX_RANK}, got {self.rank}")
        require_positive("lora.alpha", self.alpha)
        if not isinstance(self.experts, bool):
            raise ConfigError(f"lora.experts: expected true or false, got {self.experts!r}")
        object.__setattr__(self, "tokens", _tokens(self.tokens))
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


def _tokens(given: Any) -> tuple[int | str, ...] | None:
    tokens = given.tolist() if isinstance(given, np.ndarray | jax.Array) else given
    tokens = [tokens] if isinstance(tokens, str | numbers.Integral) else [] if tokens is None else tokens
    if not isinstance(tokens, Collection) or not all(
        isinstance(token, str | numbers.Integral) and not isinstance(token, bool) for token in tokens
    ):
        raise ConfigError(f"lora.tokens: expected a list of tokens or their ids, got {given!r:.80}")
    return tuple(token if isinstance(token, str) else int(token) for token in tokens) or None


class Adapter(nnx.Module):
    """A LinearOp: the update of an [out, in] matrix, or of one for each expert. It starts at zero."""

    def __init__(
        self, shape: tuple[int, ...], rank: int, scale: float, *, looked_up: bool = False, axes: tuple[Axis, ...] = ()
    ) -> None:
        """`axes` are the matrix's. Each factor has one of them, so that the tensor axis splits it alike."""
        *experts, outputs, inputs = shape
        std = 1.0 if looked_up else (3 * inputs) ** -0.5  # Those of PEFT's starts.
        # Muon takes a factor as one matrix, whatever its rows are.
        named = () if experts or {"gate_up", "gate_up_pairs"} & set(axes) else axes
        self.a = parameter(*experts, rank, inputs, std=std, axes=(None, *named[1:]), by_expert=bool(experts))
        self.b = parameter(*experts, outputs, rank, axes=named[:1], by_expert=bool(experts))
        self.scale = scale

    def multiply(self, inner: Multiply, shared: dict[str, Any], x: jax.Array, weight: jax.Array) -> jax.Array:
        narrow = shared["narrowed"][self] if "narrowed" in shared else narrowed(x, [self.low_rank()])[0]
        # In this order XLA lets the large product do the adding, in both passes.
        update = product(narrow, self.b[...])
        return inner(x, weight) + update

    def look_up(self, take: Take, ids: jax.Array) -> jax.Array:
        return self.scale * einsum("tr,ri->ti", take(self.b[...], ids), self.a[...])

    def linear(self, x: jax.Array, weight: jax.Array, multiply: Multiply | None = None) -> jax.Array:
        return linear(x, weight, functools.partial(self.multiply, multiply or product, {}))

    def low_rank(self) -> LowRank:
        """For a kernel that applies the update itself."""
        return LowRank(self.a[...], self.b[...], self.scale)

    def merged(self, weight: jax.Array) -> jax.Array:
        """For a module that cannot use `low_rank`. It costs a float32 copy of the experts, and their gradient."""
        return weight + self.scale * einsum("eor,eri->eoi", self.b[...], self.a[...], jnp.float32)


def adapter_of(module: nnx.Module, tensor: str) -> Adapter | None:
    """For a module that does not multiply by an `adaptable` tensor through `apply_linear`."""
    return op_of(module, tensor, "adapter")


def shared_by(adapters: Sequence[Adapter], x: jax.Array) -> dict[str, Any]:
    """The `shared` dict of the linears that read `x`, with which their adapters read it once."""
    return {"narrowed": dict(zip(adapters, narrowed(x, [one.low_rank() for one in adapters]), strict=True))}


def with_adapters(
    architecture: Architecture,
    lora: Lora,
    ranks: Mapping[str, int] | None = None,
    rows: Mapping[str, TrainedRows] | None = None,
) -> Architecture:
    """`ranks` gives some tensors a rank of their own, at the same scale. `rows` take the place of `lora.tokens`."""
    chosen, tables = _choose(architecture, lora), tables_of(architecture)
    base = as_base(architecture)
    adapters = {
        name: tuple(f"{name.removesuffix('.weight')}.lora_{side}.weight" for side in "AB")
        for name in (*base.tensors, *tables)
        if name in chosen
    }
    grown = functools.cache(functools.partial(_with_adapters, lora.scale))

    def adapted(part: Part) -> Part:
        paths = tuple(path for path, name in part.names.items() if name in chosen and name not in tables)
        added = {
            f"{op_path(path, 'adapter')}.{side}": name
            for path in paths
            for side, name in zip("ab", adapters[part.names[path]], strict=True)
        }
        own = tuple((path, (ranks or {}).get(part.names[path], int(lora.rank))) for path in paths)
        return Part(grown(part.blueprint, own), {**part.names, **added}) if own else part

    result = base.map_parts(adapted)
    # Tied tables get an adapter each, as in PEFT.
    for name, table in tables.items():
        if name in chosen:
            op = Adapter(base.tensors[table.tensor].shape, int(lora.rank), lora.scale, looked_up=table.part == "embed")
            result = with_table_op(result, table, "adapter", op, dict(zip("ab", adapters[name], strict=True)))
    if rows is None:
        rows = rows_of_tokens(architecture, [int(token) for token in lora.tokens or ()])
    return with_rows(result, rows).replace(adapters=adapters)


def as_base(architecture: Architecture) -> Architecture:
    """With nothing to train, and so with no float32 masters."""

    @functools.cache
    def untrained(blueprint: Blueprint) -> Blueprint:
        trained = ((path, spec) for path, spec in blueprint.tensors if spec.trainable)
        return blueprint.with_specs({path: spec._replace(role=untrained_role(spec.float32)) for path, spec in trained})

    return architecture.map_parts(lambda part: Part(untrained(part.blueprint), part.names))


def _choose(architecture: Architecture, lora: Lora) -> set[str]:
    adaptable = {name: spec for name, spec in architecture.tensors.items() if "adapter" in spec.accepts}
    linears = [name for name, spec in adaptable.items() if not spec.by_expert]
    experts = adaptable.keys() - linears
    if lora.experts and not experts:
        raise ConfigError("lora.experts: this model has no experts")
    of_layers = {name for layer in architecture.layers for name in layer.names.values()}.intersection(linears)
    of_layers = {name for name in of_layers if "if named" not in adaptable[name].accepts}
    chosen = (of_layers if lora.targets is None else set()) | (experts if lora.experts else set())
    named = [*linears, *tables_of(architecture)]
    for target in lora.targets or ():
        if target == "all-linear":
            chosen.update(of_layers)
        elif matches := [name for name in named if f".{name}".endswith(f".{target}.weight")]:
            chosen.update(matches)
        else:
            ends = {name.split(".")[-2] for name in named}
            of_experts = experts and target in ("gate_proj", "up_proj", "down_proj", "gate_up_proj")
            hint = "routed experts are chosen by experts=True alone" if of_experts else suggest(target, ends)
            raise ConfigError(f"lora.targets: {target!r} names no linear of the layers, and no table; {hint}")
    if not chosen:
        raise ConfigError("lora: this model's family declares no tensor that can be adapted")
    return chosen


def _with_adapters(scale: float, blueprint: Blueprint, ranks: tuple[tuple[str, int], ...]) -> Blueprint:
    specs = dict(blueprint.tensors)
    module = blueprint.unbound()
    adapters: dict[str, LinearOp] = {
        path: Adapter(specs[path].shape, rank, scale, axes=specs[path].axes) for path, rank in ranks
    }
    attach(module, "adapter", adapters)
    return Blueprint.of(module).with_specs(specs)
