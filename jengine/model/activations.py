"""What passes from part to part, and how each kind of part is called.

`apply`, the training step, sampling and FP8's calibration all run a model through these functions.
"""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax

from jengine.errors import ConfigError
from jengine.model.context import Context, LayerOutput
from jengine.model.tensors import Tensors


class Features(NamedTuple):
    """What passes between an encoder's parts."""

    hidden: jax.Array
    additions: tuple[jax.Array, ...] = ()  # DeepStack features. Number n is added after the model's layer n.


class Activations(NamedTuple):
    """What passes between layers."""

    hidden: jax.Array
    additions: tuple[jax.Array, ...] = ()  # The encoder's, with a row for each token.
    carried: Tensors = {}  # See `LayerOutput`.  # noqa: RUF012
    by_layer: Tensors = {}  # noqa: RUF012


def run_embedding(embed: Callable[[Context], Any], encoded: Features | None, context: Context) -> Activations:
    """The first layer's input: the embedded tokens, with the encoder's result in place of the image placeholders."""
    patches, rows = context.patches, context.tokens.media_rows
    additions: tuple[jax.Array, ...] = ()
    if encoded is not None and patches is not None and rows is not None:

        def by_token(x: jax.Array) -> jax.Array:
            return patches.mixer.whole(x).at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)

        features, additions = jax.tree.map(by_token, encoded)
        context = dataclasses.replace(context, encoded=features)
    output = embed(context)
    if not isinstance(output, LayerOutput):
        output = LayerOutput(output)
    return Activations(context.with_images(output.hidden), additions, output.carried, output.by_layer)


def run_layer(
    layer: Callable[[jax.Array, Context], LayerOutput],
    activations: Activations,
    context: Context,
    number: Any,
    among: Collection[int | None] = (),
) -> tuple[Activations, LayerOutput]:
    """Run the model's layer `number`. In a pipeline only the device knows it, and it is one `among` a few."""
    own_inputs = {name: x[:, number] for name, x in context.tokens.layer_inputs.items()}
    tokens = dataclasses.replace(context.tokens, layer_inputs=own_inputs)
    carried = activations.carried | {name: x[:, number] for name, x in activations.by_layer.items()}
    context = dataclasses.replace(context, tokens=tokens, patches=None, carried=carried)
    output = layer(activations.hidden, context)
    for name, x in output.carried.items():
        if (started := _form(activations.carried.get(name))) != _form(x):
            raise ConfigError(f"a layer carries {name!r} as {_form(x)}, and the embedding starts it as {started}")
    hidden = output.hidden
    for layer_number, addition in enumerate(activations.additions):
        if layer_number in (among or [number]):
            hidden = hidden + (number == layer_number) * addition
    return activations._replace(hidden=hidden, carried=activations.carried | output.carried), output


def _form(x: jax.Array | None) -> str:
    return "nothing" if x is None else f"{x.dtype}{list(x.shape)}"
