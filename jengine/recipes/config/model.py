"""The `model` section of a config."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from jengine.recipes.config.fields import IN_FLOAT32, Count, Integer, Name, Positive, Section, as_list


def _listed(value: Any) -> Any:
    return as_list(value) or None


class LoraConfig(Section):
    rank: Count = 16
    alpha: Annotated[Positive, IN_FLOAT32] = 32
    targets: list[str] | str | None = None
    experts: bool = False
    tokens: Annotated[list[Integer | str] | None, BeforeValidator(_listed)] = None


class ModelConfig(Section):
    name: Name
    revision: Name | None = None
    tokenizer: Name | None = None
    dtype: Literal["float32", "bfloat16"] | None = None
    fp8: Literal["delayed", "current"] | None = None
    fp8_experts: bool = False
    kernels: Literal["auto", "te"] = "auto"
    pretrained: bool = True
    lora: LoraConfig | None = None
    adapter: Name | None = None
    quantize: Literal["nf4", "int8", "stored"] | None = None
    freeze: Annotated[list[str], BeforeValidator(as_list)] = Field(default_factory=list)
    new_tokens: Annotated[list[str], BeforeValidator(as_list)] = Field(default_factory=list)
    overrides: dict[str, Any] = Field(default_factory=dict)

    def without_fp8_and_te(self) -> "ModelConfig":
        return self.model_copy(update={"fp8": None, "fp8_experts": False, "kernels": "auto"})
