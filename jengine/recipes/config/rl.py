"""The `rl` section of a config."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, PlainValidator

from jengine.recipes.config.fields import IN_FLOAT32, Count, Integer, Number, Positive, Section

MAX_GROUP_SIZE = 4096
MAX_UPDATES = 1024


def code_name(code: str | Callable[..., Any]) -> str:
    """As `FILE.py:NAME` or `MODULE:NAME`, also for a function that was given in Python."""
    if isinstance(code, str):
        return code
    return f"{getattr(code, '__module__', None)}:{getattr(code, '__name__', type(code).__name__)}"


def _code(value: Any) -> Any:
    source, _, name = value.rpartition(":") if isinstance(value, str) else ("", "", "")
    if callable(value) or (source and "\0" not in source and all(map(str.isidentifier, name.split(".")))):
        return value
    raise ValueError("expected FILE.py:NAME or MODULE:NAME")


def _one_or_more(value: Any) -> Any:
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


def _usable_temperature(value: float) -> float:
    if value and not 1e-6 <= value <= 1e6:
        raise ValueError("expected a number from 1e-6 to 1e6")
    return value


Code = Annotated[Any, PlainValidator(_code), PlainSerializer(code_name, when_used="json")]
Temperature = Annotated[Number, AfterValidator(_usable_temperature)]
Coefficient = Annotated[Number, IN_FLOAT32]
_LIST = BeforeValidator(_one_or_more)


class RlConfig(Section):
    reward: Annotated[list[Code], _LIST] = Field(default_factory=list)
    reward_weights: Annotated[list[Annotated[float, Field(strict=True, ge=-1e6, le=1e6)]], _LIST] = Field(
        default_factory=list
    )
    threads: Annotated[Count, Field(le=1024)] = 1
    environment: Code | None = None
    max_turns: Count = 8
    system_prompt: str | None = None

    group_size: Annotated[Integer, Field(ge=2, le=MAX_GROUP_SIZE)] = 8
    max_tokens: Annotated[Count, Field(lt=2**17)] = 256
    temperature: Annotated[Temperature, Field(gt=0)] = 1.0
    top_k: Annotated[Count, Field(le=2**24)] | None = None
    top_p: Annotated[Positive, Field(le=1)] = 1.0
    stop_strings: Annotated[list[Annotated[str, Field(min_length=1, max_length=1024)]], Field(max_length=64), _LIST] = (
        Field(default_factory=list)
    )
    sampler_batch_size: Annotated[Count, Field(le=2**16)] | None = None
    eval_samples: Annotated[Count, Field(le=MAX_GROUP_SIZE)] = 1
    eval_temperature: Temperature | None = None

    loss: Literal["ppo", "gspo", "cispo", "importance_sampling", "dro"] = "ppo"
    clip_low: Annotated[Number, Field(le=1)] | None = None
    clip_high: Annotated[Coefficient, Field(ge=1)] | None = None
    dro_beta: Coefficient | None = None
    kl_coef: Coefficient = 0.0
    entropy_coef: Coefficient = 0.0
    scale_rewards: Literal["group", "batch", "none"] = "group"
    mask_truncated: bool = False
    minibatches: Annotated[Count, Field(le=MAX_UPDATES)] = 1
    passes: Annotated[Count, Field(le=MAX_UPDATES)] = 1

    @property
    def updates(self) -> int:
        """The optimizer's, in each step of the run."""
        return self.minibatches * self.passes

    def update_size(self, prompts: int) -> int:
        """The most completions in one update of a step with this many prompts."""
        return -(-prompts * self.group_size // self.minibatches)

    def conflict(self) -> str | None:
        """Why these settings do not go together, if they do not."""
        defaults = RlConfig()
        changed = [name for name, value in self if value != getattr(defaults, name)]
        if changed and not self.reward:
            return f"rl.{changed[0]} needs rl.reward, without which the run would imitate its data"
        if self.reward_weights and len(self.reward_weights) != len(self.reward):
            return f"rl.reward_weights: expected {len(self.reward)}, like rl.reward, got {len(self.reward_weights)}"
        clipping = ("ppo", "gspo", "cispo")
        for name, losses in {"clip_low": clipping, "clip_high": clipping, "dro_beta": ("dro",)}.items():
            if name in changed and self.loss not in losses:
                return f"rl.{name} is not a setting of rl.loss={self.loss}"
        return None
