"""The JSON bodies of Tinker's requests."""

import json
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic
from pydantic import AfterValidator, Field

from jengine.recipes.config.fields import IN_FLOAT32, Beta, Number
from jengine.sampling.choose import MAX_TOP
from jengine.sampling.request import MAX_STOP_CHARACTERS
from jengine.server.passes import NO_STABLE_REINFORCE
from jengine.server.prompts import OTHER_CHUNKS
from jengine.server.refusal import Refusal

MAX_SAMPLES = 1024
MAX_METADATA_CHARACTERS = 2**16
_INSTEAD = {
    "record_stability_info": f"it is for stable_reinforce, and {NO_STABLE_REINFORCE}",
    "target_prompt_logprobs": "use TrainingClient.forward, with [tokens, K] target_tokens",
    "prompt_alt_tokens_k": "use topk_prompt_logprobs",
    "optimizer_params": "use AdamParams",
    "location": OTHER_CHUNKS,
    "dmel": OTHER_CHUNKS,
}


def _as_text(metadata: dict[str, Any] | None) -> dict[str, str]:
    """The SDK sends any JSON, and reads back only text."""
    texts = {key: x if isinstance(x, str) else json.dumps(x) for key, x in (metadata or {}).items()}
    if len(json.dumps(texts)) > MAX_METADATA_CHARACTERS:
        raise ValueError(f"expected at most {MAX_METADATA_CHARACTERS:,} characters")
    return texts


Id = Annotated[str, Field(max_length=512)]
Index = Annotated[int, Field(ge=0, lt=2**63)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
Token = Annotated[int, Field(ge=0, lt=2**31)]
Ttl = Annotated[int, Field(gt=0, le=2**32)]
Metadata = Annotated[dict[str, Any] | None, AfterValidator(_as_text), Field(default=None, validate_default=True)]
StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]


class Loose(pydantic.BaseModel):
    """Other keys are ignored."""

    model_config = pydantic.ConfigDict(allow_inf_nan=False, protected_namespaces=())


class Options(Loose):
    """An option that is not known here is refused if it is switched on. Newer clients send theirs switched off."""

    model_config = pydantic.ConfigDict(extra="allow")
    type: str | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_unknown(cls, given: Any) -> Any:
        for name, value in given.items() if isinstance(given, dict) else ():
            if value and name not in cls.model_fields:
                raise ValueError(f"{name!r:.80} is not supported; {_INSTEAD.get(name, 'leave it out')}")
        return given


Message = TypeVar("Message", bound=Loose)


def parse(kind: type[Message], given: bytes | dict[str, Any]) -> Message:
    try:
        return kind.model_validate_json(given) if isinstance(given, bytes) else kind.model_validate(given)
    except pydantic.ValidationError as error:
        first = error.errors(include_url=False, include_input=False, include_context=False)[0]
        where = ".".join(map(str, first["loc"]))[:200] or "the request"
        raise Refusal(f"{where}: {first['msg'].removeprefix('Value error, ')}") from None


class CreateSession(Loose):
    user_metadata: Metadata


class OfSession(Loose):
    session_id: Id


class OfModel(Loose):
    model_id: Id


class OfRequest(Loose):
    request_id: Id


class OfPath(Loose):
    tinker_path: Id


class InSequence(OfModel):
    """Read before the rest of a request, so that one with a mistake still takes its place in the order."""

    seq_id: Annotated[Index, Field(ge=1)]
    path: Any = None


class OptimizerConfig(Options):
    @pydantic.model_validator(mode="before")
    @classmethod
    def _only_adamw(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("type", "adamw") != "adamw":
            raise ValueError(f"the optimizer {given['type']!r:.80} is not supported; use AdamOptimizerConfig")
        return given


class LoraConfig(Options):
    rank: Index
    seed: Seed | None = None
    train_attn: bool = True
    train_mlp: bool = True
    train_unembed: bool = True


class NewModel(Options, OfSession):
    model_seq_id: Index
    base_model: Id | None = None
    user_metadata: Metadata
    optimizer_config: OptimizerConfig | None = None


class CreateModel(NewModel):
    base_model: Id
    lora_config: LoraConfig = LoraConfig(rank=0)


class LoadWeights(NewModel):
    path: Id
    optimizer: bool


class AdamParams(Options):
    learning_rate: Annotated[Number, IN_FLOAT32] = 1e-4
    beta1: Beta = 0.9
    beta2: Beta = 0.95
    eps: Annotated[Number, IN_FLOAT32, Field(ge=1e-30)] = 1e-12  # With 0, a gradient of 0 would give NaN.
    weight_decay: Annotated[Number, IN_FLOAT32] = 0.0
    grad_clip_norm: float = 0.0


class OptimStep(Options, InSequence):
    adam_params: AdamParams


class Save(Options, InSequence):
    path: Id | None = None
    ttl_seconds: Ttl | None = None
    user_metadata: Metadata


class SaveWeights(Save):
    overwrite: bool = False


class SaveForSampler(Save):
    sampling_session_seq_id: Index | None = None
    kind: Literal["snapshot", "inflight"] = "snapshot"


class SetTtl(Loose):
    ttl_seconds: Ttl | None


class Page(Loose):
    limit: Annotated[int, Field(gt=0, le=10_000)] = 100
    offset: Annotated[int, Field(ge=0, lt=2**31)] = 0


class CreateSampler(Options, OfSession):
    sampling_session_seq_id: Index
    base_model: Id | None = None
    model_path: Id | None = None


class Chunk(Options):
    tokens: Annotated[list[Token], Field(fail_fast=True)] | None = None
    data: pydantic.Base64Bytes | None = None
    format: str | None = None
    expected_tokens: Token | None = None

    @pydantic.model_validator(mode="after")
    def _tokens_or_image(self) -> Self:
        if (self.tokens is None) == (self.data is None):
            raise ValueError(OTHER_CHUNKS)
        return self


class ModelInput(Options):
    chunks: Annotated[list[Chunk], Field(fail_fast=True)]


class Draws(Options):
    """What Tinker's requests and chat requests both say about sampling."""

    max_tokens: Annotated[Token, Field(gt=0)] | None = None
    seed: Seed | None = None
    temperature: float = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**24)] = -1
    top_p: float = 1.0


class SamplingParams(Draws):
    stop: StopString | Annotated[list[StopString] | list[Token], Field(max_length=1024)] | None = None


class Sample(Options):
    sampling_session_id: Id
    seq_id: Index
    num_samples: Annotated[int, Field(gt=0, le=MAX_SAMPLES)] = 1
    prompt: ModelInput
    sampling_params: SamplingParams
    prompt_logprobs: bool | None = None
    prompt_logprobs_last_n: Annotated[Token, Field(gt=0)] | None = None
    topk_prompt_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP)] = 0
    topk_sample_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP)] = 0
