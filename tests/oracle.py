"""Expected values from `jax.grad` of the plain forward pass, which shares no step, mesh or packing with the engine."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jengine
from jengine import Layout, Statistic
from jengine.model.apply import run


class Expected(NamedTuple):
    gradients: dict
    loss: float
    outputs: list
    auxiliary_losses: dict
    statistics: dict  # The layers' own, summed over the Datums and stacked over the layers.


class Oracle:
    """For text, without FP8. Each Datum runs alone, padded on the right to `length`, so that a loss compiles once."""

    def __init__(self, model, length):
        self._length = length
        self._trained = [
            x for name, spec in model.architecture.tensors.items() if spec.trainable for x in model.spelling(name)
        ]
        self._gradient = jax.jit(jax.grad(functools.partial(_objective, model), has_aux=True), static_argnums=2)

    def __call__(self, weights, datums, loss_fn=jengine.cross_entropy, denominator=None):
        """The Datums' results are added here in float64. A `denominator` divides the loss, and no auxiliary one."""
        weight_sum = sum(np.sum(datum.loss_fn_inputs["weights"], dtype=np.float64) for datum in datums)
        denominator = denominator or weight_sum
        trained = {name: weights[name] for name in self._trained}
        sums, outputs = [], []
        for datum in datums:
            length = len(datum.model_inputs["input_ids"])
            padding = self._length - length
            ids = np.pad(datum.model_inputs["input_ids"], (0, padding))
            factor = np.float32(denominator / weight_sum)
            results = self._gradient(trained, weights, loss_fn, ids, self._padded_inputs(datum), padding, factor)
            gradients, (totals, per_token) = jax.device_get(results)
            sums.append((gradients, *totals))
            outputs.append({name: x[:length] if x.ndim else x for name, x in per_token.items()})
        gradients, loss, auxiliary, statistics = jax.tree.map(lambda *xs: np.sum(xs, 0, np.float64), *sums)
        gradients = {name: x / denominator for name, x in gradients.items()}
        auxiliary = {name: x / weight_sum for name, x in auxiliary.items()}
        return Expected(gradients, loss / denominator, outputs, auxiliary, statistics)

    def _padded_inputs(self, datum):
        inputs = {}
        for name, value in datum.loss_fn_inputs.items():
            value, layout = np.asarray(value), (datum.loss_fn_input_layouts or {}).get(name, Layout.PER_TOKEN)
            if layout == Layout.PER_DATUM:
                value = np.broadcast_to(value, (self._length, *value.shape))
            elif layout == Layout.PER_TOKEN:
                widths = [(0, self._length - len(value))] + [(0, 0)] * (value.ndim - 1)
                value = np.pad(value, widths, "constant" if name == "weights" else "edge")
            inputs[name] = value
        return inputs


def _objective(model, trained, weights, loss_fn, ids, inputs, padding, auxiliary_factor):
    logits, hidden, layers = run(model, weights | trained, {"input_ids": ids}, inputs["weights"], padding)
    losses, returned = loss_fn(jengine.ModelOutput(hidden, logits, inputs["target_tokens"]), inputs)
    loss = jnp.sum(inputs["weights"] * losses) if losses.ndim else losses
    outputs = {}
    for name, output in returned.items():
        if not isinstance(output, Statistic):
            outputs[name] = output
        elif (output.reduction, output.per) == ("sum", "datum"):
            outputs[name] = jnp.sum(output.value, where=inputs["weights"] > 0)
    auxiliary, statistics = {}, {}
    for layer in layers:
        for name, value in layer.losses.items():
            auxiliary[name] = auxiliary.get(name, 0) + value
        for name, statistic in layer.statistics.items():
            statistics.setdefault(name, []).append(statistic.value)
    statistics = {name: jnp.stack(values) for name, values in statistics.items()}
    return loss + auxiliary_factor * sum(auxiliary.values()), ((loss, auxiliary, statistics), outputs)
