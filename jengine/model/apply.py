"""The forward pass of one sample, with no mesh, packing or fast kernel.

The engine computes the same function, and its gradient, in other ways. This is the reference for them all.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jengine.errors import ConfigError
from jengine.model.activations import run_embedding, run_layer
from jengine.model.context import Context, LayerOutput, Patches
from jengine.model.loaded import Model
from jengine.model.plain import PlainExperts, PlainMixer, one_sample
from jengine.model.tensors import Tensors


def apply(model: Model, weights: Mapping[str, Any], input_ids: Any, **model_inputs: Any) -> jax.Array:
    """The logits of one sample. It is pure, so `jax.jit` and `jax.grad` work on it.

    It holds every attention score and runs every expert, so it suits checks and study, not long samples. A model that
    was loaded with `fp8` runs without that rounding.

    Args:
        model: What `load_model` returned.
        weights: The tensors by name, as `engine.weights(state)` gives them.
        input_ids: The sample's token ids, with no batch axis.
        **model_inputs: The other model inputs of a Datum, such as `pixel_values`. They are read on the host, so a
            jitted function must close over them and over `input_ids`.

    Returns:
        Float32 logits of shape [tokens, vocabulary]. Row i predicts the token after `input_ids[i]`.
    """
    return run(model, weights, {"input_ids": input_ids, **model_inputs})[0]


def run(
    model: Model,
    weights: Mapping[str, Any],
    model_inputs: Mapping[str, Any],
    token_weights: Any = None,
    padding: Any = 0,
    targets: Any = None,
) -> tuple[jax.Array, jax.Array, list[LayerOutput]]:
    """The logits, the final hidden states, and each layer's output.

    Auxiliary losses read the `token_weights`. Given `targets`, the last layer's include the `lookahead` ones.
    The last `padding` tokens count in no loss or statistic.
    """
    if not isinstance(model, Model):
        raise ConfigError(f"model: expected the result of jengine.load_model, got {model!r:.80}")
    architecture = model.architecture.tuning.unrounded or model.architecture
    tensors = _as_the_step_reads(model, model.from_stored(weights, architecture.tensors))
    tokens, images = one_sample(architecture, model.dtype, model_inputs, token_weights)
    count = len(tokens.input_ids)
    tokens = dataclasses.replace(tokens, datum=jnp.where(jnp.arange(count) < count - padding, 0, -1))
    patches = None if images is None else Patches(*images, PlainMixer())
    context = Context(tokens, architecture.positional(tokens), model.dtype, PlainMixer(), PlainExperts(), patches)

    encoded = None
    if patches is not None:
        for part in architecture.vision.encoder:
            encoded = part.bind(tensors)(encoded, patches)
    activations = run_embedding(architecture.embed.bind(tensors), encoded, context)  # hidden: [tokens, width]
    outputs = []
    for number, layer in enumerate(architecture.layers):
        activations, output = run_layer(layer.bind(tensors), activations, context, number)
        outputs.append(output)
    head = architecture.head.bind(tensors)
    for name, coef in architecture.traits.lookahead.items() if targets is not None else ():
        logprobs = jax.nn.log_softmax(head.logits(activations.carried[name]).astype(jnp.float32))
        picked = logprobs[jnp.arange(count), context.following(jnp.asarray(targets))]
        outputs[-1].losses[name] = -coef * jnp.sum(context.following(tokens.weights) * picked)
    hidden = head(activations.hidden)
    return head.logits(hidden).astype(jnp.float32), hidden, outputs


def _as_the_step_reads(model: Model, tensors: Tensors) -> Tensors:
    """Rounded to the compute type and typed float32. The gradient passes the rounding unrounded."""
    if model.dtype == jnp.float32:
        return tensors
    form = jnp.finfo(model.dtype)
    return {
        name: x
        if model.architecture.tensors[name].float32
        else x + lax.stop_gradient(lax.reduce_precision(x, form.nexp, form.nmant) - x)
        for name, x in tensors.items()
    }
