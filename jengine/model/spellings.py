"""How a checkpoint stores one of a model's tensors: whole, or in pieces, such as a matrix for each expert."""

from collections.abc import Callable, Mapping

import numpy as np

Index = tuple[int | slice, ...]
# For each stored name, the part of the tensor that it holds. Together the parts cover the tensor once.
Spelling = Mapping[str, Index]


def whole(name: str) -> Spelling:
    return {name: ()}


def piece_shape(shape: tuple[int, ...], index: Index) -> tuple[int, ...]:
    return np.broadcast_to(0, shape)[index].shape


def assemble(
    spelling: Spelling, shape: tuple[int, ...], wanted: Index, read: Callable[[str, tuple[slice, ...]], np.ndarray]
) -> np.ndarray:
    """The `wanted` slices of a tensor, reading only what overlaps them."""
    box = _ranges(wanted, shape)
    out = np.empty([len(axis) for axis in box], np.float32)
    for name, index in spelling.items():
        held = _ranges(index, shape)
        common = [range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(box, held, strict=True)]
        if all(common):
            dropped = [axis for axis, part in enumerate(index) if isinstance(part, int)]
            part = tuple(x for axis, x in enumerate(_within(common, held)) if axis not in dropped)
            out[_within(common, box)] = np.expand_dims(read(name, part), dropped)
    return out


def _ranges(index: Index, shape: tuple[int, ...]) -> list[range]:
    parts = [slice(part, part + 1) if isinstance(part, int) else part for part in index]
    return [range(size)[part] for size, part in zip(shape, parts + [slice(None)] * len(shape), strict=False)]


def _within(inner: list[range], outer: list[range]) -> tuple[slice, ...]:
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True))
