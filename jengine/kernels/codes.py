"""How a quantised matrix is held: as one array of 32-bit words, so that it is split, gathered and saved like any other.

Each row of words has a matrix row's codes, then its scales, then any zero points. The lowest bits come first.
"""

import dataclasses
import math
from typing import Any, Literal

import ml_dtypes
import numpy as np

Shape = tuple[int, ...]
Values = Literal["nf4", "int8", "int4", "e2m1", "e4m3", "e5m2"]
WORD = np.dtype(np.uint32)
# The quantiles of a normal distribution that QLoRA uses (Dettmers et al., 2023), as bitsandbytes has them.
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_BYTES = np.arange(256, dtype=np.uint8)
# The value of each code.
TABLES: dict[Values, np.ndarray] = {
    "nf4": np.array(_NF4, np.float32),
    "int8": _BYTES.view(np.int8).astype(np.float32),
    "int4": np.arange(-8, 8, dtype=np.float32),
    "e2m1": _BYTES[:16].view(ml_dtypes.float4_e2m1fn).astype(np.float32),
    "e4m3": _BYTES.view(ml_dtypes.float8_e4m3fn).astype(np.float32),
    "e5m2": _BYTES.view(ml_dtypes.float8_e5m2).astype(np.float32),
}
_MANTISSA_BITS = 23


@dataclasses.dataclass(frozen=True)
class Form:
    """A weight is (the value of its code - that of its block's zero point) * its block's scale."""

    values: Values
    block: int  # The neighbours in a row that share a scale. The last block may be short.
    exponents: bool = False  # Whether a scale is a byte that stands for 2 ** (byte - 127), and not a float32.
    zero_points: bool = False
    # The rows that count as one. In bitsandbytes a block runs on into the next row, where it does not divide the width.
    joined: int = 1

    @property
    def bits(self) -> int:
        return 4 if len(TABLES[self.values]) == 16 else 8

    def blocks(self, width: int) -> int:
        """In a row of words."""
        return math.ceil(self.joined * width / self.block)

    def held_shape(self, shape: Shape) -> Shape:
        """Of the words for a matrix, or a stack of them."""
        *stack, rows, width = shape
        return (*stack, math.ceil(rows / self.joined), sum(_words(*field) for field in self._fields(width)))

    def pack(self, codes: np.ndarray, scales: np.ndarray, zero_points: np.ndarray | None = None) -> np.ndarray:
        """From a byte for each code and zero point, and float32 scales. Each has a row for each row of words."""
        scales = np.ascontiguousarray(scales, np.float32).view(WORD)
        codes = _padded(codes, scales.shape[-1] * self.block)
        parts = [_packed(codes, self.bits), _packed(scales >> _MANTISSA_BITS, 8) if self.exponents else scales]
        if self.zero_points:
            assert zero_points is not None
            parts.append(_packed(zero_points, self.bits))
        return np.concatenate(parts, axis=-1)

    def decode(self, words: Any, rows: int, width: int) -> Any:
        """Float32 [..., rows, width] values. NumPy and JAX run this same code, so the host and the step agree."""
        xp, stack = words.__array_namespace__(), words.shape[:-2]
        fields, start = [], 0
        for count, bits in self._fields(width):
            fields.append(_unpacked(words[..., start : start + _words(count, bits)], bits)[..., :count])
            start += _words(count, bits)
        codes, scales, *zero_points = fields
        table = xp.asarray(TABLES[self.values])
        values = table.take(codes, mode="clip").reshape(*scales.shape, self.block)
        if zero_points:
            values = values - table.take(zero_points[0], mode="clip")[..., None]
        scales = (scales << _MANTISSA_BITS if self.exponents else scales).view(np.float32)
        values = (values * scales[..., None]).reshape(codes.shape)[..., : self.joined * width]
        return values.reshape(*stack, -1, width)[..., :rows, :]

    def _fields(self, width: int) -> list[tuple[int, int]]:
        """The number and the bits of a row's codes, scales and zero points."""
        blocks = self.blocks(width)
        fields = [(blocks * self.block, self.bits), (blocks, 8 if self.exponents else 32)]
        return [*fields, (blocks, self.bits)] if self.zero_points else fields


def _words(count: int, bits: int) -> int:
    return math.ceil(count * bits / 32)


def _padded(x: np.ndarray, width: int) -> np.ndarray:
    return x if x.shape[-1] == width else np.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, width - x.shape[-1])])


def _packed(fields: np.ndarray, bits: int) -> np.ndarray:
    fields = _padded(fields.astype(np.uint8, copy=False), _words(fields.shape[-1], bits) * 32 // bits)
    if bits == 4:
        fields = fields[..., ::2] | fields[..., 1::2] << 4
    return np.ascontiguousarray(fields).view(WORD)


def _unpacked(words: Any, bits: int) -> Any:
    if bits == 32:
        return words
    shifts = words.__array_namespace__().arange(32 // bits, dtype=WORD) * bits
    shifted = words[..., None] >> shifts.reshape(*[1] * words.ndim, -1)
    return (shifted & (2**bits - 1)).reshape(*words.shape[:-1], -1)
