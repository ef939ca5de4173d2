"""Tinker's protobuf messages, to and from arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from tinker.proto import tinker_public_pb2 as schema

from jengine.errors import DatumError
from jengine.sampling.completion import Completion, Likeliest
from jengine.server.prompts import OTHER_CHUNKS, Image

MEDIA_TYPE = "application/x-protobuf"
MAX_TARGETS = 256  # For each token.
_DTYPES = {schema.DTYPE_FLOAT32: "<f4", schema.DTYPE_INT64: "<i8", schema.DTYPE_INT32: "<i4"}
_NO_LOGPROB = -99999.0  # With token 0, it marks an empty place among the likeliest tokens.


def read_pass(body: bytes) -> schema.ForwardBackwardRequest:
    try:
        return schema.ForwardBackwardRequest.FromString(body)
    except DecodeError:
        raise DatumError("expected a ForwardBackwardRequest in protobuf; use Tinker's SDK 0.38 or later") from None


def place_of_pass(body: bytes) -> dict[str, Any]:
    request = read_pass(body)
    return {"model_id": request.model_id, "seq_id": request.seq_id}


def loss_settings(request: schema.ForwardBackwardRequest) -> dict[str, Any]:
    newer = {name: x.text if x.HasField("text") else x.number for name, x in request.loss_fn_config_v2.items()}
    return dict(request.loss_fn_config) | newer


def read_chunk(chunk: schema.Chunk) -> np.ndarray | Image:
    if chunk.HasField("encoded_text"):
        return _array("model_input", chunk.encoded_text.tokens, "<i4")
    if not chunk.HasField("image"):
        raise DatumError(f"model_input: a chunk is {chunk.WhichOneof('chunk') or 'empty'}; {OTHER_CHUNKS}")
    image = chunk.image
    if image.HasField("override_dimensions"):
        raise DatumError("model_input: override_dimensions is not supported; resize the image before sending it")
    return Image(image.data, image.expected_tokens if image.HasField("expected_tokens") else None)


def read_tensor(name: str, tensor: schema.Tensor, tokens: int) -> np.ndarray:
    """[tokens] or [tokens, K]."""
    if tensor.dtype not in _DTYPES:
        raise DatumError(f"{name}: expected float32 or int64")
    sparse = tensor.HasField("sparse_csr")
    values = _array(name, tensor.sparse_csr.values if sparse else tensor.dense, _DTYPES[tensor.dtype])
    shape = tuple(tensor.shape) or values.shape
    if shape[0] != tokens or len(shape) > 2 or not 0 < math.prod(shape[1:]) <= MAX_TARGETS:
        raise DatumError(
            f"{name}: expected a value for each of the {tokens} input tokens, or up to {MAX_TARGETS} for each, "
            f"got shape {list(shape)!s:.80}"
        )
    if sparse:
        return _dense(name, tensor.sparse_csr, values, shape)
    if values.size != math.prod(shape):
        raise DatumError(f"{name}: its shape is {list(shape)}, and it holds {values.size} value(s)")
    return values.reshape(shape)


def _dense(name: str, csr: schema.SparseCsr, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    starts, columns = (_array(name, x, "<i8") for x in (csr.crow_indices, csr.col_indices))
    sizes_fit = len(shape) == 2 and len(starts) == shape[0] + 1 and starts[-1] == len(columns) == len(values)
    if not sizes_fit or starts[0] or (starts[1:] < starts[:-1]).any() or ((columns < 0) | (columns >= shape[1])).any():
        raise DatumError(f"{name}: its sparse indices do not fit its shape {list(shape)}")
    dense = np.zeros(shape, values.dtype)
    np.add.at(dense, (np.repeat(np.arange(shape[0]), np.diff(starts)), columns), values)
    return dense


def _array(name: str, content: bytes, dtype: str) -> np.ndarray:
    if len(content) % np.dtype(dtype).itemsize:
        raise DatumError(f"{name}: {len(content)} bytes are no whole number of {np.dtype(dtype).name} values")
    return np.frombuffer(content, dtype)


def pass_result(logprobs: Sequence[np.ndarray], loss_sum: float) -> bytes:
    """A record for each Datum, since their numbers of targets a token may differ."""
    result = schema.ForwardBackwardOutput(loss_fn_output_type="ArrayRecord", metrics={"loss:sum": loss_sum})
    for values in logprobs:
        content = _bytes(values, "<f4")
        tensor = schema.BatchedTensor(
            data=content,
            offsets=_bytes([0, len(content)], "<i8"),
            dtype=schema.DTYPE_FLOAT32,
            trailing_shape=values.shape[1:],
        )
        result.loss_fn_outputs.add(num_datums=1, fields={"logprobs": tensor})
    return result.SerializeToString()


def sample_result(completions: Sequence[Completion], top: int, prompt_top: int, last_n: int | None) -> bytes:
    """With `top` and `prompt_top` likeliest tokens. Of a scored prompt, only the `last_n` tokens show their scores."""
    result = schema.SampleResponse()
    for one in completions:
        result.sequences.add(
            stop_reason=schema.STOP_REASON_STOP if one.stopped else schema.STOP_REASON_LENGTH,
            tokens=_bytes(one.tokens, "<i4"),
            logprobs=_bytes(one.logprobs, "<f4"),
            topk_sampled_logprobs=_likeliest(one.top, top, len(one.tokens), len(one.tokens)),
        )
    if (scores := completions[0].prompt_logprobs) is not None:
        length, shown = len(scores) + 1, min(last_n or len(scores), len(scores))
        result.prompt_logprobs = _bytes(_last(scores, shown, length, np.nan), "<f4")
        if likeliest := _likeliest(completions[0].prompt_top, prompt_top, shown, length):
            result.topk_prompt_logprobs.CopyFrom(likeliest)
    return result.SerializeToString()


def _likeliest(top: Likeliest | None, k: int, shown: int, length: int) -> schema.TopkLogprobs | None:
    if top is None or not k:
        return None
    tokens, logprobs = (
        _last(top.tokens[:, :k], shown, length, 0),
        _last(top.logprobs[:, :k], shown, length, _NO_LOGPROB),
    )
    return schema.TopkLogprobs(token_ids=_bytes(tokens, "<i4"), logprobs=_bytes(logprobs, "<f4"), k=k, length=length)


def _last(rows: np.ndarray, shown: int, length: int, filler: float) -> np.ndarray:
    """The last `shown` rows, after enough fillers to make `length`."""
    padded = np.full((length, *rows.shape[1:]), filler, rows.dtype)
    padded[length - shown :] = rows[len(rows) - shown :]
    return padded


def _bytes(values: Any, dtype: str) -> bytes:
    return np.asarray(values, dtype).tobytes()
