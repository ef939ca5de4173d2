"""Tinker's losses, as the engine's Datums and loss functions.

The engine's `weights` cannot be negative, and a step whose weights are all 0 is skipped. So they only mark the tokens
that have a target here, and Tinker's weights travel as the input `coefficients`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jengine.batching.samples import refuse
from jengine.data.chat import Renderer
from jengine.datum import Datum, Layout
from jengine.errors import ConfigError, DatumError, suggest
from jengine.losses import LossFn, ModelOutput, policy
from jengine.sampling.sizes import bucket
from jengine.server import wire
from jengine.server.prompts import Prompt, join_chunks, model_inputs

# Of one request. Sparse tensors and images grow a great deal as they are decoded.
MAX_DATUMS, MAX_VALUES, MAX_IMAGE_TOKENS = 2**14, 2**26, 2**18
NO_STABLE_REINFORCE = "its formula is not published; use loss_fn=importance_sampling, ppo or cispo"
_CLIPS = {"clip_low_threshold": "clip_low", "clip_high_threshold": "clip_high"}
_POLICY_INPUTS = ("target_tokens", "logprobs", "advantages")
_INSTEAD = {"stable_reinforce": NO_STABLE_REINFORCE, "custom": "pass a function to forward_backward_custom"}


def cross_entropy(output: ModelOutput, inputs: Mapping[str, jax.Array]) -> tuple[jax.Array, dict[str, jax.Array]]:
    logprobs = output.logprobs
    terms = inputs["coefficients"] * logprobs
    return -terms.reshape(len(terms), -1).sum(axis=1), {"logprobs": logprobs}


class Loss(NamedTuple):
    function: Any
    inputs: tuple[str, ...]
    settings: Mapping[str, str]  # From Tinker's names to the function's.


LOSSES = {
    "cross_entropy": Loss(cross_entropy, ("target_tokens", "weights"), {}),
    "importance_sampling": Loss(policy.importance_sampling, _POLICY_INPUTS, {}),
    "ppo": Loss(policy.ppo, _POLICY_INPUTS, _CLIPS),
    "cispo": Loss(policy.cispo, _POLICY_INPUTS, _CLIPS),
    "dro": Loss(policy.dro, _POLICY_INPUTS, {"beta": "beta"}),
    "gspo": Loss(policy.gspo.replace(clip_low=0.8, clip_high=1.2), (*_POLICY_INPUTS, "sequence_ratio_mask"), _CLIPS),
}


class Pass(NamedTuple):
    """A checked ForwardBackwardRequest."""

    datums: list[Datum]
    loss_fn: LossFn
    backward: bool
    shapes: list[tuple[int, ...]]  # Of each Datum's targets, as they were sent.

    @property
    def needs_sequence_ratios(self) -> bool:
        return isinstance(self.loss_fn, policy.Gspo)

    def logprobs(self, outputs: list[dict[str, np.ndarray]]) -> list[np.ndarray]:
        """Without the targets that filled the Datums to one width."""
        columns = (x["logprobs"].reshape(len(x["logprobs"]), -1) for x in outputs)
        return [x[:, : (*shape, 1)[1]].reshape(shape) for x, shape in zip(columns, self.shapes, strict=True)]


def check_pass(body: bytes, renderer: Renderer | None, max_length: int) -> Pass:
    request = wire.read_pass(body)
    name = request.loss_fn
    loss_fn = _loss_function(name, wire.loss_settings(request))
    if request.head_losses:
        raise ConfigError("head_losses is not supported, as the model has one head")
    if not 0 < len(request.data) <= MAX_DATUMS:
        raise DatumError(f"expected 1 to {MAX_DATUMS:,} Datums in a request, got {len(request.data):,}")
    rows: list[tuple[Prompt, dict[str, np.ndarray]]] = []
    tokens = image_tokens = 0
    width = 1
    for index, given in enumerate(request.data):
        try:
            prompt = join_chunks(list(map(wire.read_chunk, given.model_input)), renderer, max_length)
            rows.append((prompt, inputs := _read_inputs(name, given.loss_fn_inputs, len(prompt.ids))))
        except DatumError as error:
            raise DatumError(f"Datum {index}: {error}") from None
        tokens, image_tokens = tokens + len(prompt.ids), image_tokens + prompt.image_tokens
        width = bucket(inputs["target_tokens"][0].size, width)  # A power of two, so that few programs are compiled.
        if tokens * width > MAX_VALUES or image_tokens > MAX_IMAGE_TOKENS:
            raise DatumError(
                f"expected at most {MAX_VALUES:,} targets and {MAX_IMAGE_TOKENS:,} tokens of images in a request; "
                "send fewer Datums in each call"
            )
    datums = [_datum(model_inputs(prompt.ids, prompt.images, renderer), _for_engine(x, width)) for prompt, x in rows]
    return Pass(datums, loss_fn, not request.forward_only, [x["target_tokens"].shape for _, x in rows])


def with_sequence_ratio(datum: Datum, logprobs: np.ndarray) -> Datum:
    """GSPO's one ratio, from the Datum's `logprobs` at the present weights."""
    inputs = dict(datum.loss_fn_inputs)
    mask = inputs["sequence_ratio_mask"].astype(np.float64)
    mean = mask @ (logprobs - inputs["logprobs"]) / (mask.sum() or 1)
    return dataclasses.replace(datum, loss_fn_inputs=inputs | {"sequence_log_ratio": np.full_like(logprobs, mean)})


def _loss_function(name: str, given: Mapping[str, Any]) -> LossFn:
    if name not in LOSSES:
        raise ConfigError(f"loss_fn: {name!r:.80} is not supported; {_INSTEAD.get(name) or suggest(name[:80], LOSSES)}")
    function, _, names = LOSSES[name]
    for key in sorted(given.keys() - names.keys()):
        raise ConfigError(f"loss_fn_config: {name} has no setting {key!r:.80}; it takes {', '.join(names) or 'none'}")
    return function.replace(**{names[key]: value for key, value in given.items()}) if given else function


def _read_inputs(loss: str, tensors: Mapping[str, Any], tokens: int) -> dict[str, np.ndarray]:
    names = LOSSES[loss].inputs
    if set(tensors) != set(names):
        raise DatumError(f"loss_fn_inputs: {loss} takes exactly {sorted(names)}, got {sorted(tensors)!s:.200}")
    inputs = {name: wire.read_tensor(name, tensors[name], tokens) for name in names}
    targets = inputs.pop("target_tokens")
    if targets.dtype.kind != "i":
        raise DatumError(f"target_tokens: expected integers, got {targets.dtype}")
    if targets.ndim > 1 and loss != "cross_entropy":
        raise DatumError(f"target_tokens: {loss} takes one target a token, got shape {list(targets.shape)}")
    for name, values in inputs.items():
        if values.shape != targets.shape:
            raise DatumError(f"{name}: expected the targets' shape {list(targets.shape)}, got {list(values.shape)}")
        refuse(name, values, ~np.isfinite(values), "a finite number")
    factor = "weights" if "weights" in inputs else "advantages"
    refuse(factor, inputs[factor], (targets < 0) & (inputs[factor] != 0), "0 on a negative target")
    return {"target_tokens": targets} | {name: values.astype(np.float32) for name, values in inputs.items()}


def _for_engine(given: dict[str, np.ndarray], width: int) -> dict[str, np.ndarray]:
    def widened(values: np.ndarray, filler: int) -> np.ndarray:
        columns = values.reshape(len(values), -1)
        if width == 1:
            return columns[:, 0]
        return np.pad(columns, ((0, 0), (0, width - columns.shape[1])), constant_values=filler)

    targets = widened(given["target_tokens"], -1)
    has_target = (targets >= 0).reshape(len(targets), -1).any(axis=1)
    inputs: dict[str, Any] = given | {"target_tokens": targets, "weights": has_target.astype(np.float32)}
    if "weights" in given:
        inputs["coefficients"] = widened(given["weights"], 0)
    if "sequence_ratio_mask" in given:
        inputs["sequence_log_ratio"] = np.zeros(len(targets), np.float32)
    return inputs


def _datum(of_model: dict[str, Any], of_loss: dict[str, np.ndarray]) -> Datum:
    return Datum(of_model, of_loss, dict.fromkeys(of_loss, Layout.PER_TOKEN))
