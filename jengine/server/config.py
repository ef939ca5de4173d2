"""The settings of `jengine serve`."""

from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import Field

from jengine.errors import ConfigError
from jengine.recipes.config.fields import Count, Location, Positive, Section
from jengine.recipes.config.load import TEXT_KEYS, validated
from jengine.recipes.config.model import LoraConfig, ModelConfig
from jengine.recipes.config.parse import merge, parse_assignments
from jengine.recipes.config.schema import EngineConfig, MeshConfig
from jengine.sampling.request import MAX_LENGTH
from jengine.transforms.lora import MAX_RANK

_CHOSEN_BY_CLIENTS = {"rank", "targets", "experts"}


class ServeSection(Section):
    name: Annotated[str, Field(min_length=1)] | None = None
    max_length: Annotated[Count, Field(le=MAX_LENGTH)] = 32768
    max_clients: Count = 64
    max_rank: Annotated[Count, Field(le=MAX_RANK)] = 256
    snapshots: Count | None = None
    session_minutes: Positive = 5
    batch_size: Count | None = None
    cache_tokens: Count | None = None
    sampling_memory: Annotated[Positive, Field(lt=1)] = 0.3
    auxiliary_losses: bool = False


class PromptSection(Section):
    """The keys of `data` that bear on images and on the chat route."""

    max_pixels: Count | None = None
    chat_template: Location | None = None
    template_args: dict[str, Any] = Field(default_factory=dict)


class ServerConfig(Section):
    model: ModelConfig
    mesh: MeshConfig = MeshConfig()
    train: EngineConfig = EngineConfig()
    data: PromptSection = PromptSection()
    serve: ServeSection = ServeSection()

    @property
    def lora(self) -> LoraConfig:
        """What all adapters have in common. Tinker's SDK sends no alpha."""
        return self.model.lora or LoraConfig()


def server_config(model: str, assignments: Iterable[str] = ()) -> ServerConfig:
    settings = merge(parse_assignments(assignments, (*TEXT_KEYS, "serve.name")), {"model.name": model})
    config = validated(ServerConfig, settings)
    if given := sorted(config.lora.model_fields_set & _CHOSEN_BY_CLIENTS):
        raise ConfigError(f"model.lora.{given[0]}: each client chooses this, in create_lora_training_client")
    if config.model.adapter is not None:
        raise ConfigError("model.adapter: the server's base has no adapter; export it merged, and serve that folder")
    if config.model.fp8_experts:
        raise ConfigError("model.fp8_experts: the server's adapters share one frozen base, which cannot use it")
    return config
