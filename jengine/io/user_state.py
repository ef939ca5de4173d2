"""A user's own small state as JSON. What JSON lacks becomes an object whose "$" names its kind."""

import base64
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jengine.errors import CheckpointError

MAX_BYTES = 2**20
_KINDS = "dicts, lists, tuples, text, numbers, None, arrays and JAX keys"


def encode(state: Any) -> Any:
    try:
        encoded = _encode(state, "user_state")
    except RecursionError:
        raise CheckpointError("user_state: it holds itself, or is nested too deeply") from None
    _check_size(len(json.dumps(encoded)), "user_state")
    return encoded


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return [decode(x) for x in value]
    if not isinstance(value, dict):
        return value
    match value.get("$"):
        case "tuple":
            return tuple(decode(value["items"]))
        case "dict":
            return dict(decode(value["items"]))
        case "key":
            return jax.random.wrap_key_data(decode(value["data"]), impl=value["impl"])
        case "array" | "scalar" as kind:
            array = np.frombuffer(base64.b64decode(value["bytes"]), jnp.dtype(value["dtype"])).reshape(value["shape"])
            return array.copy() if kind == "array" else array[()]
    return {key: decode(x) for key, x in value.items()}


def _encode(value: Any, where: str) -> Any:
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return {"$": "key", "impl": str(jax.random.key_impl(value)), "data": _encode(jax.random.key_data(value), where)}
    if isinstance(value, np.ndarray | np.generic | jax.Array) and (
        value.dtype == bool or jnp.issubdtype(value.dtype, jnp.number)
    ):
        _check_size(value.nbytes, where)
        content = base64.b64encode(np.asarray(value, jnp.dtype(value.dtype.name)).tobytes()).decode()
        kind = "scalar" if isinstance(value, np.generic) else "array"
        return {"$": kind, "dtype": value.dtype.name, "shape": list(value.shape), "bytes": content}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if not isinstance(value, list | tuple | dict):
        raise CheckpointError(f"{where}: expected {_KINDS}, got {type(value).__name__}")
    _check_size(len(value), where)
    if not isinstance(value, dict):
        items = [_encode(x, f"{where}[{index}]") for index, x in enumerate(value)]
        return items if isinstance(value, list) else {"$": "tuple", "items": items}
    pairs = [[_encode(key, f"a key of {where}"), _encode(x, f"{where}[{key!r}]")] for key, x in value.items()]
    plain = all(isinstance(key, str) and key != "$" for key in value)
    return dict(pairs) if plain else {"$": "dict", "items": pairs}


def _check_size(size: int, where: str) -> None:
    if size > MAX_BYTES:
        raise CheckpointError(f"{where}: larger than the limit of {MAX_BYTES:,} bytes")
