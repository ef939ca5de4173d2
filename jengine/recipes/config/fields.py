"""The types that the sections of a config share."""

import os
from pathlib import Path
from typing import Annotated, Any

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field


def _not_a_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _a_path(value: Any) -> Any:
    if value == "" or not isinstance(value, str | os.PathLike):
        raise ValueError("expected a path")
    return value


def as_list(value: Any) -> Any:
    if value is None:
        return []
    return [value] if isinstance(value, int | str) else value


Integer = Annotated[int, BeforeValidator(_not_a_bool)]
Number = Annotated[float, BeforeValidator(_not_a_bool), Field(ge=0, allow_inf_nan=False)]
Count = Annotated[Integer, Field(gt=0)]
Positive = Annotated[Number, Field(gt=0)]
Beta = Annotated[Number, Field(lt=1)]
Name = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value)]
Location = Annotated[Path, BeforeValidator(_a_path), AfterValidator(lambda path: Path(os.path.expanduser(path)))]


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True)
