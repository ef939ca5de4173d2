"""Gated DeltaNet: a mixer with a state of fixed size, which takes attention's place in a layer."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jengine.errors import ConfigError
from jengine.kernels import convolution, delta_rule
from jengine.kernels.delta_rule import DeltaInputs
from jengine.kernels.norm import NormGate, gated_rms_norm
from jengine.model import Context, Recurrence, RecurrenceSpec, parameter
from jengine_models.layers.basic import Linear, Weight, project
from jengine_models.layers.config import DecoderConfig, count

DELTANET_DEFAULTS = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
Arrays = tuple[jax.Array, ...]


@dataclasses.dataclass(frozen=True)
class DeltaNetConfig:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> "DeltaNetConfig":
        own = cls(*(count(config, key) for key in DELTANET_DEFAULTS))
        if own.value_heads % own.key_heads:
            raise ConfigError(
                f"linear_num_key_heads: expected a divisor of linear_num_value_heads={own.value_heads}, "
                f"got {own.key_heads}"
            )
        return own

    @property
    def group(self) -> int:
        """The value heads of a key head."""
        return self.value_heads // self.key_heads

    @property
    def features(self) -> tuple[int, int, int]:
        """Of a key head's query, key and values."""
        return self.key_dim, self.key_dim, self.group * self.value_dim

    def by_head(self, x: jax.Array, axis: int) -> list[jax.Array]:
        """Split an axis that has every query, then every key, then every value. Each part gets an axis of key heads."""
        keys = self.key_heads * self.key_dim
        parts = jnp.split(x, [keys, 2 * keys], axis)
        return [part.reshape(*x.shape[:axis], self.key_heads, -1, *x.shape[axis + 1 :]) for part in parts]


class GatedDeltaNet(nnx.Module):
    def __init__(
        self, sizes: DecoderConfig, config: DeltaNetConfig, *, interleaved: bool = False, gate: NormGate = "silu"
    ) -> None:
        """An `interleaved` layer has two input projections in place of four, with each key head's rows together."""

        def linear(outputs: int, *, scalable: bool = True) -> Linear:
            return Linear(sizes.width, outputs, bias=False, std=sizes.std, axes=("heads", "embed"), scalable=scalable)

        self.config, self.eps, self.interleaved, self.gate = config, sizes.eps, interleaved, gate
        mixed, values = config.key_heads * sum(config.features), config.value_heads * config.value_dim
        # The decay and beta stay out of FP8. They are narrow, and a decay's error grows with every token.
        if interleaved:
            self.in_proj_qkvz = linear(mixed + values)
            self.in_proj_ba = linear(2 * config.value_heads, scalable=False)
        else:
            self.in_proj_qkv, self.in_proj_z = linear(mixed), linear(values)
            self.in_proj_b, self.in_proj_a = (linear(config.value_heads, scalable=False) for _ in range(2))
        self.conv1d = Weight(parameter(mixed, 1, config.taps, std=sizes.std, float32=True))
        self.A_log = parameter(config.value_heads, mean=1.0, std=1.0, float32=True)
        self.dt_bias = parameter(config.value_heads, mean=1.0, float32=True)
        self.norm = Weight(parameter(config.value_dim, mean=1.0, float32=True))
        self.out_proj = Linear(values, sizes.width, bias=False, std=sizes.std, axes=("embed", "heads"))

    @property
    def spec(self) -> RecurrenceSpec:
        """A token reads the state twice and writes it once. Work within a chunk is not counted."""
        config = self.config
        products = 3 * config.value_heads * config.key_dim * config.value_dim
        return RecurrenceSpec(config.key_heads, sum(config.features), config.features[-1], products)

    @jax.named_scope("deltanet")
    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        config = self.config
        q, k, v, gate, b, a = self._project(x)  # Each is [tokens, key heads, features].
        rate, bias = (p[...].reshape(1, config.key_heads, -1) for p in (self.A_log, self.dt_bias))
        log_decay = -jnp.exp(rate) * jax.nn.softplus(a.astype(jnp.float32) + bias)
        beta = jax.nn.sigmoid(b.astype(jnp.float32))
        filters = config.by_head(self.conv1d.weight[...][:, 0], axis=0)
        states: list[tuple[int, ...]] = [(config.taps - 1, features) for features in config.features]
        states.append((config.group, config.key_dim, config.value_dim))
        out = context.recur(Recurrence(_scan, states, _over_datums), (q, k, v, log_decay, beta), filters)
        out, gate = (y.reshape(len(x), config.value_heads, -1) for y in (out, gate))
        normed = gated_rms_norm(out, gate, self.norm.weight[...], self.eps, self.gate)
        return self.out_proj(normed.reshape(len(x), -1))

    def _project(self, x: jax.Array) -> list[jax.Array]:
        config = self.config
        if not self.interleaved:
            mixed, *others = project(x, (self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a))
            return config.by_head(mixed, axis=1) + [y.reshape(len(x), config.key_heads, -1) for y in others]
        mixed, gates = (
            y.reshape(len(x), config.key_heads, -1) for y in project(x, (self.in_proj_qkvz, self.in_proj_ba))
        )
        return jnp.split(mixed, list(itertools.accumulate(config.features)), axis=2) + jnp.split(gates, 2, axis=2)


def _scan(states: Arrays, starts: jax.Array, inputs: Arrays, filters: Arrays) -> tuple[jax.Array, list[jax.Array]]:
    """The states are the last inputs of the three convolutions, and the delta rule's matrices."""
    *earlier, matrices = states
    mixed, tails = zip(*(convolution.scan(earlier[n], starts, inputs[n], filters[n]) for n in range(3)), strict=True)
    out, last = delta_rule.scan(matrices.reshape(-1, *matrices.shape[2:]), starts, _by_value_head(*mixed, *inputs[3:]))
    return out.reshape(inputs[2].shape), [*tails, last.reshape(matrices.shape)]


def _over_datums(starts: jax.Array, inputs: Arrays, filters: Arrays) -> jax.Array:
    mixed = [convolution.over_datums(starts, x, weight) for x, weight in zip(inputs[:3], filters, strict=True)]
    return delta_rule.over_datums(starts, _by_value_head(*mixed, *inputs[3:])).reshape(inputs[2].shape)


def _by_value_head(q: jax.Array, k: jax.Array, v: jax.Array, log_decay: jax.Array, beta: jax.Array) -> DeltaInputs:
    log_decay, beta = (x.reshape(len(x), -1) for x in (log_decay, beta))
    return DeltaInputs(q, k, v.reshape(*beta.shape, -1), log_decay, beta)
