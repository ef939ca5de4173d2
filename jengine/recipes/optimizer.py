"""AdamW or Muon, with warm-up and decay."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jengine.model import Architecture, Tensors
from jengine.recipes.config.schema import OptimizerConfig

# The size of AdamW's usual update. At it, Muon takes AdamW's rate and weight decay (arXiv:2502.16982).
_UPDATE_RMS = 0.2


def schedule(config: OptimizerConfig, steps: int) -> optax.Schedule:
    """The rate rises to its peak at the last warm-up step, and falls to `final_ratio` of it at the last step."""
    peak = config.learning_rate
    warmup = max(1, steps // 20 if config.warmup_steps is None else config.warmup_steps)
    falling = max(1, steps - warmup)
    decay = {
        "cosine": optax.cosine_decay_schedule(1.0, falling, config.final_ratio),
        "linear": optax.linear_schedule(1.0, config.final_ratio, falling),
        "constant": optax.constant_schedule(1.0),
    }[config.decay]

    def rate(done: jax.Array) -> jax.Array:
        step = done + 1
        return peak * jnp.where(step < warmup, step / warmup, decay(jnp.maximum(step - warmup, 0)))

    return rate


def make_optimizer(config: OptimizerConfig, steps: int, architecture: Architecture) -> optax.GradientTransformation:
    def matrices(params: Tensors) -> dict[str, bool]:
        return jax.tree.map(lambda x: x.ndim > 1, params)

    # Only the rate is injected: an injected value is state, and a checkpoint's would override the config's.
    def with_rate(learning_rate: jax.Array) -> optax.GradientTransformation:
        adamw = optax.adamw(
            learning_rate, config.beta1, config.beta2, config.eps, weight_decay=config.weight_decay, mask=matrices
        )
        if config.name == "adamw":
            return adamw
        parts = {"muon": _muon(learning_rate, config.weight_decay), "adamw": adamw}
        return optax.partition(parts, _labels(architecture))

    return optax.inject_hyperparams(with_rate)(schedule(config, steps))


def _labels(architecture: Architecture) -> dict[str, str]:
    """Muon is for the layers' matrices. The embedding, heads, norms, biases and routers (float32) stay with AdamW."""
    specs = {name: architecture.tensors[name] for layer in architecture.layers for name in layer.names.values()}
    hidden = {name for name, spec in specs.items() if len(spec.shape) > 1 and not spec.float32}
    return {name: "muon" if name in hidden else "adamw" for name in architecture.trainable}


def _muon(learning_rate: jax.Array, weight_decay: float) -> optax.GradientTransformation:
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
        return x.reshape(len(x), 2, -1, x.shape[-1]) if name.endswith(".gate_up_proj") else x

    def update(updates: Tensors, state: Any, params: Tensors) -> tuple[Tensors, Any]:
        updates, state = muon.update(each(halved, updates), state, each(halved, params))
        return each(lambda name, x: x.reshape(params[name].shape), updates), state

    return optax.GradientTransformation(lambda params: muon.init(each(halved, params)), update)
