"""Run each token through its experts, on whichever shard of the expert axis holds them."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.sharding import Mesh

from jengine.batching.statistics import Tree
from jengine.errors import ConfigError
from jengine.kernels import experts as wide_kernel
from jengine.kernels.experts import MATRICES, Experts
from jengine.kernels.fp8 import largest
from jengine.kernels.fp8_experts import Fp8Kernel
from jengine.kernels.grad_slots import GradSlots
from jengine.kernels.grouped import Groups, Tiling
from jengine.kernels.matmul import EXPENSIVE
from jengine.kernels.routes import Routes, one_hot
from jengine.model import Architecture, Tensors
from jengine.model.plain import PlainExperts
from jengine.parallel import exchange
from jengine.parallel.mesh import axes_across_nodes, divisors

logger = logging.getLogger(__name__)
# A shard's buffer for one round, as a multiple of an even load. More saves rounds, and costs memory in every layer.
CAPACITY_FACTOR = 1.5
# The fields of Experts whose gradients the kernel itself carries from round to round.
_RUNNING_TOTALS = (*MATRICES, "fp8_scales")


def expert_sizes(architecture: Architecture, devices: int) -> list[int]:
    """The sizes that the expert axis may have."""
    counts = architecture.expert_counts
    return divisors(math.gcd(devices, *counts)) if counts else [1]


def check_experts(architecture: Architecture, sizes: Mapping[str, int]) -> None:
    shards, choices = sizes["expert"], expert_sizes(architecture, math.prod(sizes.values()))
    if shards not in choices:
        split = (spec for spec in architecture.tensors.values() if spec.by_expert)
        things = {f"{spec.shape[0]} {'rows of a table' if 'looked_up' in spec.axes else 'experts'}" for spec in split}
        listed = " and ".join(sorted(things))
        problem = f"the model's {listed} do not divide over" if things else "a dense model has no experts for"
        raise ConfigError(f"mesh.expert: {problem} {shards} shards; choose from {choices}")


def log_expert_kernel(widths: tuple[int, ...], device: Any, dtype: jnp.dtype, *_: Any) -> None:
    tiling = Tiling.choose(1, widths, dtype, device)
    if tiling.on_hopper:
        logger.info("experts run on the Hopper grouped matmul")
    elif tiling.batched:
        logger.info("experts run as batched products over tiles")
    elif device.platform == "gpu":
        reason = "the Hopper kernel failed its check" if dtype == jnp.bfloat16 else "the fast ones need bfloat16"
        logger.warning("experts run on the slow portable grouped matmul, because %s", reason)


@dataclasses.dataclass(frozen=True)
class ExpertSplit:
    shards: int
    padded: bool = False  # See `exchange.wants_padding`.
    grad_slots: GradSlots | None = None  # Of the layer that is running.

    @classmethod
    def over(cls, mesh: Mesh) -> "ExpertSplit":
        shards, kind = mesh.shape["expert"], mesh.devices.flat[0].device_kind
        across_nodes = "expert" in axes_across_nodes(mesh)
        return cls(shards, shards > 1 and exchange.wants_padding(mesh.shape, kind, across_nodes=across_nodes))

    def apply(self, x: jax.Array, chosen: jax.Array, weights: jax.Array, experts: Experts) -> jax.Array:
        """See `Context.mix_experts`."""
        held = len(experts.down)  # The experts on this shard.
        tokens, k = chosen.shape
        counts = one_hot(chosen, held * self.shards).sum(axis=(0, 1), dtype=jnp.int32)
        tiling = Tiling.choose(chosen.size // held, experts.widths, x.dtype)
        if self.shards == 1:
            capacity = tiling.capacity(chosen.size, held)
            routes = Routes.of(chosen, exchange.starts(tiling.pad(counts)), capacity)
        else:
            capacity = tiling.capacity(
                min(math.ceil(CAPACITY_FACTOR * chosen.size), self.shards * tokens * min(k, held)), held
            )
            routes = Routes.of(chosen, exchange.starts(counts), chosen.size)
            counts = exchange.gather_counts(counts)
        routes, counts = jax.tree.map(lambda x: checkpoint_name(x, EXPENSIVE), (routes, counts))
        mix = functools.partial(_mix, _Plan(self.shards, tiling, capacity, self.padded), x, weights)
        if (offered := self.grad_slots) is None:
            return mix(experts, routes, counts, {})[0]
        names = {field: name for field in MATRICES if (name := offered.name_of(getattr(experts, field)))}
        slots = {field: offered.slots[name] for field, name in names.items()}
        y, slots = mix(experts, routes, counts, slots)
        offered.slots |= {name: slots[field] for field, name in names.items()}
        return y

    def largest_hidden(self, x: jax.Array, chosen: jax.Array, weights: jax.Array, experts: Experts) -> jax.Array:
        """The largest input of `down` on any shard, for a few tokens that all shards have."""
        own = chosen - lax.axis_index("expert") * len(experts.down)
        return lax.pmax(largest(PlainExperts.hidden(x, own, weights, experts)), "expert")

    def look_up(self, table: jax.Array, ids: jax.Array) -> jax.Array:
        """See `Context.look_up_sharded`. A shard reads its rows for every shard's ids, and the results are added up."""
        if self.shards == 1:
            return table[ids]
        own = lax.all_gather(ids, "expert", tiled=True) - lax.axis_index("expert") * len(table)
        rows = table.at[own].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return lax.psum_scatter(rows, "expert", tiled=True)


class _Round(NamedTuple):
    groups: Groups
    send: Callable[[jax.Array], jax.Array]
    bring_back: Callable[[jax.Array, jax.Array], jax.Array]  # Writes each result over the row that it came from.


@dataclasses.dataclass(frozen=True)
class _Plan:
    shards: int
    tiling: Tiling
    capacity: int
    padded: bool

    def round(self, counts: jax.Array, number: Any) -> _Round:
        if self.shards == 1:
            groups = Groups.ending_at(jnp.cumsum(self.tiling.pad(counts)), self.tiling)
            return _Round(groups, lambda rows: rows, lambda results, _: results)
        groups, out, back = exchange.plan_round(counts, self.tiling, self.capacity, number)
        send = functools.partial(out.fill, capacity=self.capacity, padded=self.padded)
        return _Round(groups, send, functools.partial(back.write, padded=self.padded))

    def later_rounds(self, counts: jax.Array, run: Callable[[_Round, Tree], Tree], total: Tree) -> Tree:
        """Only skewed routing needs these, and they keep nothing for the backward pass."""
        if self.shards == 1:
            return total
        rounds = exchange.count_rounds(counts, self.tiling, self.capacity)
        return lax.fori_loop(1, rounds, lambda number, total: run(self.round(counts, number), total), total)


def _kernel_for(experts: Experts, dtype: jnp.dtype) -> Any:
    return wide_kernel if experts.fp8_scales is None else Fp8Kernel(experts.fp8_scales, dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _mix(plan: _Plan, *inputs: Any) -> tuple[jax.Array, Tensors]:
    """The last input has grad slots by the name of their field. They pass through, and get those fields' gradients."""
    return _forward(plan, *inputs[:-1])[0], inputs[-1]


def _forward(
    plan: _Plan, x: jax.Array, weights: jax.Array, experts: Experts, routes: Routes, counts: jax.Array
) -> tuple[jax.Array, Any]:
    kernel, scales = _kernel_for(experts, x.dtype), routes.to_rows(weights)
    if experts.fp8_scales is None:
        experts, rounded = jax.tree.map(lambda weight: weight.astype(x.dtype), experts), None
    else:
        experts, rounded = kernel.prepare(experts), routes.dispatch(kernel.input_bytes(x))

    def run(now: _Round, rows: jax.Array) -> tuple[jax.Array, Any]:
        arrived = now.send(rows if rounded is None else rounded)
        projected = checkpoint_name(kernel.project(arrived, experts, now.groups), EXPENSIVE)
        own_scales = checkpoint_name(now.send(scales), EXPENSIVE)
        results = kernel.finish(projected, own_scales, experts, now.groups)
        return now.bring_back(results, rows), (projected, own_scales)

    rows, kept = run(plan.round(counts, 0), routes.dispatch(x))
    rows = plan.later_rounds(counts, lambda now, rows: run(now, rows)[0], rows)
    return routes.combine(rows), (x, weights, experts, routes, counts, kept)


@jax.tree_util.register_static
class _Frozen(frozenset[str]):
    """The fields of the Experts that no gradient is asked for."""


def _forward_noting_frozen(plan: _Plan, *inputs: Any) -> tuple[Any, Any]:
    """A frozen weight's gradient is left out here, since the loop over rounds would keep it from being pruned."""
    fields = vars(inputs[2]).items()
    *values, slots = custom_vjp_primal_tree_values(inputs)
    frozen = _Frozen(name for name, x in fields if not getattr(x, "perturbed", True))
    y, saved = _forward(plan, *values)
    return (y, slots), (*saved, frozen)


def _backward(plan: _Plan, saved: Any, cotangents: tuple[jax.Array, Tensors]) -> tuple[Any, ...]:
    dy, d_slots = cotangents
    totals = {name: x for name, x in d_slots.items() if not isinstance(x, SymbolicZero)}
    if isinstance(dy, SymbolicZero):
        return *(None,) * 5, dict.fromkeys(d_slots) | totals
    x, weights, experts, routes, counts, kept, frozen = saved
    kernel = _kernel_for(experts, x.dtype)
    if experts.fp8_scales is None:
        rounded, d_results = None, routes.dispatch(dy)
    else:
        rounded, d_results = routes.dispatch(kernel.input_bytes(x)), routes.dispatch(kernel.gradient_bytes(dy))
        totals["fp8_scales"] = kernel.token_maxima(x, dy, routes.routed)

    def run(now: _Round, total: tuple[Any, ...], kept: Any = None) -> tuple[Any, ...]:
        rows, scales, matrices, earlier = total
        arrived = now.send(rows if rounded is None else rounded)
        projected, own_scales = kept or (kernel.project(arrived, experts, now.groups), now.send(scales))
        d_arrived = now.send(d_results)
        inputs = arrived, projected, own_scales, d_arrived, experts, now.groups
        dx, d_scales, added = kernel.gradients(*inputs, frozen, matrices)
        matrices = {name: getattr(added, name) for name in _RUNNING_TOTALS}
        added = dataclasses.replace(added, **dict.fromkeys(_RUNNING_TOTALS))
        others = added if earlier is None else jax.tree.map(jnp.add, earlier, added)
        return now.bring_back(dx, rows), now.bring_back(d_scales, scales), matrices, others

    # The rows are k times the size of `x`, so they are gathered again and not kept.
    first = run(plan.round(counts, 0), (routes.dispatch(x), routes.to_rows(weights), totals, None), kept)
    d_rows, d_scales, matrices, others = plan.later_rounds(counts, run, first)
    d_slots = {name: matrices.pop(name) for name in d_slots}  # These weights then get no gradient of their own.
    d_experts = dataclasses.replace(others, **matrices)
    return routes.combine(d_rows), routes.to_choices(d_scales), d_experts, None, None, d_slots


_mix.defvjp(_forward_noting_frozen, _backward, symbolic_zeros=True)
