"""The errors that a user's mistake can cause."""

import difflib
import math
import numbers
from collections.abc import Iterable
from typing import Any

HOST_LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"


class JengineError(Exception):
    """A call was rejected before it changed anything."""


class DatumError(JengineError):
    """A Datum, or a line of a data file, cannot be trained on."""


class ConfigError(JengineError):
    """A setting, model, mesh or loss function cannot be used."""


class LifecycleError(JengineError):
    """The engine's verbs were called in an order that makes no sense."""


class CheckpointError(JengineError):
    """A checkpoint or an export cannot be written or read."""


def memory_advice(error: BaseException) -> str | None:
    """What to change, if `error` is XLA's report that a device is full."""
    if "RESOURCE_EXHAUSTED" not in str(error):
        return None
    if HOST_LIMIT in str(error):
        return (
            f"The host ran out of pinned memory. XLA takes 64 GiB at most, unless {HOST_LIMIT} is set before JAX "
            "starts. `jengine plan` shows how much offload needs."
        )
    return (
        "A device ran out of memory. Lower microbatch_tokens, or set recompute to full. Split long samples with the "
        "context axis, and a large model over more devices. `jengine plan` shows what takes the room, and whether "
        "LoRA, quantize or offload would make it fit."
    )


def suggest(name: object, choices: Iterable[str]) -> str:
    """The end of a message about an unknown name: the closest choice, or all of them."""
    choices = sorted(choices)
    close = difflib.get_close_matches(str(name), choices, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from: {', '.join(choices)}"


def unboxed(value: Any) -> Any:
    """A NumPy or JAX scalar as a Python number. Anything else is left as it is."""
    return value.item() if getattr(value, "shape", None) == () else value


def require(holds: Any, problem: str) -> None:
    """For checks that must also run under `python -O`, which drops `assert`."""
    if not holds:
        raise AssertionError(problem)


def require_choice(setting: str, value: object, choices: Iterable[str]) -> None:
    choices = list(choices)
    if value not in choices:
        raise ConfigError(f"{setting}: {value!r} is not supported; {suggest(value, choices)}")


def require_optimizer(optimizer: object) -> None:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise ConfigError(f"optimizer: expected an Optax transformation such as optax.adamw(1e-5), got {optimizer!r}")


def require_positive(setting: str, value: object, *, integer: bool = False) -> None:
    kind = numbers.Integral if integer else numbers.Real
    too_large = isinstance(value, int) and value.bit_length() > 1023  # For a float.
    if isinstance(value, bool) or not isinstance(value, kind) or too_large or not 0 < float(value) < math.inf:
        raise ConfigError(f"{setting}: expected a positive {'integer' if integer else 'number'}, got {value!r}")
