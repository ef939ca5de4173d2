"""See a quantised checkpoint as one of float32 tensors. Reading a slice decodes only that slice."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jengine.errors import ConfigError
from jengine.io.quantisation_config import Block, Scheme
from jengine.io.stored import FLOATS, TYPES, Box, Coded, Read, Stored
from jengine.kernels.codes import TABLES, Values

Shape = tuple[int, ...]

_FP8: dict[str, Values] = {"F8_E4M3": "e4m3", "F8_E5M2": "e5m2"}
_EXPONENTS = ("F8_E8M0", "U8")  # A byte that stands for 2 ** (byte - 127).
# Activations and the cache are not quantised in training, so their scales have no use.
_OF_ACTIVATIONS = (
    "activation_scale",
    *(f".{of}_{what}" for of in ("input", "output", "q", "k", "v", "kv") for what in ("scale", "zero_point")),
)


def dequantised(tensors: Mapping[str, Stored], schemes: Sequence[Scheme]) -> dict[str, Stored]:
    """Each quantised weight takes the place of its pieces, whose types and shapes are checked at once."""
    if not schemes:
        return dict(tensors)
    rest = {name: tensor for name, tensor in tensors.items() if not name.endswith(_OF_ACTIVATIONS)}
    of = {kind: [scheme for scheme in schemes if scheme.values == kind] for kind in ("fp8", "mxfp4", "int4")}
    decoded = {}
    for name, tensor in tensors.items():
        if of["fp8"] and tensor.dtype in _FP8 and name in rest:
            weight, decode = name, functools.partial(_fp8, schemes=of["fp8"])
        elif of["mxfp4"] and name.endswith("_blocks"):
            weight, decode = name.removesuffix("_blocks"), functools.partial(_mxfp4_experts, schemes=of["mxfp4"])
        elif of["mxfp4"] and name.endswith("_packed") and (tensor.dtype == "U8" or not of["int4"]):
            weight, decode = name.removesuffix("_packed"), functools.partial(_mxfp4, schemes=of["mxfp4"])
        elif of["int4"] and name.endswith("_packed"):
            weight, decode = name.removesuffix("_packed"), functools.partial(_int4, schemes=of["int4"])
        else:
            continue
        if weight != name and weight in tensors:
            raise ConfigError(f"the checkpoint has both {weight!r} and {name!r}")
        decoded[weight] = decode(_Pieces(weight, rest))
    return rest | decoded


def looks_quantised(tensors: Mapping[str, Stored]) -> bool:
    return any(x.dtype in _FP8 or name.endswith(("_packed", "_blocks", ".qweight")) for name, x in tensors.items())


class _Scales(NamedTuple):
    read: Read  # The scale of each block in a box of the grid.
    block: Shape
    exponents: bool
    symmetric: bool  # Whether the config lets the weight do without zero points.

    def of(self, values: Values, codes: Read, zero_points: Read | None = None) -> Coded:
        return Coded(values, codes, self.block, self.read, self.exponents, zero_points)


class _Pieces:
    """The tensors whose names are a weight's with a suffix. Those that are taken leave `tensors`."""

    def __init__(self, weight: str, tensors: dict[str, Stored]) -> None:
        self.weight, self._tensors = weight, tensors

    def has(self, suffix: str) -> bool:
        return self.weight + suffix in self._tensors

    def take(self, suffix: str, types: Collection[str], least_axes: int = 0) -> Stored:
        name = self.weight + suffix
        if name not in self._tensors:
            raise ConfigError(f"the checkpoint lacks tensor {name!r}, to decode {self.weight!r} from")
        tensor = self._tensors.pop(name)
        if tensor.dtype not in types:
            raise self.error(suffix, f"the type {' or '.join(types)}", tensor.dtype)
        if len(tensor.shape) < least_axes:
            raise self.error(suffix, f"at least {least_axes} axes", f"the shape {tensor.shape}")
        return tensor

    def scales(self, suffix: str, types: Collection[str], shape: Shape, schemes: Sequence[Scheme]) -> _Scales:
        """Their shape shows which of the config's schemes the weight has."""
        scales = self.take(suffix, types)
        blocks = {scheme: _block_sizes(shape, scheme.block, scales.shape) for scheme in schemes}
        grids = {scheme: _grid(shape, block) for scheme, block in blocks.items()}
        fitting = [scheme for scheme, grid in grids.items() if grid == scales.shape]
        fitting = fitting or [scheme for scheme, grid in grids.items() if _squeezed(grid) == _squeezed(scales.shape)]
        if not fitting:
            wanted = " or ".join(dict.fromkeys(map(str, grids.values())))
            raise self.error(suffix, f"the shape {wanted} for a weight of shape {shape}", scales.shape)
        if len({blocks[scheme] for scheme in fitting}) > 1:
            sizes = " and ".join(str(scheme.block) for scheme in fitting)
            raise ConfigError(f"tensor {self.weight + suffix!r}: its shape fits the config's blocks of both {sizes}")
        read, symmetric = _as_grid(scales, grids[fitting[0]]), any(scheme.symmetric for scheme in fitting)
        return _Scales(read, blocks[fitting[0]], scales.dtype in _EXPONENTS, symmetric)

    def error(self, suffix: str, expected: str, got: object) -> ConfigError:
        return ConfigError(f"tensor {self.weight + suffix!r}: expected {expected}, got {got}")


def _fp8(pieces: _Pieces, schemes: Sequence[Scheme]) -> Stored:
    codes = pieces.take("", _FP8, least_axes=2)
    # Both names hold a factor, whatever the second suggests.
    suffix = "_scale" if pieces.has("_scale") else "_scale_inv"
    scales = pieces.scales(suffix, (*FLOATS, *_EXPONENTS), codes.shape, schemes)
    return _decoded(codes.shape, scales.of(_FP8[codes.dtype], lambda box: codes.read(box).view(np.uint8)))


def _mxfp4(pieces: _Pieces, schemes: Sequence[Scheme]) -> Stored:
    packed = pieces.take("_packed", ("U8",), least_axes=2)
    shape = (*packed.shape[:-1], 2 * packed.shape[-1])
    scales = pieces.scales("_scale", _EXPONENTS, shape, schemes)
    return _decoded(shape, scales.of("e2m1", functools.partial(_unpack, packed.read, 2)))


def _mxfp4_experts(pieces: _Pieces, schemes: Sequence[Scheme]) -> Stored:
    """The files hold [experts, out, in / 32, 16], and the unquantised model [experts, in, out]."""
    blocks = pieces.take("_blocks", ("U8",))
    if len(blocks.shape) != 4 or blocks.shape[-1] != 16:
        raise pieces.error("_blocks", "the shape (experts, rows, blocks, 16)", blocks.shape)
    experts, rows, columns = shape = (*blocks.shape[:2], 32 * blocks.shape[2])
    scales = pieces.scales("_scales", _EXPONENTS, shape, schemes)
    coded = scales.of("e2m1", functools.partial(_unpack, blocks.read, 32))

    def read(box: Box) -> np.ndarray:
        return _product(coded, (box[0], box[2], box[1])).swapaxes(1, 2)

    return _decoded((experts, columns, rows), coded.transposed(), read)


def _int4(pieces: _Pieces, schemes: Sequence[Scheme]) -> Stored:
    packed, size = pieces.take("_packed", ("I32",), least_axes=2), pieces.take("_shape", ("I32", "I64"))
    shape = tuple(size.read(()).reshape(-1).tolist())
    if len(shape) != len(packed.shape) or (*shape[:-1], -(-shape[-1] // 8)) != packed.shape:
        raise pieces.error("_shape", f"a shape that packs, eight values a word, into {packed.shape}", f"{shape!s:.80}")
    scales = pieces.scales("_scale", FLOATS, shape, schemes)
    without_zeros = scales.symmetric and not pieces.has("_zero_point")
    zeros = None if without_zeros else _zero_points(pieces, shape, scales.block)
    return _decoded(shape, scales.of("int4", functools.partial(_unpack, packed.read, 8), zeros))


def _zero_points(pieces: _Pieces, shape: Shape, block: Shape) -> Read:
    """There is one for each scale. They are packed down the rows, unless they have a byte each."""
    zeros, grid = pieces.take("_zero_point", ("I32", "I8")), _grid(shape, block)
    wanted = grid if zeros.dtype == "I8" else (*grid[:-2], -(-grid[-2] // 8), grid[-1])
    if _squeezed(zeros.shape) != _squeezed(wanted):
        raise pieces.error("_zero_point", f"the shape {wanted}", zeros.shape)
    if zeros.dtype == "I8":
        return functools.partial(_as_int4_codes, pieces, _as_grid(zeros, grid))

    def words(box: Box) -> np.ndarray:
        return zeros.read(()).reshape(wanted).swapaxes(-1, -2)[box]

    def unpacked(box: Box) -> np.ndarray:
        return _unpack(words, 8, (*box[:-2], box[-1], box[-2])).swapaxes(-1, -2)

    return unpacked


def _as_int4_codes(pieces: _Pieces, read: Read, box: Box) -> np.ndarray:
    zeros = read(box)
    if (outside := zeros[(zeros < -8) | (zeros > 7)]).size:
        raise pieces.error("_zero_point", "values from -8 to 7", int(outside[0]))
    return (zeros + 8).astype(np.uint8)


def _unpack(read: Read, per_entry: int, box: Box) -> np.ndarray:
    """Each entry along the box's last axis holds `per_entry` codes of four bits, the lowest bits first."""
    *outer, columns = box
    first = columns.start // per_entry
    entries = np.ascontiguousarray(read((*outer, slice(first, -(-columns.stop // per_entry)))))
    pairs = entries.reshape(*entries.shape[: len(outer)], -1).view(np.uint8).astype("<u2")
    found = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)  # Each half of a byte gets a byte of its own.
    return found[..., columns.start - first * per_entry : columns.stop - first * per_entry]


def _as_grid(tensor: Stored, grid: Shape) -> Read:
    """A reader in float32, with the axes of size 1 that the file may leave out."""

    def read(box: Box) -> np.ndarray:
        found = tensor.read(box) if tensor.shape == grid else tensor.read(()).reshape(grid)[box]
        return (found.view(TYPES["F8_E8M0"]) if tensor.dtype in _EXPONENTS else found).astype(np.float32)

    return read


def _spread(read: Read, block: Shape, box: Box) -> np.ndarray:
    """From a number for each block, one for each value in the box, or an array that broadcasts to that."""
    blocks = tuple(slice(at.start // size, -(-at.stop // size)) for at, size in zip(box, block, strict=True))
    found = read(blocks)
    for axis in reversed(range(len(box))):
        if block[axis] > 1 and found.shape[axis] > 1:
            found = found.take(np.arange(box[axis].start, box[axis].stop) // block[axis] - blocks[axis].start, axis)
    return found


def _product(coded: Coded, box: Box) -> np.ndarray:
    table = TABLES[coded.values]  # Looking a byte up is several times faster than casting it.
    found = table[coded.codes(box)]
    if coded.zero_points is not None:
        found -= table[_spread(coded.zero_points, coded.block, box)]
    with np.errstate(invalid="ignore", over="ignore"):  # The engine names a tensor that is not finite.
        return np.multiply(found, _spread(coded.scales, coded.block, box), out=found)


def _decoded(shape: Shape, coded: Coded, own_read: Read | None = None) -> Stored:
    """`own_read` is given a start and a stop for every axis, and no box that is empty."""
    read = own_read or functools.partial(_product, coded)

    def read_any(box: Box) -> np.ndarray:
        axes = [range(size)[at] for size, at in zip(shape, (*box, *[slice(None)] * len(shape)), strict=False)]
        if not all(axes):
            return np.empty([len(axis) for axis in axes], np.float32)
        found = read(tuple(slice(axis.start, axis.stop) for axis in axes))
        return found[tuple(slice(None, None, axis.step) for axis in axes)]

    return Stored(shape, "F32", read_any, decoded=True, coded=coded)


def _block_sizes(shape: Shape, block: Block, scales: Shape) -> Shape:
    """For every axis. Of fused experts, one scale may serve all, one, or one's gate or up projection."""
    sizes = (*[1] * (len(shape) - 2), *block)
    if block == (None, None) and math.prod(scales) == 1:
        sizes = (None,) * len(shape)
    elif block == (None, None) and scales == (shape[0], 2, 1) and len(shape) == 3:
        sizes = (1, shape[1] // 2, None)
    return tuple(max(1, min(size or whole, whole)) for size, whole in zip(sizes, shape, strict=True))


def _grid(shape: Shape, block: Shape) -> Shape:
    """The last block of an axis may be short."""
    return tuple(-(-whole // size) for whole, size in zip(shape, block, strict=True))


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
