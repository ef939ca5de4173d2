"""The settings of a training run."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from jengine.recipes.config.data import DataConfig
from jengine.recipes.config.fields import Beta, Count, Integer, Location, Number, Positive, Section, as_list
from jengine.recipes.config.model import ModelConfig


class TrainConfig(Section):
    steps: Count | None = None
    epochs: Positive | None = None
    batch_size: Count = 8
    seed: Annotated[Integer, Field(ge=0, lt=2**31)] = 0
    eval_every: Count | None = None
    max_skipped_steps: Count | None = 10
    dpo_beta: Positive = 0.1
    microbatch_tokens: Count | None = None
    packing: bool = True
    recompute: Literal["none", "selective", "full"] = "selective"
    pipeline_chunks: Count = 1
    context_strategy: Literal["auto", "all_to_all", "all_gather"] = "auto"


class OptimizerConfig(Section):
    name: Literal["adamw", "muon"] = "adamw"
    learning_rate: Number = 2e-5
    learning_rate_scales: dict[str, Positive] = Field(default_factory=dict)
    warmup_steps: Annotated[Integer, Field(ge=0)] | None = None
    decay: Literal["cosine", "linear", "constant"] = "cosine"
    final_ratio: Annotated[Number, Field(le=1)] = 0.1
    weight_decay: Number = 0.0
    beta1: Beta = 0.9
    beta2: Beta = 0.95
    eps: Positive = 1e-8
    max_grad_norm: Positive | None = 1.0
    skip_grad_norm: Positive | None = None


class MeshConfig(Section):
    data: Integer = -1
    replica: Integer = 1
    pipeline: Integer = 1
    context: Integer = 1
    expert: Integer = 1


class CheckpointConfig(Section):
    every: Count | None = None
    minutes: Positive | None = 30
    keep: Count | None = 3
    keep_best: bool = False
    weights_from: Location | None = None


class LogConfig(Section):
    tensorboard: bool = False
    wandb: Annotated[str, Field(min_length=1)] | None = None
    profile: Annotated[list[Count], BeforeValidator(as_list)] = Field(default_factory=list)
    peak_tflops: Positive | None = None


class Config(Section):
    model: ModelConfig
    data: DataConfig
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    mesh: MeshConfig = MeshConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    log: LogConfig = LogConfig()
    output_dir: Location = Path("runs/default")
