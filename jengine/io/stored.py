"""The tensors in safetensors files: their shapes and types at once, and their values a slice at a time."""

import functools
import json
import mmap
import os
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import safetensors

from jengine.errors import ConfigError
from jengine.io.hub import refuse_lfs_pointer
from jengine.kernels.codes import Form, Values

Box = tuple[slice, ...]
Read = Callable[[Box], np.ndarray]
FLOATS = ("F64", "F32", "F16", "BF16")
# By the names that a file's header gives them.
TYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}


class Coded(NamedTuple):
    """A quantised tensor's pieces. Each reader is given a start and a stop for every axis."""

    values: Values
    codes: Read  # A byte for each value.
    block: tuple[int, ...]  # The values along each axis that share a scale.
    scales: Read  # A float32 for each block.
    exponents: bool  # Whether the files hold the scales as powers of two.
    zero_points: Read | None = None  # A code for each block.

    @property
    def form(self) -> Form:
        return Form(self.values, self.block[-1], self.exponents, self.zero_points is not None)

    def transposed(self) -> "Coded":
        """With the last two axes swapped."""

        def swapped(read: Read) -> Read:
            return lambda box: read((*box[:-2], box[-1], box[-2])).swapaxes(-1, -2)

        block = (*self.block[:-2], self.block[-1], self.block[-2])
        zero_points = self.zero_points and swapped(self.zero_points)
        return Coded(self.values, swapped(self.codes), block, swapped(self.scales), self.exponents, zero_points)


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: str  # As a header names it.
    read: Callable[[Box], np.ndarray]  # Gives an array of its own. Axes that the box lacks are read whole.
    decoded: bool = False  # Whether the files hold it in another form.
    coded: Coded | None = None  # That form, if it is a quantised one.


class TensorFile:
    """A safetensors file that stays readable when it is moved or deleted."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._handle = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._handle)
            refuse_lfs_pointer(path, os.pread(self._handle, 64, 0))
        except OSError as error:
            raise ConfigError(f"{path}: cannot be read as safetensors: {error.strerror}") from None

    def open(self) -> safetensors.safe_open:
        held = f"/dev/fd/{self._handle}"
        try:
            return safetensors.safe_open(held if os.path.exists(held) else self.path, framework="numpy")
        except (OSError, safetensors.SafetensorError) as error:
            raise ConfigError(f"{self.path}: cannot be read as safetensors: {error}") from None

    def tensors(self) -> dict[str, Stored]:
        """The library checks the header. It cannot give NumPy a tensor of FP8, so the values are read here."""
        with self.open() as content:
            names = content.keys()
        length = int.from_bytes(os.pread(self._handle, 8, 0), "little")
        header, tensors = json.loads(os.pread(self._handle, length, 8)), {}
        for name in names:
            shape, dtype, (start, _) = tuple(header[name]["shape"]), header[name]["dtype"], header[name]["data_offsets"]
            tensors[name] = Stored(shape, dtype, functools.partial(self._read, shape, dtype, 8 + length + start))
        return tensors

    def _read(self, shape: tuple[int, ...], dtype: str, offset: int, box: Box) -> np.ndarray:
        """Mapped for each read, so that the pages which were read do not count as the process's memory."""
        try:
            tensor = np.ndarray(shape, TYPES[dtype], mmap.mmap(self._handle, 0, access=mmap.ACCESS_READ), offset)
        except (OSError, TypeError, ValueError) as error:  # The last two, if the file has been cut short.
            raise ConfigError(f"{self.path}: cannot be read as safetensors: {error}") from None
        return np.array(tensor[box])


def stored_tensors(paths: Iterable[Path]) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    homes: dict[str, str] = {}
    for path in paths:
        for name, tensor in TensorFile(path).tensors().items():
            if name in tensors:
                raise ConfigError(f"{path.parent}: tensor {name!r} is in both {homes[name]} and {path.name}")
            tensors[name], homes[name] = tensor, path.name
    return tensors
