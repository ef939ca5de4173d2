"""The `loss` section of a config."""

from typing import Annotated, Literal

from pydantic import Field

from jengine.errors import ConfigError
from jengine.recipes.config.fields import IN_FLOAT32, Count, Name, Number, Positive, Section

SETTINGS = {
    "cross_entropy": (),
    "dpo": ("beta", "sft_coef"),
    "ipo": ("beta", "sft_coef"),
    "simpo": ("beta", "gamma", "sft_coef"),
    "orpo": ("beta", "sft_coef"),
    "kto": ("beta", "desirable_weight", "undesirable_weight"),
    "reward": ("center_coef",),
    "distillation": ("teacher", "top_k", "temperature", "beta", "sft_coef"),
}
Setting = Annotated[Number, IN_FLOAT32] | None


class LossConfig(Section):
    """A setting of None takes the default of the loss."""

    name: Literal["cross_entropy", "dpo", "ipo", "simpo", "orpo", "kto", "reward", "distillation"] | None = None
    beta: Setting = None
    sft_coef: Setting = None
    gamma: Setting = None
    desirable_weight: Setting = None
    undesirable_weight: Setting = None
    center_coef: Setting = None
    teacher: Annotated[Name, Field(min_length=1)] | None = None
    top_k: Count | None = None
    temperature: Annotated[Positive, IN_FLOAT32] | None = None

    @property
    def chosen(self) -> str | None:
        """None leaves the choice to the data."""
        return self.name or ("distillation" if self.teacher else None)

    def check_settings_of(self, name: str) -> None:
        for key in self.model_dump(exclude={"name"}, exclude_none=True):
            if key not in SETTINGS[name]:
                others = ", ".join(other for other, own in SETTINGS.items() if key in own)
                raise ConfigError(f"loss.{key} is no setting of {name}; leave it out, or set loss.name to: {others}")
        if name == "distillation" and self.teacher is None:
            raise ConfigError("loss.name=distillation needs loss.teacher")
        if name == "distillation" and (self.beta or 0) > 1:
            raise ConfigError(f"loss.beta: for distillation, expected a number from 0 to 1, got {self.beta}")
        if name != "distillation" and self.beta == 0:
            raise ConfigError(f"loss.beta: for {name}, expected a positive number, got 0")
