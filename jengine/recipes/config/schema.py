"""The settings of a training run."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from jengine.recipes.config.data import DataConfig
from jengine.recipes.config.fields import IN_FLOAT32, Beta, Count, Folder, Integer, Number, Positive, Section, as_list
from jengine.recipes.config.loss import LossConfig
from jengine.recipes.config.model import ModelConfig
from jengine.recipes.config.rl import RlConfig

MAX_WARMUP_STEPS = 2**31 - 1  # The optimizer counts its steps in int32.
MAX_MICROBATCH_TOKENS = 2**21
MAX_SAMPLES = 64


def _possible_microbatch(tokens: int) -> int:
    """A small batch takes a quarter of the size, and again, for as long as that divides."""
    least = tokens
    while least % 4 == 0:
        least //= 4
    if least > MAX_MICROBATCH_TOKENS:
        raise ValueError(f"expected at most {MAX_MICROBATCH_TOKENS:,} tokens, or a power of two")
    return tokens


class EngineConfig(Section):
    """The keys of `train` that are the Engine's own arguments."""

    microbatch_tokens: Annotated[Count, AfterValidator(_possible_microbatch)] | None = None
    packing: bool = True
    recompute: Literal["none", "selective", "full"] = "selective"
    offload: Annotated[list[Literal["optimizer", "activations"]], BeforeValidator(as_list)] = Field(
        default_factory=list
    )
    pipeline_chunks: Count = 1
    context_strategy: Literal["auto", "all_to_all", "all_gather"] = "auto"


class TrainConfig(EngineConfig):
    steps: Count | None = None
    epochs: Positive | None = None
    batch_size: Count = 8
    seed: Annotated[Integer, Field(ge=0, lt=2**31)] = 0
    eval_every: Count | None = None
    max_skipped_steps: Count | None = 10
    hang_minutes: Positive | None = 30
    hook_minutes: Number = 240
    dpo_beta: Annotated[Positive, IN_FLOAT32] = 0.1


class OptimizerConfig(Section):
    name: Literal["adamw", "adamw_bf16", "muon"] = "adamw"
    learning_rate: Annotated[Number, IN_FLOAT32] = 2e-5
    learning_rate_scales: dict[str, Annotated[Positive, IN_FLOAT32]] = Field(default_factory=dict)
    warmup_steps: Annotated[Integer, Field(ge=0, le=MAX_WARMUP_STEPS)] | None = None
    decay: Literal["cosine", "linear", "constant"] = "cosine"
    final_ratio: Annotated[Number, Field(le=1)] = 0.1
    weight_decay: Annotated[Number, IN_FLOAT32] = 0.0
    beta1: Beta = 0.9
    beta2: Beta = 0.95
    eps: Annotated[Positive, IN_FLOAT32] = 1e-8
    max_grad_norm: Annotated[Positive, IN_FLOAT32] | None = 1.0
    skip_grad_norm: Positive | None = None


class MeshConfig(Section):
    data: Integer = -1
    replica: Integer = 1
    pipeline: Integer = 1
    context: Integer = 1
    expert: Integer = 1
    tensor: Integer = 1


class CheckpointConfig(Section):
    every: Count | None = None
    minutes: Positive | None = 30
    keep: Count | None = 3
    keep_best: bool = False
    weights_from: Folder | None = None


class LogConfig(Section):
    tensorboard: bool = False
    wandb: Annotated[str, Field(min_length=1)] | None = None
    profile: Annotated[list[Count], BeforeValidator(as_list)] = Field(default_factory=list)
    samples: Annotated[Integer, Field(ge=0, le=MAX_SAMPLES)] = 0
    peak_tflops: Positive | None = None


class Config(Section):
    model: ModelConfig
    data: DataConfig
    loss: LossConfig = LossConfig()
    train: TrainConfig = TrainConfig()
    rl: RlConfig = RlConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    mesh: MeshConfig = MeshConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    log: LogConfig = LogConfig()
    output_dir: Folder = Path("runs/default")
