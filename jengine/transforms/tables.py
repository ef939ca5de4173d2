"""The embedding and the head under LoRA: where they lie, and the rows of chosen tokens that train in full."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jengine.errors import ConfigError
from jengine.kernels.matmul import Multiply, product
from jengine.model import Architecture, Blueprint, Part, parameter
from jengine.model.architecture import TrainedRows
from jengine.model.linear import LinearOp, Take, attach, op_path

# Adam moves a logit by the rate times the width. At this width the rate that suits LoRA also suits a row.
_USUAL_WIDTH = 8192
_MAX_RATE_FACTOR = 16


class Table(NamedTuple):
    """One use of a [vocabulary, width] tensor."""

    part: str  # "embed" or "head".
    path: str  # In that part.
    tensor: str  # Tied tables have the same.


def tables_of(architecture: Architecture) -> dict[str, Table]:
    """By their names in a checkpoint. A tied head has the name that it would have alone."""
    aliases = {name: alias for alias, name in architecture.checkpoint.aliases.items()}
    tables: dict[str, Table] = {}
    for role, part in (("embed", architecture.embed), ("head", architecture.head)):
        for path, name in part.names.items():
            if "table" in architecture.tensors[name].accepts:
                tables[aliases.get(name, f"{role}.{name}") if name in tables else name] = Table(role, path, name)
    return tables


class RowUpdate(nnx.Module):
    """A LinearOp: what is added to some tokens' rows of a table. It starts at zero. The table gets no gradient."""

    def __init__(self, shape: tuple[int, ...], ids: tuple[int, ...]) -> None:
        self.delta = parameter(len(ids), shape[1])
        self.vocab_size, self.ids = shape[0], ids

    def multiply(self, inner: Multiply, shared: dict[str, Any], x: jax.Array, weight: jax.Array) -> jax.Array:
        return inner(x, weight).at[:, np.array(self.ids)].add(product(x, self.delta[...]), unique_indices=True)

    def look_up(self, take: Take, ids: jax.Array) -> jax.Array:
        places = np.full(self.vocab_size, -1, np.int32)
        places[list(self.ids)] = range(len(self.ids))
        place = jnp.asarray(places)[ids]
        return jnp.where((place >= 0)[:, None], take(self.delta[...], place), 0)


def rows_name(table: str) -> str:
    return f"{table.removesuffix('.weight')}.lora_rows.weight"


def rows_of_tokens(architecture: Architecture, ids: Sequence[int]) -> dict[str, TrainedRows]:
    """These tokens' rows of every table. Tied tables share theirs."""
    tables, size = tables_of(architecture), architecture.sizes.vocab_size
    if ids and not tables:
        raise ConfigError("lora.tokens: this model's family declares no table whose rows can be trained")
    if outside := [token for token in ids if not 0 <= token < size]:
        raise ConfigError(f"lora.tokens: expected ids from 0 to {size - 1}, got {outside[0]}")
    chosen = tuple(sorted(set(ids)))
    return {name: TrainedRows(rows_name(table.tensor), chosen) for name, table in tables.items() if chosen}


def trained_ids(rows: Mapping[str, TrainedRows]) -> list[int]:
    """The tokens whose row trains in any table."""
    return sorted({token for own in rows.values() for token in own.ids})


def with_rows(architecture: Architecture, rows: Mapping[str, TrainedRows]) -> Architecture:
    if not rows:
        return architecture
    tables = tables_of(architecture)
    for name, (tensor, ids) in rows.items():
        update = RowUpdate(architecture.tensors[tables[name].tensor].shape, ids)
        architecture = with_table_op(architecture, tables[name], "rows", update, {"delta": tensor})
    factor, names = rate_factor(architecture.sizes.width), {own.tensor for own in rows.values()}
    faster = optax.stateless(lambda updates, _: updates | {name: factor * updates[name] for name in sorted(names)})
    return architecture.replace(trained_rows=dict(rows), links={**architecture.upkeep.links, "rows": faster})


def rate_factor(width: int) -> float:
    """On the rows' learning rate. A narrow model's untrained rows would otherwise take hundreds of steps to part."""
    return float(np.clip(2.0 ** round(math.log2(_USUAL_WIDTH / width)), 1, _MAX_RATE_FACTOR))


def with_table_op(
    architecture: Architecture, table: Table, kind: str, op: LinearOp, names: Mapping[str, str]
) -> Architecture:
    """`names` are the model's for the op's own tensors."""
    part: Part = getattr(architecture, table.part)
    module = part.blueprint.unbound()
    attach(module, kind, {table.path: op})
    added = {f"{op_path(table.path, kind)}.{path}": name for path, name in names.items()}
    blueprint = Blueprint.of(module).with_specs(dict(part.blueprint.tensors))
    return architecture.replace(**{table.part: Part(blueprint, {**part.names, **added})})
