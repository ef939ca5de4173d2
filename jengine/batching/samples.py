"""Check Datums and bring them into one form."""

import contextlib
import dataclasses
import functools
import numbers
import types
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jengine.batching.media import Media, MediaFormat
from jengine.datum import Datum, Layout, try_array
from jengine.errors import DatumError, suggest

# Optional model inputs, each with its check, which gives [tokens, layers, ...] integers. A layer sees its own part of
# them in `tokens.layer_inputs`, and -1 where a Datum has none.
LayerInputs = Mapping[str, Callable[[np.ndarray], np.ndarray]]


class Accepted(NamedTuple):
    """What a model takes."""

    vocab_size: int
    layer_inputs: LayerInputs = types.MappingProxyType({})
    media: MediaFormat | None = None


@dataclasses.dataclass(frozen=True)
class Field:
    """What a loss input must have in common across the Datums of a call."""

    layout: Layout
    dtype: np.dtype
    features: tuple[int, ...]
    pad: str  # The value's repr, so that NaN equals itself.

    def __str__(self) -> str:
        return f"{self.layout.name} {self.dtype} with feature shape {self.features} and pad value {self.pad}"


@dataclasses.dataclass(frozen=True)
class Sample:
    """A checked Datum, in the types that the device uses."""

    input_ids: np.ndarray
    values: dict[str, np.ndarray]
    fields: dict[str, Field]
    pads: dict[str, np.ndarray]
    layer_inputs: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    media: Media | None = None

    @property
    def patches(self) -> int:
        return 0 if self.media is None else self.media.patches


def check_datums(datums: Any, accepted: Accepted) -> list[Sample]:
    if not isinstance(datums, Sequence) or isinstance(datums, str | bytes):
        raise DatumError(f"expected a list of Datums, got {type(datums).__name__}")
    if not datums:
        raise DatumError("expected at least one Datum, got an empty list")
    samples = []
    for index, datum in enumerate(datums):
        with _blaming(index):
            samples.append(_check(datum, accepted, {}))
    anchor = next((index for index, sample in enumerate(samples) if len(sample.input_ids) > 1), 0)
    return check_like(samples, datums, samples[anchor], f"Datum {anchor}", accepted)


def check_like(
    samples: Sequence[Sample] | None,
    datums: Sequence[Datum],
    anchor: Sample,
    source: str,
    accepted: Accepted,
    numbers: Sequence[int] | None = None,
) -> list[Sample]:
    """The samples of `datums`, checked to have the loss inputs that `anchor` has. An error names them by `numbers`."""
    layouts = {name: field.layout for name, field in anchor.fields.items() if field.layout is Layout.PER_DATUM}
    checked = []
    for index, datum in enumerate(datums):
        with _blaming(index if numbers is None else numbers[index]):
            sample = _check(datum, accepted, {}) if samples is None else samples[index]
            # One value fits either layout of a one-token Datum, so a longer Datum decides.
            checked.append(_check(datum, accepted, layouts) if len(sample.input_ids) == 1 else sample)
            _check_agreement(checked[-1], anchor, source)
    return checked


@contextlib.contextmanager
def _blaming(index: int) -> Iterator[None]:
    try:
        yield
    except DatumError as error:
        raise DatumError(f"Datum {index}: {error}") from None


def fingerprint(samples: Sequence[Sample]) -> np.uint32:
    """A checksum of the Datums' contents and order."""
    checksum = zlib.crc32(np.array([len(sample.input_ids) for sample in samples]).tobytes())
    for sample in samples:
        for array in (sample.input_ids, *sample.values.values(), *sample.layer_inputs.values()):
            checksum = zlib.crc32(array.tobytes(), checksum)
        if sample.media is not None:
            checksum = sample.media.checksum(checksum)
    return np.uint32(checksum)


def _check(datum: Any, accepted: Accepted, assumed: Mapping[str, Layout]) -> Sample:
    if not isinstance(datum, Datum):
        raise DatumError(f"expected a jengine.Datum, got {type(datum).__name__}")
    sample = check_model_inputs(_mapping("model_inputs", datum.model_inputs), accepted)
    inputs = _mapping("loss_fn_inputs", datum.loss_fn_inputs)
    layouts = _declarations("loss_fn_input_layouts", datum.loss_fn_input_layouts, inputs)
    pads = _declarations("loss_fn_input_pad_values", datum.loss_fn_input_pad_values, inputs)
    if "weights" not in inputs:
        raise DatumError("loss_fn_inputs: 'weights' is missing; expected one number a token")
    for name in sorted(inputs):
        value = _array(name, inputs[name])
        layout, value = _resolve_layout(name, value, layouts.get(name, assumed.get(name)), len(sample.input_ids))
        if name == "weights":
            value = _check_weights(value)
        pad = _pad_value(name, pads.get(name), layout, value.dtype)
        features = value.shape[1:] if layout is Layout.PER_TOKEN else value.shape
        sample.values[name], sample.pads[name] = value, pad
        sample.fields[name] = Field(layout, value.dtype, features, repr(pad.item()))
    if "target_tokens" in inputs:
        _check_targets(sample.values["target_tokens"], sample.values["weights"], accepted.vocab_size)
    return sample


def _mapping(name: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise DatumError(f"{name}: expected a dict with string keys, got {value!r:.80}")
    return value


def _declarations(name: str, declared: Any, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
    for key in _mapping(name, {} if declared is None else declared):
        if key not in inputs:
            raise DatumError(f"{name}: {key!r} is not in loss_fn_inputs; {suggest(key, inputs)}")
    return declared or {}


def _array(name: str, value: Any) -> np.ndarray:
    if not isinstance(value := try_array(value), np.ndarray) or not _is_real(value.dtype):
        raise DatumError(f"{name}: expected a rectangular array of real numbers, got {value!r:.80}")
    if value.itemsize <= 4:
        return value
    dtype = {"f": "float32", "i": "int32", "u": "uint32"}[value.dtype.kind]
    with np.errstate(over="ignore"):
        narrow = np.asarray(value, dtype)
    lost = np.isfinite(value) & ~np.isfinite(narrow) if dtype == "float32" else narrow != value
    refuse(name, value, lost, f"a value that fits {dtype}")
    return narrow


@functools.cache
def _is_real(dtype: np.dtype) -> bool:
    return any(jnp.issubdtype(dtype, kind) for kind in (jnp.bool_, jnp.integer, jnp.floating))


def refuse(name: str, values: Any, bad: Any, expected: str) -> None:
    if np.count_nonzero(bad):
        values, bad = np.atleast_1d(values, bad)
        place = tuple(np.argwhere(bad)[0])
        raise DatumError(f"{name} at position {place[0]}: expected {expected}, got {values[place]}")


def check_ids(name: str, value: Any, vocab_size: int) -> np.ndarray:
    ids = _array(name, value)
    if ids.ndim != 1 or not ids.size:
        raise DatumError(f"{name}: expected a flat sequence of at least one id, got shape {ids.shape}")
    if ids.dtype.kind not in "iu":
        raise DatumError(f"{name}: expected integers, got {ids.dtype}")
    refuse(name, ids, (ids < 0) | (ids >= vocab_size), f"an id from 0 to {vocab_size - 1} (the vocabulary)")
    return ids.astype(np.int32, copy=False)


def check_model_inputs(inputs: Mapping[str, Any], accepted: Accepted) -> Sample:
    vocab_size, checks, media = accepted
    of_media = () if media is None else media.names
    if "input_ids" not in inputs:
        raise DatumError("model_inputs: 'input_ids' is missing")
    if unknown := sorted(inputs.keys() - {"input_ids", "attention_mask", *checks, *of_media}):
        known = " and ".join(map(repr, ["input_ids", *checks, *of_media]))
        video = "; video is not supported" if "video" in unknown[0] else ""
        raise DatumError(f"model_inputs: this model takes only {known}, got {unknown[0]!r}{video}")
    ids = check_ids("input_ids", inputs["input_ids"], vocab_size)
    if "attention_mask" in inputs:
        mask = np.atleast_1d(_array("attention_mask", inputs["attention_mask"]))
        refuse("attention_mask", mask, mask != 1, "1 (pass samples without padding)")
    given = {name: _array(name, inputs[name]) for name in checks if name in inputs}
    for name, value in given.items():
        if value.shape[:1] != ids.shape:
            raise DatumError(f"{name}: expected length {len(ids)}, like input_ids, got shape {value.shape}")
    arrays = {name: _array(name, inputs[name]) for name in of_media if name in inputs}
    found = None if media is None else media.read(ids, {name: x for name, x in arrays.items() if x.size})
    return Sample(ids, {}, {}, {}, {name: checks[name](value) for name, value in given.items()}, found)


def _resolve_layout(name: str, value: np.ndarray, declared: Any, length: int) -> tuple[Layout, np.ndarray]:
    if declared is not None and not isinstance(declared, Layout):
        raise DatumError(f"{name}: expected a jengine.Layout as its layout, got {declared!r}")
    if name in ("weights", "target_tokens"):
        if declared not in (None, Layout.PER_TOKEN):
            raise DatumError(f"{name}: expected the layout PER_TOKEN, got {declared.name}")
        declared = Layout.PER_TOKEN
    per_token = value.shape[:1] == (length,)
    if declared is Layout.PER_TOKEN and not per_token:
        raise DatumError(f"{name}: expected length {length}, like input_ids, got shape {value.shape}")
    if declared is None and not per_token and value.size != 1:
        raise DatumError(
            f"{name}: expected length {length}, like input_ids, or one value, got shape {value.shape}; "
            "declare any other layout in loss_fn_input_layouts"
        )
    layout = declared or (Layout.PER_TOKEN if per_token else Layout.PER_DATUM)
    if layout is Layout.PER_DATUM and value.size == 1:
        value = value.reshape(())
    if name == "target_tokens" and value.dtype.kind in "iu":
        value = _array(name, value.astype(np.int64)) if value.dtype != np.int32 else value
    return layout, value


def _check_weights(weights: np.ndarray) -> np.ndarray:
    if weights.ndim != 1:
        raise DatumError(f"weights: expected one number a token, got shape {weights.shape}")
    weights = weights.astype(np.float32, copy=False)
    refuse("weights", weights, ~np.isfinite(weights) | (weights < 0), "a finite weight that is not negative")
    return weights


def _check_targets(targets: np.ndarray, weights: np.ndarray, vocab_size: int) -> None:
    if targets.dtype != np.int32:
        raise DatumError(f"target_tokens: expected integers, got {targets.dtype}")
    refuse("target_tokens", targets, targets >= vocab_size, f"an id from 0 to {vocab_size - 1} (the vocabulary)")
    weighted = (weights > 0).reshape(-1, *[1] * (targets.ndim - 1))
    absent = (targets < 0).all(axis=tuple(range(1, targets.ndim)), keepdims=True)  # Some of K targets may be fillers.
    refuse("target_tokens", targets, absent & weighted, "a weight of 0 on a negative target")


def _pad_value(name: str, declared: Any, layout: Layout, dtype: np.dtype) -> np.ndarray:
    if declared is None:
        return np.zeros((), dtype)
    if layout is not Layout.PER_TOKEN:
        raise DatumError(f"{name}: only a per-token input takes a pad value, and this one is {layout.name}")
    if name == "weights" and declared != 0:
        raise DatumError(f"weights: expected the pad value 0, got {declared!r}")
    if isinstance(declared, numbers.Real | np.bool_):
        with np.errstate(all="ignore"):
            pad = np.asarray(declared).astype(dtype)
        if jnp.issubdtype(dtype, jnp.floating) or pad.item() == declared:
            return pad
    raise DatumError(f"{name}: expected a pad value that fits {dtype}, got {declared!r}")


def _check_agreement(sample: Sample, first: Sample, other: str) -> None:
    if sample.fields.keys() != first.fields.keys():
        raise DatumError(f"loss_fn_inputs: expected {list(first.fields)}, like {other}, got {list(sample.fields)}")
    for name, field in sample.fields.items():
        if field != first.fields[name]:
            raise DatumError(f"{name}: expected {first.fields[name]}, like {other}, got {field}")
        if field.layout is Layout.REPLICATED and sample.values[name].tobytes() != first.values[name].tobytes():
            raise DatumError(f"{name}: expected the same replicated value as in {other}")
