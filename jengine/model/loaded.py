"""What `load_model` returns."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jengine.batching.batch import Batch
from jengine.batching.statistics import Statistic
from jengine.errors import ConfigError
from jengine.kernels.codes import Form
from jengine.kernels.quantise import Box, in_pieces, quantise
from jengine.model.architecture import Architecture
from jengine.model.checkpoint_map import Spelling, oriented, piece_shape, whole
from jengine.model.info import BatchForwardInfo, DataBatchInfo
from jengine.model.tensors import Role, Tensors


class LoraSettings(Protocol):
    @property
    def rank(self) -> int: ...

    @property
    def alpha(self) -> float: ...

    @property
    def scale(self) -> float: ...


class LeftOut(NamedTuple):
    """A tensor of the files that the model does not run, and that an export copies."""

    shape: tuple[int, ...]
    dtype: np.dtype | None  # None if it is decoded from another form, and so has no type of its own.
    read: Callable[[], np.ndarray]

    def written_as(self, default: np.dtype) -> np.dtype:
        return default if self.dtype is None else self.dtype


class WeightSource(Protocol):
    spellings: Mapping[str, Spelling]

    @property
    def left_out(self) -> Mapping[str, LeftOut]: ...

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        """A slice of one of the model's tensors, in float32."""


class WordSource(Protocol):
    """The tensors that the files hold quantised."""

    def form(self, name: str) -> Form | None: ...

    def read(self, name: str, form: Form, box: Box) -> np.ndarray:
        """Whole rows of a tensor's words."""


class Companions(NamedTuple):
    """The tokenizer's, the processor's and the generation settings' files, as they were when the model was opened."""

    folder: Path
    files: Mapping[str, bytes]
    edited: bool = False  # Whether the tokenizer is no longer the folder's.


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """An architecture and where its weights lie; random weights when `source` is None."""

    name: str
    config: Mapping[str, Any] = dataclasses.field(repr=False)
    architecture: Architecture = dataclasses.field(repr=False)
    dtype: jnp.dtype
    folder: Path
    source: WeightSource | None = dataclasses.field(repr=False)
    lora: LoraSettings | None = None
    # The first values of an imported adapter and of the user's own heads.
    preset: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict, repr=False)
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False)  # Already part of `config`.
    kernels: str = "auto"
    commit: str | None = None  # Of a model from the Hub.
    local: bool = False  # Whether `name` was a folder when the model was opened.
    companions: Companions | None = dataclasses.field(default=None, repr=False)
    # For each new token's id, the ids whose mean row it starts from.
    new_rows: Mapping[int, Sequence[int]] = dataclasses.field(default_factory=dict, repr=False)
    quantize: str | None = None  # How LoRA's base is held: "nf4", "int8" or "stored".
    words: WordSource | None = dataclasses.field(default=None, repr=False)  # Under "stored", for weights from files.

    @property
    def origin(self) -> str:
        """What loads this model again from any working directory: its Hub name, or its folder."""
        return str(self.folder) if self.local or Path(self.name).expanduser().is_dir() else self.name

    def checksum(self, names: Iterable[str]) -> str:
        """Of the values that these tensors start from, unless random. To be quick, it reads one row of a file's."""
        total = 0
        for name in names:
            if name in self.preset:
                total = zlib.crc32(self.preset[name].tobytes(), total)
            elif self.source is not None and name in self.source.spellings:
                first_row = (slice(0, 1),) * (len(self.architecture.tensors[name].shape) - 1)
                total = zlib.crc32(self.source.read(name, first_row).tobytes(), total)
        return f"{total:08x}"

    @functools.cached_property
    def base_checksum(self) -> str:
        """Of LoRA's base as first found, so that files which are replaced during a run cannot pass for it."""
        return "random" if self.source is None else self.checksum(self.architecture.with_role(Role.BASE))

    def read_words(self, name: str, index: Box) -> np.ndarray:
        """A slice of a quantised tensor's words, from the files. Only a few rows are ever in float32."""
        spec, source = self.architecture.tensors[name], self.source
        assert spec.form is not None
        if self.words is not None:
            return in_pieces(spec.form, spec.shape, functools.partial(self.words.read, name, spec.form), index)

        def read(box: Box) -> np.ndarray:
            assert source is not None
            rows = source.read(name, box)
            require_finite(self.name, name, rows)
            return rows

        return quantise(spec.form, spec.shape, read, index)

    def spelling(self, name: str) -> Spelling:
        """How the source checkpoint stores a tensor, which is how it is shown and exported."""
        architecture = self.architecture
        if name in architecture.adapter_tensors or name in architecture.head_tensors or name in architecture.derived:
            return whole(name)
        if name in architecture.checkpoint.aliases:
            return whole(name)
        if self.source is not None:
            return self.source.spellings[name]
        return architecture.checkpoint.spellings(name, architecture.tensors[name].shape)[0]

    def as_stored(self, name: str, value: np.ndarray) -> dict[str, np.ndarray]:
        return {stored: oriented(value[*index, ...], index) for stored, index in self.spelling(name).items()}

    def pre_batch_info(self, batch: Batch) -> DataBatchInfo:
        return self.architecture.reporting.pre_batch_info(batch)

    def post_batch_info(self, statistics: dict[str, Statistic]) -> BatchForwardInfo:
        return self.architecture.reporting.post_batch_info(statistics)

    def from_stored(self, weights: Mapping[str, Any], names: Iterable[str]) -> Tensors:
        """The inverse of `as_stored` for these tensors. It is differentiable."""
        if not isinstance(weights, Mapping):
            raise ConfigError(f"weights: expected a dict, as engine.weights(state) gives, got {weights!r:.80}")
        tensors = {}
        for name in names:
            spec = self.architecture.tensors[name]
            if spec.derived and name not in weights:
                raise ConfigError(f"weights: add {name!r} from state.params, since engine.weights leaves it out")
            tensors[name] = jnp.zeros(spec.shape, jnp.float32)
            for stored, index in self.spelling(name).items():
                piece = oriented(_piece(weights, stored, piece_shape(spec.shape, index)), index)
                tensors[name] = tensors[name].at[index].set(piece) if index else piece
        return tensors


def _piece(weights: Mapping[str, Any], name: str, shape: tuple[int, ...]) -> jax.Array:
    if name not in weights:
        raise ConfigError(f"weights: {name!r} is missing; pass every tensor that engine.weights(state) gives")
    if np.shape(weights[name]) != shape:
        raise ConfigError(f"weights[{name!r}]: expected shape {shape}, got {np.shape(weights[name])}")
    return jnp.asarray(weights[name], jnp.float32)


def require_finite(where: object, name: str, tensor: np.ndarray) -> None:
    if not np.isfinite(tensor).all():
        found = "NaN" if np.isnan(tensor).any() else "infinity"
        raise ConfigError(f"{where}: tensor {name!r} holds {found}; the file is damaged, or from a run that diverged")
