"""What `load_model` returns."""

import dataclasses
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np

from jengine.batching.batch import Batch
from jengine.batching.statistics import Statistic
from jengine.model.architecture import Architecture
from jengine.model.info import BatchForwardInfo, DataBatchInfo
from jengine.model.spellings import Spelling, whole


class LoraSettings(Protocol):
    @property
    def rank(self) -> int: ...

    @property
    def alpha(self) -> float: ...

    @property
    def scale(self) -> float: ...


class WeightSource(Protocol):
    spellings: Mapping[str, Spelling]

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        """A slice of one of the model's tensors, in float32."""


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

    @property
    def origin(self) -> str:
        """What loads this model again from any working directory: its Hub name, or its folder."""
        return str(self.folder) if Path(self.name).expanduser().is_dir() else self.name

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

    def spelling(self, name: str) -> Spelling:
        """How the source checkpoint stores a tensor, which is how it is shown and exported."""
        if name in self.architecture.adapter_tensors or name in self.architecture.head_tensors:
            return whole(name)
        if self.source is not None:
            return self.source.spellings[name]
        return self.architecture.spellings(name, self.architecture.tensors[name].shape)[0]

    def as_stored(self, name: str, value: np.ndarray) -> dict[str, np.ndarray]:
        return {stored: value[*index, ...] for stored, index in self.spelling(name).items()}

    def pre_batch_info(self, batch: Batch) -> DataBatchInfo:
        return self.architecture.pre_batch_info(batch)

    def post_batch_info(self, statistics: dict[str, Statistic]) -> BatchForwardInfo:
        return self.architecture.post_batch_info(statistics)
