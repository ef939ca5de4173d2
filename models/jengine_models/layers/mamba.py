"""Mamba-2: a mixer with a state of fixed size, whose heads share their B and C in groups."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jengine.errors import ConfigError
from jengine.kernels import convolution, state_space
from jengine.kernels.norm import grouped_rms_norm
from jengine.kernels.recompute import keeping_inputs
from jengine.kernels.state_space import StateSpaceInputs
from jengine.model import Context, Recurrence, RecurrenceSpec, parameter
from jengine_models.layers.basic import Linear, Weight
from jengine_models.layers.config import DecoderConfig, count, flag

_SIZES = {"n_groups": 8, "mamba_num_heads": 128, "mamba_head_dim": 64, "ssm_state_size": 128, "conv_kernel": 4}
MAMBA_DEFAULTS = _SIZES | {"use_conv_bias": True, "use_bias": False, "time_step_limit": (0.0, math.inf)}
Arrays = tuple[jax.Array, ...]


@dataclasses.dataclass(frozen=True)
class MambaConfig:
    groups: int
    heads: int
    head_dim: int
    state_size: int
    taps: int
    conv_bias: bool
    bias: bool  # Of the two projections.
    step_limits: tuple[float, float]

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> "MambaConfig":
        groups, heads, head_dim, state_size, taps = (count(config, key) for key in _SIZES)
        if heads % groups:
            raise ConfigError(f"n_groups: expected a divisor of mamba_num_heads={heads}, got {groups}")
        biases = flag(config, "use_conv_bias"), flag(config, "use_bias")
        return cls(groups, heads, head_dim, state_size, taps, *biases, _step_limits(config["time_step_limit"]))

    @property
    def inner(self) -> int:
        return self.heads * self.head_dim

    @property
    def features(self) -> tuple[int, int, int]:
        """Of a group's x, B and C."""
        return self.inner // self.groups, self.state_size, self.state_size

    def by_group(self, x: jax.Array, axis: int) -> list[jax.Array]:
        """Split an axis that has all of x, then of B, then of C. Each part gets an axis of groups."""
        parts = jnp.split(x, [self.inner, self.inner + self.groups * self.state_size], axis)
        return [part.reshape(*x.shape[:axis], self.groups, -1, *x.shape[axis + 1 :]) for part in parts]


def _step_limits(given: Any) -> tuple[float, float]:
    """JSON has no infinity, so transformers saves it as an object."""
    limits = [math.inf if x == {"__float__": "Infinity"} else x for x in given] if isinstance(given, list) else given
    is_pair = isinstance(limits, list | tuple) and len(limits) == 2
    if not (is_pair and all(isinstance(x, numbers.Real) for x in limits) and 0 <= limits[0] <= min(limits[1], 1e38)):
        raise ConfigError(f"time_step_limit: expected a lower and an upper limit of at least 0, got {given!r:.80}")
    return float(limits[0]), float(min(limits[1], 1e38))  # Some files say 1e308, which float32 cannot hold.


class Mamba2(nnx.Module):
    def __init__(self, sizes: DecoderConfig, config: MambaConfig) -> None:
        self.config, self.eps = config, sizes.eps
        mixed, linear = config.groups * sum(config.features), functools.partial(Linear, bias=config.bias, std=sizes.std)
        self.in_proj = linear(sizes.width, config.inner + mixed + config.heads, axes=("heads", "embed"))
        filters = parameter(mixed, 1, config.taps, std=sizes.std, float32=True)
        self.conv1d = Weight(filters, parameter(mixed, float32=True) if config.conv_bias else None)
        self.A_log = parameter(config.heads, mean=1.0, std=1.0, float32=True)
        self.dt_bias = parameter(config.heads, mean=-4.0, std=1.0, float32=True)
        self.D = parameter(config.heads, mean=1.0, float32=True)
        self.norm = Weight(parameter(config.inner, mean=1.0, float32=True))
        # PEFT refuses an adapter on it, since transformers' fused kernel reads the weight directly.
        self.out_proj = linear(config.inner, sizes.width, axes=("embed", "heads"), adaptable="if named")

    @property
    def spec(self) -> RecurrenceSpec:
        """A token writes the state once and reads it once. Work within a chunk is not counted."""
        config = self.config
        return RecurrenceSpec(
            config.groups, sum(config.features), config.features[0], 2 * config.inner * config.state_size
        )

    @jax.named_scope("mamba")
    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        config, tokens = self.config, len(x)
        projected = self.in_proj(x)
        gate, mixed, step = jnp.split(projected, [config.inner, projected.shape[1] - config.heads], axis=1)
        step = jnp.clip(jax.nn.softplus(step.astype(jnp.float32) + self.dt_bias[...][None]), *config.step_limits)
        inputs = *config.by_group(mixed, axis=1), step.reshape(tokens, config.groups, -1)
        filters = config.by_group(self.conv1d.weight[...][:, 0], axis=0)
        biases = [None] * 3 if self.conv1d.bias is None else config.by_group(self.conv1d.bias[...], axis=0)
        rate, skip = (p.reshape(config.groups, -1) for p in (jnp.exp(self.A_log[...]), self.D[...]))

        states: list[tuple[int, ...]] = [(config.taps - 1, features) for features in config.features]
        states.append((config.heads // config.groups, config.state_size, config.head_dim))
        out = context.recur(Recurrence(_scan, states, _over_datums), inputs, (filters, biases, rate, skip))
        normed = grouped_rms_norm(out, self.norm.weight[...], self.eps, gate.reshape(out.shape))
        return self.out_proj(normed.reshape(tokens, -1))


def _scan(states: Arrays, starts: jax.Array, inputs: Arrays, weights: Any) -> tuple[jax.Array, list[jax.Array]]:
    """The states are the last inputs of the three convolutions, and the state space's matrices."""
    (*earlier, matrices), (filters, biases, rate, skip) = states, weights
    convolved = (convolution.scan(earlier[n], starts, inputs[n], filters[n], biases[n]) for n in range(3))
    (x, b, c), tails = zip(*convolved, strict=True)
    out, last = state_space.scan(matrices.reshape(-1, *matrices.shape[2:]), starts, _by_head(x, b, c, inputs[3], rate))
    return _with_skip(out, x, skip), [*tails, last.reshape(matrices.shape)]


def _over_datums(starts: jax.Array, inputs: Arrays, weights: Any) -> jax.Array:
    filters, biases, rate, skip = weights
    x, b, c = (convolution.over_datums(starts, inputs[n], filters[n], biases[n]) for n in range(3))
    return _with_skip(state_space.over_datums(starts, _by_head(x, b, c, inputs[3], rate)), x, skip)


def _by_head(x: jax.Array, b: jax.Array, c: jax.Array, step: jax.Array, rate: jax.Array) -> StateSpaceInputs:
    step = step.reshape(len(x), -1)
    return StateSpaceInputs(c, b, _stepped(x.reshape(*step.shape, -1), step), -rate.reshape(1, -1) * step)


@keeping_inputs
def _stepped(x: jax.Array, step: jax.Array) -> jax.Array:
    return (x * step[..., None]).astype(x.dtype)


@keeping_inputs
def _with_skip(out: jax.Array, x: jax.Array, skip: jax.Array) -> jax.Array:
    return (out + skip.reshape(1, -1, 1) * x.reshape(out.shape)).astype(x.dtype).reshape(x.shape)
