"""How a checkpoint stores a model's tensors: whole, in pieces such as a matrix for each expert, or encoded."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

Index = tuple[int | slice, ...]
# For each stored name, the part of the tensor that it holds. Together the parts cover the tensor once.
Spelling = Mapping[str, Index]


def whole(name: str) -> Spelling:
    return {name: ()}


class Transposed(tuple):
    """In place of an Index: the whole tensor, stored with its last two axes swapped."""


TRANSPOSED = Transposed()


def oriented(piece: Any, index: Index) -> Any:
    """From the model's order of axes to the files', or back."""
    return piece.swapaxes(-1, -2) if isinstance(index, Transposed) else piece


class Encoded(NamedTuple):
    """A tensor of floats that the files hold in another form, such as integers and their scales."""

    shape: tuple[int, ...]
    pieces: tuple[str, ...]  # The names in the files.
    decode: Callable[..., np.ndarray]  # From the pieces, in that order.


@dataclasses.dataclass(frozen=True)
class CheckpointMap:
    """An import decodes the files' tensors, and then finds the model's among them. An export writes them decoded."""

    # Given the shape of each tensor in the files, those that must be decoded, under the names that they then have.
    encoded: Callable[[Mapping[str, tuple[int, ...]]], Mapping[str, Encoded]] = lambda _: {}
    # The ways in which a checkpoint may store a tensor of this name and shape, the usual one first.
    spellings: Callable[[str, tuple[int, ...]], Sequence[Spelling]] = lambda name, _: [whole(name)]
    # Tensors that a checkpoint may hold twice: the second name, and the name in use.
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # The same, but the second is not used. Where the files have it, an export writes the trained tensor there again.
    repeats: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # Prefixes of a checkpoint's tensors that the model leaves out, with what they are. An export copies them.
    left_out: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # Keys of the language model's config that count such layers. Each layer is known by the prefix of some tensor.
    # An export that lacks a prefix's tensors sets the key to the number of prefixes before it.
    left_out_counts: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    # Keys that an export and a checkpoint set in their config.
    export_config: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # Keys of the language model's config that an export leaves out, so that a later run does not inherit them.
    training_keys: Sequence[str] = ()
    # Other prefixes that an adapter's tensors may have, each with the model's own.
    adapter_prefixes: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # Integers that the model derives from its config, by the ends of their names. An import checks any that the files
    # have, and an export writes them all.
    constants: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)


def piece_shape(shape: tuple[int, ...], index: Index) -> tuple[int, ...]:
    return oriented(np.broadcast_to(0, shape)[index], index).shape


def assemble(
    spelling: Spelling,
    shape: tuple[int, ...],
    wanted: Index,
    read: Callable[[str, tuple[slice, ...]], np.ndarray],
    dtype: Any = np.float32,
) -> np.ndarray:
    """The `wanted` slices of a tensor, reading only what overlaps them."""
    box = _ranges(wanted, shape)
    out = np.empty([len(axis) for axis in box], dtype)
    for name, index in spelling.items():
        held = _ranges(index, shape)
        common = [range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(box, held, strict=True)]
        if all(common):
            dropped = [axis for axis, part in enumerate(index) if isinstance(part, int)]
            part = tuple(x for axis, x in enumerate(_within(common, held)) if axis not in dropped)
            if isinstance(index, Transposed):
                part = (*part[:-2], part[-1], part[-2])
            out[_within(common, box)] = np.expand_dims(oriented(read(name, part), index), dropped)
    return out


def _ranges(index: Index, shape: tuple[int, ...]) -> list[range]:
    parts = [slice(part, part + 1) if isinstance(part, int) else part for part in index]
    return [range(size)[part] for size, part in zip(shape, parts + [slice(None)] * len(shape), strict=False)]


def _within(inner: list[range], outer: list[range]) -> tuple[slice, ...]:
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True))
