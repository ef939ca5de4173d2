"""Read a model's weights from a folder of safetensors, and write such a file a tensor at a time."""

import functools
import json
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from jengine.errors import ConfigError
from jengine.io.dequantise import dequantised, looks_quantised
from jengine.io.hub import weight_files
from jengine.io.quantisation_config import WAY_OUT, Scheme
from jengine.io.stored import FLOATS, TYPES, Box, Stored, stored_tensors
from jengine.io.stored_forms import StoredForms
from jengine.model import Architecture
from jengine.model.checkpoint_map import CheckpointMap, Encoded, Spelling, Transposed, assemble, piece_shape
from jengine.model.loaded import LeftOut

logger = logging.getLogger(__name__)
_TYPE_NAMES = {dtype: name for name, dtype in TYPES.items()}
# Old checkpoints store RoPE's frequencies, which follow from the config.
_DERIVED = "rotary_emb.inv_freq"
_ROWS_COMPARED_AT_ONCE = 4096


class SafetensorsSource:
    """Checks at once, from the files' headers, that the checkpoint holds exactly the architecture's tensors."""

    def __init__(self, folder: Path, architecture: Architecture, schemes: Sequence[Scheme] = ()) -> None:
        self._shapes = {name: spec.shape for name, spec in architecture.tensors.items() if not spec.derived}
        self.left_out: dict[str, LeftOut] = {}
        in_files = stored_tensors(weight_files(folder))
        try:
            # From here on, the checkpoint is seen as if it held each encoded tensor in place of its pieces.
            self._stored = _with_decoded(dequantised(in_files, schemes), architecture.checkpoint)
            self.spellings: Mapping[str, Spelling] = {
                name: max(architecture.checkpoint.spellings(name, shape), key=functools.partial(self._fit, shape))
                for name, shape in self._shapes.items()
            }
            self._check(architecture.checkpoint)
        except ConfigError as error:
            undeclared = not schemes and looks_quantised(in_files)
            hint = f"; the files look quantised, and config.json has no quantization_config; {WAY_OUT}"
            raise ConfigError(f"{folder}: {error}{hint if undeclared else ''}") from None

    @property
    def words(self) -> StoredForms:
        return StoredForms(self._stored, self.spellings, self._shapes)

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        (stored, part), *others = self.spellings[name].items()
        if not part and not others and not isinstance(part, Transposed):  # Stored whole, so it needs no second copy.
            return self._read_stored(stored, index).astype(np.float32, copy=False)
        return assemble(self.spellings[name], self._shapes[name], index, self._read_stored)

    def _read_stored(self, name: str, box: Box) -> np.ndarray:
        return self._stored[name].read(box)

    def _fit(self, shape: tuple[int, ...], spelling: Spelling) -> tuple[int, bool]:
        """How many of its names the files hold. Between equals, the shape of the first decides."""
        held = [(name, index) for name, index in spelling.items() if name in self._stored]
        return len(held), any(self._stored[name].shape == piece_shape(shape, index) for name, index in held[:1])

    def _check(self, checkpoint: CheckpointMap) -> None:
        expected = {
            stored: piece_shape(shape, index)
            for name, shape in self._shapes.items()
            for stored, index in self.spellings[name].items()
        }
        unused = {name for name in self._stored if not name.endswith(_DERIVED)} - {*expected, *checkpoint.aliases}
        unused -= self._checked_constants(checkpoint.constants, unused)
        repeated = sorted(unused & checkpoint.repeats.keys())
        self.left_out |= {name: _left_out(name, self._stored[name]) for name in repeated}
        unused -= set(repeated)
        for what in dict.fromkeys(checkpoint.left_out.values()):
            prefixes = tuple(prefix for prefix, own in checkpoint.left_out.items() if own == what)
            if names := sorted(name for name in unused if name.startswith(prefixes)):
                first = next(prefix for prefix in prefixes if names[0].startswith(prefix))
                logger.info("not training %s (%s*, %d tensors), which an export will copy", what, first, len(names))
                self.left_out |= {name: _left_out(name, self._stored[name]) for name in names}
                unused -= set(names)
        problems = [listing("lacks", expected.keys() - self._stored.keys()), listing("has the unused", unused)]
        if any(problems):
            raise ConfigError(f"the checkpoint {' and '.join(filter(None, problems))}")
        aliases = checkpoint.aliases
        copies = {alias: next(iter(self.spellings[name])) for alias, name in aliases.items() if alias in self._stored}
        for name in (*expected, *copies):
            found, wanted = self._stored[name], expected[copies.get(name, name)]
            if found.shape != wanted or found.dtype not in FLOATS:
                raise ConfigError(
                    f"tensor {name!r}: expected floats of shape {wanted}, got {found.dtype} of shape {found.shape}"
                )
        for alias, name in copies.items():
            if not self._equal(alias, name):
                raise ConfigError(
                    f"the config ties {alias!r} to {name!r}, but the checkpoint's two tensors differ; "
                    "load with tie_word_embeddings=False"
                )
        for name in repeated:
            own = next(iter(self.spellings[aliases.get(checkpoint.repeats[name], checkpoint.repeats[name])]))
            if self._stored[name].shape != self._stored[own].shape or not self._equal(name, own):
                logger.warning("%r differs from %r, which takes its place in training and in an export", name, own)

    def _checked_constants(self, constants: Mapping[str, tuple[int, ...]], names: set[str]) -> set[str]:
        """Those of the `names` that are constants."""
        found = {name: values for end, values in constants.items() for name in sorted(names) if name.endswith(end)}
        for name, values in found.items():
            tensor = _left_out(name, self._stored[name])
            if tensor.shape != (len(values),) or tuple(tensor.read().tolist()) != values:
                raise ConfigError(f"tensor {name!r} differs from what the config gives, which is {values!s:.100}")
        return set(found)

    def _equal(self, first: str, second: str) -> bool:
        rows, step = self._stored[first].shape[0], _ROWS_COMPARED_AT_ONCE
        pieces = [(slice(start, min(start + step, rows)),) for start in range(0, rows, step)]
        return all(
            np.array_equal(self._read_stored(first, piece), self._read_stored(second, piece)) for piece in pieces
        )


def _with_decoded(tensors: Mapping[str, Stored], checkpoint: CheckpointMap) -> dict[str, Stored]:
    """With the tensors that the model's family decodes."""

    def read(encoded: Encoded, box: Box) -> np.ndarray:
        return encoded.decode(*(tensors[piece].read(()) for piece in encoded.pieces))[box]

    found = checkpoint.encoded({name: tensor.shape for name, tensor in tensors.items()})
    for name, encoded in found.items():
        if missing := listing("lacks", set(encoded.pieces) - tensors.keys()):
            raise ConfigError(f"the checkpoint {missing}, to decode {name!r} from")
    pieces = {piece for encoded in found.values() for piece in encoded.pieces}
    decoded = {name: Stored(tuple(x.shape), "F32", functools.partial(read, x), True) for name, x in found.items()}
    return {name: tensor for name, tensor in tensors.items() if name not in pieces} | decoded


def _left_out(name: str, tensor: Stored) -> LeftOut:
    """A quantised tensor that was not decoded would mean nothing in an export, which has no quantization_config."""
    if tensor.dtype not in TYPES or tensor.dtype.startswith("F8"):
        raise ConfigError(f"tensor {name!r}: expected floats or integers, got {tensor.dtype}")
    return LeftOut(tensor.shape, None if tensor.decoded else TYPES[tensor.dtype], functools.partial(tensor.read, ()))


def start_tensors(path: Path, tensors: Mapping[str, tuple[tuple[int, ...], np.dtype]], **notes: str) -> None:
    """Write the header for these shapes and types. The library's own writer needs every tensor in memory at once."""
    header: dict[str, object] = {"__metadata__": {"format": "pt", **notes}}
    end = 0
    for name, (shape, dtype) in tensors.items():
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _TYPE_NAMES[dtype], "shape": shape, "data_offsets": (start, end)}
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
