"""A loss across Datums: score them, differentiate the user's function on the host, and send its cotangents back."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jengine.batching.batch import TokenOutputs
from jengine.batching.shared import SharedDatums, changed
from jengine.datum import Datum, Layout
from jengine.errors import ConfigError, DatumError
from jengine.losses import LossFn, ModelOutput, cross_entropy, distillation
from jengine.losses.policy import PolicyLoss
from jengine.losses.sequences import SequenceLoss
from jengine.parallel.group import Group
from jengine.step.head import COTANGENTS
from jengine.step.loss_call import describe, loss_name

Datums = Sequence[Datum] | SharedDatums
CustomFn = Callable[[Any, list[jax.Array]], Any]  # It gets the call's Datums as they were passed.
# In the backward pass, `weights` marks the tokens with a cotangent, and the Datums' own travel under this name.
# They also come back under it with the values, since no process holds all of shared Datums.
_WEIGHTS = "jengine.weights"


def logprobs(output: ModelOutput, _: Mapping[str, jax.Array]) -> jax.Array:
    return output.logprobs


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Reading:
    """As a loss, it gives what `func` reads of each token. With cotangents among its inputs, it pulls them back."""

    func: LossFn

    @property
    def output(self) -> str:
        return "logprobs" if getattr(self.func, "func", None) is logprobs else "values"

    def __call__(self, output: ModelOutput, inputs: Mapping[str, jax.Array]) -> tuple[jax.Array, dict[str, jax.Array]]:
        if _WEIGHTS in inputs:
            inputs = {**inputs, "weights": inputs[_WEIGHTS]}
        values, count = self.func(output, inputs), len(inputs["weights"])
        if not isinstance(values, jax.Array) or values.shape[:1] != (count,):
            raise ConfigError(
                f"read {loss_name(self)}: expected an array of shape ({count}, ...), got {describe(values)}"
            )
        values = values.astype(jnp.float32)
        terms = values * inputs[COTANGENTS] if COTANGENTS in inputs else jnp.zeros(count)
        return terms.reshape(count, -1).sum(axis=1), {self.output: values, _WEIGHTS: inputs["weights"]}

    def split(self, outputs: Sequence[Mapping[str, np.ndarray]]) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Each Datum's weights and values."""
        return [x[_WEIGHTS] for x in outputs], [x[self.output] for x in outputs]

    def values_only(self, found: TokenOutputs | None) -> TokenOutputs | None:
        return found and found._replace(values={self.output: found.values[self.output]})


def check_function(fn: Any) -> None:
    if not callable(fn):
        raise ConfigError(f"fn: expected a function of (datums, logprobs), got {fn!r}")
    if isinstance(fn, PolicyLoss) or fn in (cross_entropy, distillation):
        raise ConfigError(f"loss {loss_name(fn)} works a token at a time, so pass it to forward_backward")


def differentiate(
    fn: CustomFn, datums: Datums, weights: list[np.ndarray], values: list[np.ndarray], group: Group
) -> tuple[dict[str, Any], dict[str, Any], Datums]:
    """The two sums and the statistics' means over all processes, and the Datums with their cotangents as an input.

    If `fn` fails on one process, all raise.
    """
    found: list[np.ndarray] = []

    def own() -> list[dict[str, float]]:
        if not datums:
            return [{}, {}]
        if isinstance(fn, SequenceLoss):
            loss = functools.partial(_checked, loss_name(fn), lambda scores: fn.of_scores(scores, datums), datums)
            cotangents, figures = fn.gradient(loss, weights, values)
        else:
            loss = functools.partial(_checked, loss_name(fn), lambda values: fn(datums, values), datums)
            evaluate = jax.grad(loss, has_aux=True)
            cotangents, figures = evaluate([jax.device_put(x) for x in values])
        sums, statistics = ({name: float(x) for name, x in part.items()} for part in figures)
        if not 0 <= sums["weight_sum"] < np.inf:
            raise ConfigError(
                f"loss {loss_name(fn)}: expected a finite weight_sum of at least 0, got {sums['weight_sum']}"
            )
        found.extend(jax.device_get(cotangents))
        return [sums, statistics]

    # With shared Datums, each process computes the whole loss.
    sums, statistics = map(
        _added, zip(*([own()] if isinstance(datums, SharedDatums) else group.gather(own)), strict=True)
    )
    means = {name: x / (sums["weight_sum"] or np.float32(np.inf)) for name, x in statistics.items()}
    return sums, means, _all_with_cotangents(datums, found)


def _checked(name: str, loss: Callable[[Any], Any], datums: Datums, values: Any) -> tuple[jax.Array, Any]:
    try:
        returned = loss(values)
    except KeyError as error:
        held = sorted((datums.example if isinstance(datums, SharedDatums) else datums[0]).loss_fn_inputs)
        raise DatumError(f"loss {name}: it reads {error}, and the Datums' loss_fn_inputs hold {held}") from error
    except DatumError as error:
        raise DatumError(f"loss {name}: {error}") from None
    if not isinstance(returned, tuple) or len(returned) not in (2, 3):
        raise ConfigError(f"loss {name}: expected (loss_sum, weight_sum), got {describe(returned)}")
    sums = {"loss_sum": returned[0], "weight_sum": returned[1]}
    statistics = returned[2] if len(returned) == 3 else {}
    if not isinstance(statistics, Mapping) or not all(isinstance(key, str) for key in statistics):
        raise ConfigError(f"loss {name}: expected a dict of named sums as its third value, got {describe(statistics)}")
    for key, x in (*sums.items(), *statistics.items()):
        if not isinstance(x, jax.Array | np.ndarray | np.number | int | float) or np.ndim(x):
            raise ConfigError(f"loss {name}: expected a scalar as {key}, got {describe(x)}")
    return jnp.asarray(sums["loss_sum"], jnp.float32), (sums, dict(statistics))


def _all_with_cotangents(datums: Datums, cotangents: list[np.ndarray]) -> Datums:
    example = None
    if isinstance(datums, SharedDatums):
        blank = np.zeros((len(datums.example.loss_fn_inputs["weights"]), *cotangents[0].shape[1:]), np.float32)
        example = _with_cotangents(datums.example, blank)
    return changed(datums, lambda index, datum: _with_cotangents(datum, cotangents[index]), example=example)


def _with_cotangents(datum: Datum, cotangents: np.ndarray) -> Datum:
    added = {COTANGENTS: cotangents, _WEIGHTS: np.asarray(datum.loss_fn_inputs["weights"], np.float32)}
    return dataclasses.replace(
        datum,
        loss_fn_inputs={**datum.loss_fn_inputs, **added},
        loss_fn_input_layouts={**(datum.loss_fn_input_layouts or {}), **dict.fromkeys(added, Layout.PER_TOKEN)},
    )


def _added(records: Sequence[Mapping[str, float]]) -> dict[str, np.float32]:
    names = sorted({name for record in records for name in record})
    return {name: np.float32(sum(record.get(name, 0.0) for record in records)) for name in names}
