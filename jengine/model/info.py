"""What a model reports about a batch, before and after it runs."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jengine.batching.batch import Batch
from jengine.batching.statistics import Statistic, ratio


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DataBatchInfo:
    """Totals over the data. The fields add up over calls, and the ratios are derived from them."""

    step_consumed_tokens: jax.Array
    step_padding_tokens: jax.Array
    # Squared lengths are float32, as 131,072² overflows int32.
    squared_datum_lengths: jax.Array
    squared_microbatch_lengths: jax.Array

    @property
    def efficient_attn_ratio(self) -> jax.Array:
        """Attention within Datums, as a share of attention across all real tokens of each micro-batch."""
        return ratio(self.squared_datum_lengths, self.squared_microbatch_lengths)

    @property
    def padding_share(self) -> jax.Array:
        return ratio(self.step_padding_tokens, self.step_consumed_tokens + self.step_padding_tokens)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ComposeDataBatchInfo(DataBatchInfo):
    """A vision-language model's. Image tokens are among `step_consumed_tokens` too."""

    step_consumed_img_tokens: jax.Array
    squared_image_patches: jax.Array  # Float32.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BatchForwardInfo:
    """What the model derives from its layers' statistics."""

    values: dict[str, jax.Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class BatchInfo(Mapping[str, jax.Array]):
    """Both infos and the auxiliary losses, readable by name as keys or attributes."""

    data: DataBatchInfo
    forward: BatchForwardInfo
    auxiliary_losses: dict[str, jax.Array]

    def __getitem__(self, name: str) -> jax.Array:
        if name in self._data_names():
            return getattr(self.data, name)
        return (self.forward.values | self.auxiliary_losses)[name]

    def __iter__(self) -> Iterator[str]:
        return iter([*self._data_names(), *self.forward.values, *self.auxiliary_losses])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getattr__(self, name: str) -> Any:
        if "data" not in vars(self) or name not in list(self):
            raise AttributeError(name)
        return self[name]

    def _data_names(self) -> list[str]:
        kind = type(self.data)
        derived = [name for name in dir(kind) if isinstance(getattr(kind, name), property)]
        return [field.name for field in dataclasses.fields(self.data)] + derived


def token_totals(batch: Batch) -> DataBatchInfo:
    """The default `pre_batch_info`."""
    real = batch.tokens.datum >= 0
    lengths = real.sum(-1, dtype=jnp.int32)
    return DataBatchInfo(
        step_consumed_tokens=lengths.sum(),
        step_padding_tokens=batch.tokens_run - lengths.sum(),
        # n² is the sum of the first n odd numbers.
        squared_datum_lengths=jnp.where(real, 2 * batch.tokens.positions + 1, 0).sum(dtype=jnp.float32),
        squared_microbatch_lengths=jnp.square(lengths.astype(jnp.float32)).sum(),
    )


def statistic_values(statistics: dict[str, Statistic]) -> BatchForwardInfo:
    """The default `post_batch_info`."""
    return BatchForwardInfo({name: statistic.value for name, statistic in statistics.items()})
