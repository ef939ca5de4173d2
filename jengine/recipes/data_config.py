"""The `data` section of a config."""

from typing import Annotated

from pydantic import Field

from jengine.data.dataset import DEFAULT_MAX_LENGTH
from jengine.datum import Weighting
from jengine.recipes.fields import Integer, Location, Section


class DataConfig(Section):
    train: Location
    eval: Location | None = None
    max_length: Annotated[Integer, Field(ge=2)] = DEFAULT_MAX_LENGTH
    weighting: Weighting = "token"
    chat_template: Location | None = None
