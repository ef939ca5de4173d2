"""The functions of `experts`, with all six products in FP8 under delayed scaling.

A token is cast before it is copied into rows, so its copies take one byte a value, between devices too.
"""

import dataclasses
import functools
from collections.abc import Container, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jengine.kernels import fp8
from jengine.kernels.experts import Experts, activate, bias_gradient
from jengine.kernels.fp8 import E4M3, E5M2, GRADIENT, INPUT, WEIGHT, Scaled
from jengine.kernels.fp8_grouped import matmul, outer
from jengine.kernels.grouped import Groups

_GATE_UP, _DOWN = range(2)  # The rows of `Experts.fp8_scales`.


@dataclasses.dataclass(frozen=True)
class Fp8Kernel:
    """Its `x` and `dy` are the bytes that `input_bytes` and `gradient_bytes` give."""

    scales: jax.Array
    dtype: jnp.dtype  # Of its results.

    def prepare(self, experts: Experts) -> Experts:
        """The weights hold FP8 values already, so this only changes their type."""
        return dataclasses.replace(experts, gate_up=experts.gate_up.astype(E4M3), down=experts.down.astype(E4M3))

    def input_bytes(self, x: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(self._cast(x, _GATE_UP, INPUT).values, jnp.uint8)

    def gradient_bytes(self, dy: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(self._cast(dy, _DOWN, GRADIENT).values, jnp.uint8)

    def token_maxima(self, x: jax.Array, dy: jax.Array, routed: jax.Array) -> jax.Array:
        """Those that are taken before the cast. Padding is not `routed`, and has no gradient."""
        maxima = jnp.zeros_like(self.scales).at[_DOWN, GRADIENT].set(fp8.largest(dy))
        return maxima.at[_GATE_UP, INPUT].set(fp8.largest(jnp.where(routed[:, None], x, 0)))

    def project(self, x: jax.Array, experts: Experts, groups: Groups) -> jax.Array:
        weights = Scaled(experts.gate_up, self.scales[_GATE_UP, WEIGHT])
        return matmul(self._read(x, _GATE_UP, INPUT), weights, groups, self.dtype, transposed=True)

    def finish(self, projected: jax.Array, scales: jax.Array, experts: Experts, groups: Groups) -> jax.Array:
        hidden = self._cast(activate(experts, groups, projected, scales), _DOWN, INPUT)
        return matmul(hidden, Scaled(experts.down, self.scales[_DOWN, WEIGHT]), groups, self.dtype, transposed=True)

    def gradients(
        self,
        x: jax.Array,
        projected: jax.Array,
        scales: jax.Array,
        dy: jax.Array,
        experts: Experts,
        groups: Groups,
        frozen: Container[str],
        totals: Mapping[str, jax.Array],
    ) -> tuple[jax.Array, jax.Array, Experts]:
        """In place of a gradient, `fp8_scales` gets the maxima. `totals` has those so far under that name."""

        def through(name: str, row: int, inputs: Scaled, d_outputs: Scaled) -> tuple[jax.Array, Any]:
            weights = Scaled(getattr(experts, name), self.scales[row, WEIGHT])
            d_inputs = matmul(d_outputs, weights, groups, self.dtype, transposed=False)
            return d_inputs, None if name in frozen else outer(d_outputs, inputs, groups, self.dtype, totals.get(name))

        hidden, pull_back = jax.vjp(functools.partial(activate, experts, groups), projected, scales)
        d_hidden, d_down = through("down", _DOWN, self._cast(hidden, _DOWN, INPUT), self._read(dy, _DOWN, GRADIENT))
        d_projected, d_scales = pull_back(d_hidden)
        d_rounded = self._cast(d_projected, _GATE_UP, GRADIENT)
        dx, d_gate_up = through("gate_up", _GATE_UP, self._read(x, _GATE_UP, INPUT), d_rounded)

        # Rows past the last group hold anything, NaN too.
        in_use = jnp.arange(len(hidden)) < groups.bounds[-1] * groups.tiling.rows
        maxima = totals["fp8_scales"]
        for place, values in (((_DOWN, INPUT), hidden), ((_GATE_UP, GRADIENT), d_projected)):
            maxima = maxima.at[place].max(fp8.largest(jnp.where(in_use, jnp.abs(values).max(axis=1), 0)))
        d_bias = bias_gradient(d_projected, experts, groups, frozen)
        return dx, d_scales, Experts(d_gate_up, d_down, d_bias, experts.activation, fp8_scales=maxima)

    def _cast(self, x: jax.Array, row: int, kind: int) -> Scaled:
        return Scaled(fp8.cast(x, self.scales[row, kind], _type_of(kind)), self.scales[row, kind])

    def _read(self, bits: jax.Array, row: int, kind: int) -> Scaled:
        return Scaled(lax.bitcast_convert_type(bits, _type_of(kind)), self.scales[row, kind])


def _type_of(kind: int) -> jnp.dtype:
    return E5M2 if kind == GRADIENT else E4M3
