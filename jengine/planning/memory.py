"""The bytes that each device holds at the peak of a step."""

import math

from jax.sharding import NamedSharding

from jengine.batching.media import PIXELS
from jengine.model import Part
from jengine.parallel.context import ContextSplit
from jengine.parallel.exchange import nodes_spanned, wants_padding
from jengine.parallel.expert import CAPACITY_FACTOR
from jengine.planning.probes import bytes_per_patch, bytes_per_token, passed_per_token
from jengine.planning.run import Run
from jengine.step.offload import worth_moving
from jengine.step.platform import GPU_SIZES

# An offloaded tensor's step holds its weight, its two moments, and copies of its gradient and of its new weight.
_STREAMED_COPIES = 5
# The gathered inputs and unscattered results of blocks on a tensor axis, with their gradients, as in compiled steps.
_GATHERED_COPIES = 10


def memory(run: Run, *, moments: float = 2) -> dict[str, int]:
    """By part, for an optimizer with `moments` tensors a weight. Working memory and workspace are estimates."""
    specs = [(run.layout.placements[key].spec, size) for key, size in view_elements(run).items()]
    on_host = host_memory(run, moments=moments)
    parts = {name: size - on_host.get(name, 0) for name, size in _state(run, moments).items()} | {
        "compute copy": sum(size * spec.held_type(run.model.dtype).itemsize for spec, size in specs),
        "gradients": 4 * sum(size for spec, size in specs if spec.trainable),
    }
    in_step = {
        "saved activations": _fetched(run) if "activations" in run.offload else _saved(run),
        "working memory": round(_working(run)),
        **({"cuDNN's workspace": workspace} if (workspace := _attention_workspace(run)) else {}),
        **({"indexers' selections": selections} if (selections := _selection_bytes(run)) else {}),
    }
    if "optimizer" in run.offload and moments:
        streamed = _STREAMED_COPIES * max(_master_bytes(run).values(), default=0)
        in_step["working memory"] += max(streamed - sum(in_step.values()), 0)
    return parts | in_step


def host_memory(run: Run, *, moments: float = 2) -> dict[str, int]:
    """What offload keeps on the host for each device, by part."""
    state = _state(run, moments, moved_only=True) if "optimizer" in run.offload else {}
    return state | ({"saved activations": _saved(run)} if "activations" in run.offload else {})


def _state(run: Run, moments: float, *, moved_only: bool = False) -> dict[str, int]:
    tensors = run.layout.abstract_tensors()
    masters = {name: size for name, size in _master_bytes(run).items() if worth_moving(tensors[name]) or not moved_only}
    trained = sum(masters.get(name, 0) for name in run.layout.trainable)
    return {"master weights": sum(masters.values()), "optimizer state": round(moments * trained)}


def _master_bytes(run: Run) -> dict[str, int]:
    shapes = {name: run.layout.tensors[name].shape for name in run.layout.masters}
    return {name: 4 * _held(run.layout.logical_sharding(shape, name), shape) for name, shape in shapes.items()}


def _saved(run: Run) -> int:
    # Every stage has room for every slot, filled or not.
    kept = sum(bytes_per_token(run, run.recompute)[slot.part.blueprint] for slot in run.layout.slots)
    encoded = run.own_patches and run.own_patches * bytes_per_patch(run.model, run.device_kind, run.recompute)
    gathered = sum(len(run.split_blocks(slot.part)) for slot in run.layout.slots) if run.recompute == "none" else 0
    return round(run.depth * (run.own_tokens * kept + encoded + gathered * from_other_shards(run)))


def from_other_shards(run: Run) -> int:
    """What a block's gather over the tensor axis adds to the hidden states."""
    return (run.split.tensor - 1) * hidden_bytes(run)


def _fetched(run: Run) -> int:
    """Of offloaded activations, those of the next layer, which arrive during this one's backward pass."""
    return round(run.own_tokens * max(bytes_per_token(run, run.recompute).values()))


def view_elements(run: Run) -> dict[str, int]:
    """How much a device holds of each tensor of the compute view."""
    return {
        key: _held(
            NamedSharding(run.layout.mesh, at.partition),
            (len(at.members), *at.spec.shape) if at.staged else at.spec.shape,
        )
        for key, at in run.layout.placements.items()
    }


def _held(sharding: NamedSharding, shape: tuple[int, ...]) -> int:
    return math.prod(sharding.shard_shape(shape))


def _working(run: Run) -> float:
    """The larger of what the head and one layer's backward pass need, with what is alive during both."""
    architecture, itemsize = run.model.architecture, run.model.dtype.itemsize
    head, embed = (part.names.values() for part in (architecture.head, architecture.embed))
    logits = min(max(GPU_SIZES.head_chunks), run.own_tokens) * architecture.sizes.vocab_size * itemsize
    in_head = itemsize * run.elements(head, sharded=True) + 4 * run.elements(run.trained(head)) + 2 * logits
    # Each further pass through the head has an unreduced gradient of its own.
    in_head += 4 * len(architecture.traits.lookahead) * run.elements(run.trained(head), sharded=True)
    in_layer = max(
        # Two layers' gathered weights and unreduced gradients; activations, made again, and their gradients.
        2 * _gathered(run, slot.part)
        + 2 * 4 * run.elements(run.trained(slot.part.names.values()), sharded=True)
        + 2 * _made_again(run, slot.part)
        + _wide_weights(run, slot.part)
        + _expert_working(run, slot.part)
        + _GATHERED_COPIES * from_other_shards(run) * bool(run.split_blocks(slot.part))
        for slot in run.layout.slots
    )
    if run.split.shards > 1 and run.split.strategy == "all_gather":
        key_features = max((spec.kv_heads * spec.head_dim for spec in architecture.sizes.attention), default=0)
        in_layer += 2 * (2 * itemsize + 4) * run.tokens * key_features
    # Within one stage, XLA sets the embedding's unreduced gradient aside at the start.
    beside = 4 * run.elements(run.trained(embed), sharded=True) if run.layout.stages == 1 else 0
    beside += 2 * max(passed_bytes(run) - hidden_bytes(run), 0)  # Values for later layers, and their gradients.
    # Further hidden states and their gradients, as found in compiled steps. Tiled layers do not overlap, and so
    # hold fewer, unless attention trades them between shards.
    hidden_copies = (3 if run.split.shards > 1 else 1.5) if run.tiled else 4
    return (
        max(in_head, in_layer) + beside + hidden_copies * hidden_bytes(run) + _pixel_bytes(run) + _exchange_bytes(run)
    )


def _made_again(run: Run, part: Part) -> float:
    """A layer's activations. Those that it makes a tile at a time count for one tile."""
    whole = bytes_per_token(run, "selective")[part.blueprint]
    if not run.tiled:
        return run.own_tokens * whole
    outside_tiles = bytes_per_token(run, "selective", tiled=True)[part.blueprint]
    return run.own_tokens * outside_tiles + run.tile_tokens * (whole - outside_tiles)


def _gathered(run: Run, part: Part) -> int:
    types = {key: run.layout.placements[key].spec.held_type(run.model.dtype) for key in part.names.values()}
    return sum(dtype.itemsize * run.elements([key], sharded=True) for key, dtype in types.items())


def _wide_weights(run: Run, part: Part) -> int:
    """Quantised matrices are widened to the compute type, and a loop over tiles takes the others in float32."""
    shards, itemsize = run.layout.mesh.shape["expert"], run.model.dtype.itemsize
    matrices = (spec for _, spec in part.blueprint.tensors if spec.matrix)
    return sum((itemsize if spec.form else 4 * run.tiled) * math.prod(spec.held_shape(shards)) for spec in matrices)


def _attention_workspace(run: Run) -> int:
    """For the batch that needs most, so that memory does not run out in the middle of a run."""
    specs = run.model.architecture.sizes.attention
    split = ContextSplit.choose(run.kernel_for, specs, run.layout.mesh, run.context_strategy)
    return max((split.workspace(spec, run.own_tokens) for spec in specs), default=0)


def _selection_bytes(run: Run) -> int:
    """A bit for each pair of a query and a key: those that layers keep, and two copies of the one in use."""
    indexed = sum(spec.indexer is not None for spec in run.model.architecture.sizes.attention)
    if not indexed:
        return 0
    kept = 0 if run.recompute == "full" else run.depth * math.ceil(indexed / len(run.layout.counts)) * run.layout.chunks
    queries = run.tokens if run.split.strategy == "all_to_all" else run.own_tokens
    return (kept * run.own_tokens + 2 * queries) * run.tokens // 8


def _pixel_bytes(run: Run) -> int:
    """Of the whole call's images."""
    media = run.model.architecture.vision.media
    a_patch = 0 if media is None else math.prod(media.forms[PIXELS][1]) * run.model.dtype.itemsize
    return run.microbatches * run.own_patches * a_patch


def _expert_working(run: Run, part: Part) -> float:
    """The experts' weight gradients before they are accumulated, and the routed rows of the backward pass."""
    specs = {key: run.layout.placements[key].spec for key in part.names.values()}
    experts = [key for key, spec in specs.items() if spec.by_expert and (spec.matrix or spec.trainable)]
    if not experts:
        return 0
    return (
        4 * run.elements(run.trained(experts), sharded=False) + 3 * routed_bytes(run) * run.tile_tokens / run.own_tokens
    )


def _exchange_bytes(run: Run) -> float:
    """The rows that the experts trade. XLA keeps them in a pool of its own, which the head cannot use."""
    sizes = run.layout.mesh.shape
    if sizes["expert"] == 1:
        return 0
    # As found in compiled steps: a ragged exchange takes two more buffers for each further node. Padding takes one,
    # unless the experts' kernel accumulates their gradient.
    in_kernel = any(map(run.layout.adds_in_kernel, run.layout.placements)) and not (run.tiled or run.offload)
    buffers = 4 - in_kernel if wants_padding(sizes, run.device_kind) else 1 + 2 * nodes_spanned(sizes)
    return buffers * CAPACITY_FACTOR * routed_bytes(run) * run.tile_tokens / run.own_tokens


def routed_bytes(run: Run) -> int:
    sizes = run.model.architecture.sizes
    if not sizes.routed_width:
        return sizes.experts_per_token * hidden_bytes(run)
    return sizes.experts_per_token * run.own_tokens * sizes.routed_width * run.model.dtype.itemsize


def hidden_bytes(run: Run) -> int:
    """Of the hidden states of a device's tokens, which is all that a layer keeps under full recomputation."""
    return round(run.own_tokens * min(bytes_per_token(run, "full").values()))


def passed_bytes(run: Run) -> int:
    """Of what passes between layers: the hidden states, and any values beside them, such as shared keys."""
    return round(run.own_tokens * passed_per_token(run.model))
