"""The types that the sections of a config share."""

import os
from pathlib import Path
from typing import Annotated, Any

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, PlainValidator

from jengine.errors import ConfigError
from jengine.io.buckets import BucketPath
from jengine.io.locations import is_url, local_path, location

LARGEST = 3e38  # About the most that float32 holds.


def _not_a_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _not_too_large(value: float) -> float:
    if abs(value) > LARGEST:
        raise ValueError(f"expected a number of at most {LARGEST:g}")
    return value


def _below_one_in_float32(value: float) -> float:
    if value >= 1 - 2**-25:
        raise ValueError("expected a number that is still below 1 in float32")
    return value


def _a_path(value: Any) -> Any:
    if value == "" or not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise ValueError("expected a path")
    return value


def _a_local_path(value: Any) -> Path:
    if isinstance(value, str | os.PathLike | BucketPath) and is_url(value):
        raise ValueError("expected a local path, and not a URL")
    return local_path(_a_path(value))


def _a_folder(value: Any) -> Path | BucketPath:
    try:
        return location(value if isinstance(value, BucketPath) else _a_path(value))
    except ConfigError as error:
        raise ValueError(str(error).removeprefix(f"{str(value)!r}: ")) from None


def as_list(value: Any) -> Any:
    if value is None:
        return []
    return [value] if isinstance(value, int | str) else value


Integer = Annotated[int, BeforeValidator(_not_a_bool), AfterValidator(_not_too_large)]
Number = Annotated[float, BeforeValidator(_not_a_bool), Field(ge=0, allow_inf_nan=False)]
Count = Annotated[Integer, Field(gt=0)]
Positive = Annotated[Number, Field(gt=0)]
Beta = Annotated[Number, Field(lt=1), AfterValidator(_below_one_in_float32)]
# For a number that the device computes with. One that is only compared with may be larger.
IN_FLOAT32 = AfterValidator(_not_too_large)
Name = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value)]
Location = Annotated[Path, BeforeValidator(_a_local_path)]
# Local, or in a bucket.
Folder = Annotated[Path | BucketPath, PlainValidator(_a_folder), PlainSerializer(str)]


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True)
