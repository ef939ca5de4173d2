"""AdamW or Muon, with warm-up and decay."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jengine.model import Architecture, Tensors
from jengine.optim.chain import TunableOptimizer
from jengine.optim.moments import bfloat16_moments
from jengine.recipes.config.schema import OptimizerConfig

# The size of AdamW's usual update. Scaled to it, Muon takes AdamW's rate and weight decay (arXiv:2502.16982).
_UPDATE_RMS = 0.2


class Schedule(NamedTuple):
    """The rate rises to `peak` at the last warm-up step, and falls to `final_ratio` of it at the last step."""

    peak: Any
    warmup_steps: Any
    decay_steps: Any
    final_ratio: Any
    cosine: Any  # Otherwise the decay is linear.

    def __call__(self, done: jax.Array) -> jax.Array:
        step = done + 1
        progress = jnp.clip((step - self.warmup_steps) / self.decay_steps, 0, 1)
        remaining = jnp.where(self.cosine, 0.5 * (1 + jnp.cos(jnp.pi * progress)), 1 - progress)
        decayed = self.final_ratio + (1 - self.final_ratio) * remaining
        return self.peak * jnp.where(step < self.warmup_steps, step / self.warmup_steps, decayed)


def schedule(config: OptimizerConfig, steps: int) -> Schedule:
    warmup_steps = max(1, steps // 20 if config.warmup_steps is None else config.warmup_steps)
    return Schedule(
        peak=np.float32(config.learning_rate),
        warmup_steps=np.float32(warmup_steps),
        decay_steps=np.float32(max(1, steps - warmup_steps)),
        final_ratio=np.float32(1 if config.decay == "constant" else config.final_ratio),
        cosine=np.bool_(config.decay == "cosine"),
    )


def make_optimizer(config: OptimizerConfig, steps: int, architecture: Architecture) -> TunableOptimizer:
    """Its numbers are arguments of the compiled step, so all runs of a sweep share one program."""

    vectors = {name for name, spec in architecture.tensors.items() if not spec.matrix}

    def matrices(params: Tensors) -> dict[str, bool]:
        return jax.tree.map_with_path(lambda path, x: x.ndim > 1 and path[0].key not in vectors, params)

    def build(rate: optax.Schedule, b1: Any, b2: Any, eps: Any, weight_decay: Any) -> optax.GradientTransformation:
        def with_rate(learning_rate: jax.Array) -> optax.GradientTransformation:
            adamw = optax.adamw(learning_rate, b1, b2, eps, weight_decay=weight_decay, mask=matrices)
            if config.name == "adamw":
                return adamw
            if config.name == "adamw_bf16":
                return bfloat16_moments(adamw)
            muon = _muon(learning_rate, weight_decay, architecture)
            return optax.partition({"muon": muon, "adamw": adamw}, _labels(architecture))

        # Only the rate is injected. An injected number is state, so a checkpoint's would override the config's.
        return optax.inject_hyperparams(with_rate)(rate)

    def init(params: Tensors) -> Any:
        # The first state depends on none of the numbers, so these placeholders keep them out of its program too.
        return build(optax.constant_schedule(0.0), b1=0.0, b2=0.0, eps=0.0, weight_decay=0.0).init(params)

    numbers = {
        "rate": schedule(config, steps),
        "b1": np.float32(config.beta1),
        "b2": np.float32(config.beta2),
        "eps": np.float32(config.eps),
        "weight_decay": np.float32(config.weight_decay),
    }

    def update(updates: Tensors, state: Any, params: Tensors, *, numbers: Any = numbers, **_: Any) -> Any:
        return build(**numbers).update(updates, state, params)

    return TunableOptimizer(init, update, {"numbers": numbers})


def _labels(architecture: Architecture) -> dict[str, str]:
    """Muon is for the layers' matrices. The embedding, heads, norms, biases and routers (float32) stay with AdamW."""
    specs = {name: architecture.tensors[name] for layer in architecture.layers for name in layer.names.values()}
    hidden = {name for name, spec in specs.items() if spec.matrix and not spec.float32}
    return {name: "muon" if name in hidden else "adamw" for name in architecture.trainable}


def _muon(learning_rate: jax.Array, weight_decay: Any, architecture: Architecture) -> optax.GradientTransformation:
    """Each expert's gate, up and down are matrices of their own, as a dense MLP's are."""
    muon = optax.contrib.muon(
        learning_rate,
        weight_decay=weight_decay,
        # Weights are [..., out, in], and Optax treats the leading axes as a batch.
        muon_weight_dimension_numbers=optax.contrib.MuonDimensionNumbers(reduction_axis=-1, output_axis=-2),
        consistent_rms=_UPDATE_RMS,
    )

    def each(change: Callable[[str, jax.Array], Any], tensors: Tensors) -> Tensors:
        return {name: x if isinstance(x, optax.MaskedNode) else change(name, x) for name, x in tensors.items()}

    def halved(name: str, x: jax.Array) -> jax.Array:
        axes = architecture.tensors[name].axes
        if "gate_up_pairs" in axes:
            return x.reshape(*x.shape[:-2], -1, 2, x.shape[-1]).swapaxes(-3, -2)
        if "gate_up" in axes:
            axis = axes.index("gate_up")
        elif name.endswith(".gate_up_proj"):  # A family that names no axes.
            axis = 1
        else:
            return x
        return x.reshape(*x.shape[:axis], 2, -1, *x.shape[axis + 1 :])

    def joined(name: str, x: jax.Array) -> jax.Array:
        spec = architecture.tensors[name]
        return (x.swapaxes(-3, -2) if "gate_up_pairs" in spec.axes else x).reshape(spec.shape)

    def update(updates: Tensors, state: Any, params: Tensors) -> tuple[Tensors, Any]:
        updates, state = muon.update(each(halved, updates), state, each(halved, params))
        return each(joined, updates), state

    return optax.GradientTransformation(lambda params: muon.init(each(halved, params)), update)
