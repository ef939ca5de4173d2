"""Cut a model's layers into the pipeline's virtual stages."""

import itertools
import math
from collections.abc import Mapping, Sequence

from jengine.errors import ConfigError
from jengine.model import Architecture, Blueprint, Part
from jengine.parallel.mesh import divisors

_Waiting = tuple[range, ...]  # The layers of each virtual stage that have no slot yet.
_BEAM_WIDTH = 32


def check_stages(architecture: Architecture, sizes: Mapping[str, int], chunks: int) -> None:
    layers, stages, devices = len(architecture.layers), sizes["pipeline"], math.prod(sizes.values())
    if stages > layers:
        choices = [size for size in divisors(devices) if size <= layers]
        raise ConfigError(
            f"mesh.pipeline: {stages} stages are more than the model's {layers} layer(s); choose from {choices}"
        )
    if stages > 1 and stages * chunks > layers:
        raise ConfigError(
            f"pipeline_chunks: {stages} stages of {chunks} chunks are more than the model's {layers} layers; "
            f"choose from {list(range(1, layers // stages + 1))}"
        )


def head_cost(architecture: Architecture, keys: float = 0) -> float:
    """The head's FLOPs, in layers. The cut leaves attention out, so that a state fits whatever the data's lengths."""
    # An adapter does not count, so that all adapters of a model can share its base.
    part, adapters = architecture.head, architecture.adapter_tensors
    shapes = (spec.shape for path, spec in part.blueprint.tensors if part.names[path] not in adapters)
    head = 6 * sum(math.prod(shape) for shape in shapes if len(shape) > 1)
    head *= 1 + len(architecture.traits.lookahead)
    return head * len(architecture.layers) / (architecture.sizes.flops_per_token(keys) - head)


def balance(layers: int, virtual_stages: int, head: float) -> list[int]:
    """The layers of each virtual stage, to minimise the slowest one's cost. The last may get the head alone."""
    if virtual_stages == 1:
        return [layers]

    def with_last(last: int) -> list[int]:
        each, extra = divmod(layers - last, virtual_stages - 1)
        return [each + (number < extra) for number in range(virtual_stages - 1)] + [last]

    cuts = map(with_last, range(layers // virtual_stages, -1, -1))
    return min(cuts, key=lambda counts: max(counts[0], counts[-1] + head))


def fill_slots(layers: Sequence[Part], counts: Sequence[int]) -> list[list[int | None]]:
    """For each slot, the layer that each virtual stage runs in it, if any. A slot holds one kind of layer."""
    numbers: dict[Blueprint, int] = {}
    kinds = [numbers.setdefault(layer.blueprint, len(numbers)) for layer in layers]
    ends = itertools.accumulate(counts)
    # Every stage has room for every slot, so a beam search looks for few. It keeps the slots that lead to each state.
    reached: dict[_Waiting, list[list[int | None]]] = {
        tuple(range(end - count, end) for end, count in zip(ends, counts, strict=True)): []
    }
    finished = tuple(range(0) for _ in counts)
    while finished not in reached:
        further: dict[_Waiting, list[list[int | None]]] = {}
        for waiting, slots in reached.items():
            for kind in dict.fromkeys(kinds[own[0]] for own in waiting if own):
                slot = [own[0] if own and kinds[own[0]] == kind else None for own in waiting]
                left = tuple(own if n is None else own[1:] for own, n in zip(waiting, slot, strict=True))
                further.setdefault(left, [*slots, slot])
        nearest = sorted(further, key=lambda waiting: sum(len(own) ** 2 for own in waiting))
        reached = {waiting: further[waiting] for waiting in nearest[:_BEAM_WIDTH]}
    return reached[finished]
