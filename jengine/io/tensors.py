"""Read a folder of safetensors a slice at a time, and write a file a tensor at a time."""

import json
import logging
import math
import os
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import safetensors

from jengine.errors import ConfigError
from jengine.io.hub import refuse_lfs_pointer, weight_files
from jengine.model import Architecture
from jengine.model.checkpoint_map import Spelling, assemble, piece_shape

logger = logging.getLogger(__name__)
_FLOAT_TYPES = {"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16"}
# Old checkpoints store RoPE's frequencies, which follow from the config.
_DERIVED = "rotary_emb.inv_freq"
_ROWS_COMPARED_AT_ONCE = 4096


class SafetensorsSource:
    """Checks at once, from the files' headers, that the checkpoint holds exactly the architecture's tensors."""

    def __init__(self, folder: Path, architecture: Architecture) -> None:
        self._folder = folder
        self._files: dict[str, TensorFile] = {}
        self._headers: dict[str, tuple[tuple[int, ...], str]] = {}
        for file in map(TensorFile, weight_files(folder)):
            with file.open() as content:
                for name in content.keys():  # noqa: SIM118
                    if name in self._files:
                        raise ConfigError(
                            f"{folder}: tensor {name!r} is in both {self._files[name].path.name} and {file.path.name}"
                        )
                    header = content.get_slice(name)
                    self._files[name], self._headers[name] = file, (tuple(header.get_shape()), header.get_dtype())
        self._encoded = architecture.checkpoint.encoded({name: shape for name, (shape, _) in self._headers.items()})
        for name, encoded in self._encoded.items():
            if missing := listing("lacks", set(encoded.pieces) - self._files.keys()):
                raise ConfigError(f"{folder}: the checkpoint {missing}, to decode {name!r} from")
        # From here on, the checkpoint is seen as if it held each encoded tensor in place of its pieces.
        pieces = {piece for encoded in self._encoded.values() for piece in encoded.pieces}
        self._headers = {name: header for name, header in self._headers.items() if name not in pieces}
        self._headers |= {name: (tuple(encoded.shape), "F32") for name, encoded in self._encoded.items()}
        self._shapes = {name: spec.shape for name, spec in architecture.tensors.items() if not spec.derived}
        self.spellings: Mapping[str, Spelling] = {
            name: max(architecture.checkpoint.spellings(name, shape), key=self._count_held)
            for name, shape in self._shapes.items()
        }
        self._check(architecture)

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        (stored, part), *others = self.spellings[name].items()
        if not part and not others:  # Stored whole, so it needs no second copy.
            box = tuple(slice(*at.indices(size)) for at, size in zip(index, self._shapes[name], strict=False))
            return self._read_stored(stored, box or (slice(None),)).astype(np.float32, copy=False)
        return assemble(self.spellings[name], self._shapes[name], index, self._read_stored)

    def _read_stored(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        if encoded := self._encoded.get(name):
            return encoded.decode(*map(self._read_whole, encoded.pieces))[index]
        with self._files[name].open() as content:
            return content.get_slice(name)[index]

    def _read_whole(self, name: str) -> np.ndarray:
        with self._files[name].open() as content:
            return content.get_tensor(name)

    def _count_held(self, spelling: Spelling) -> int:
        return sum(name in self._headers for name in spelling)

    def _check(self, architecture: Architecture) -> None:
        aliases = architecture.checkpoint.aliases
        expected = {
            stored: piece_shape(shape, index)
            for name, shape in self._shapes.items()
            for stored, index in self.spellings[name].items()
        }
        unused = {name for name in self._headers if not name.endswith(_DERIVED)} - {*expected, *aliases}
        for prefix, what in architecture.checkpoint.left_out.items():
            if skipped := {name for name in unused if name.startswith(prefix)}:
                logger.warning("skipping %s (%s*, %d tensors), which an export will lack", what, prefix, len(skipped))
                unused -= skipped
        problems = [listing("lacks", expected.keys() - self._headers.keys()), listing("has the unused", unused)]
        if any(problems):
            raise ConfigError(f"{self._folder}: the checkpoint {' and '.join(filter(None, problems))}")
        copies = {alias: name for alias, name in aliases.items() if alias in self._headers}
        for name in (*expected, *copies):
            (shape, dtype), wanted = self._headers[name], expected[copies.get(name, name)]
            if shape != wanted or dtype not in _FLOAT_TYPES.values():
                raise ConfigError(
                    f"{self._folder}: tensor {name!r}: expected floats of shape {wanted}, got {dtype} of shape {shape}"
                )
        for alias, name in copies.items():
            if not self._equal(alias, name):
                raise ConfigError(
                    f"{self._folder}: the config ties {alias!r} to {name!r}, but the checkpoint's two tensors differ; "
                    "load with tie_word_embeddings=False"
                )

    def _equal(self, first: str, second: str) -> bool:
        rows, step = self._headers[first][0][0], _ROWS_COMPARED_AT_ONCE
        pieces = [(slice(start, min(start + step, rows)),) for start in range(0, rows, step)]
        return all(
            np.array_equal(self._read_stored(first, piece), self._read_stored(second, piece)) for piece in pieces
        )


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
        """Mapped for each read, so that the pages which were read do not count as the process's memory."""
        held = f"/dev/fd/{self._handle}"
        try:
            return safetensors.safe_open(held if os.path.exists(held) else self.path, framework="numpy")
        except (OSError, safetensors.SafetensorError) as error:
            raise ConfigError(f"{self.path}: cannot be read as safetensors: {error}") from None


def start_tensors(path: Path, tensors: Mapping[str, tuple[tuple[int, ...], np.dtype]], **notes: str) -> None:
    """Write the header for these shapes and types. The library's own writer needs every tensor in memory at once."""
    header: dict[str, object] = {"__metadata__": {"format": "pt", **notes}}
    end = 0
    for name, (shape, dtype) in tensors.items():
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _FLOAT_TYPES[dtype.name], "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(len(text).to_bytes(8, "little") + text)


def append_tensors(path: Path, tensors: Iterable[np.ndarray]) -> None:
    """In the header's order."""
    with path.open("ab") as file:
        for tensor in tensors:
            file.write(np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data)


def write_tensors(path: Path, tensors: Mapping[str, np.ndarray], **notes: str) -> None:
    start_tensors(path, {name: (x.shape, x.dtype) for name, x in tensors.items()}, **notes)
    append_tensors(path, tensors.values())


def listing(verb: str, names: set[str]) -> str:
    shown = ", ".join(map(repr, sorted(names)[:12]))
    return f"{verb} tensor(s) {shown}{f' and {len(names) - 12} more' if len(names) > 12 else ''}" if names else ""
