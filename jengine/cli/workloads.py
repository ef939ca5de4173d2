"""The benchmark's workloads: a model's shape and the samples of one optimizer step."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jengine.batching.media import PIXELS
from jengine.datum import Datum
from jengine.model import Model
from jengine.step.stage import Recompute
from jengine.transforms.lora import Lora

QWEN3_1_7B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
QWEN3_8B = QWEN3_1_7B | {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "tie_word_embeddings": False,
}
QWEN3_30B_A3B = QWEN3_1_7B | {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "router_aux_loss_coef": 0.001,
    "tie_word_embeddings": False,
}
QWEN3_VL_2B: dict[str, Any] = {
    "model_type": "qwen3_vl",
    "text_config": QWEN3_1_7B | {"model_type": "qwen3_vl_text", "rope_theta": 5e6},
    "vision_config": {
        "depth": 24,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_heads": 16,
        "out_hidden_size": 2048,
        "deepstack_visual_indexes": [5, 11, 17],
    },
    "image_token_id": 151655,
    "video_token_id": 151656,
}
QWEN3_5_2B_TEXT = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "rope_theta": 1e7,
    "tie_word_embeddings": True,
}


@dataclasses.dataclass(frozen=True)
class Workload:
    config: dict[str, Any]
    microbatch_tokens: int
    lengths: Callable[[np.random.Generator], np.ndarray]
    unweighted_share: float = 0.0
    recompute: Recompute = "none"
    lora: Lora | None = None
    fp8: str | None = None
    fp8_experts: bool = False

    @property
    def settings(self) -> dict[str, Any]:
        """For `load_model`."""
        own = {"lora": self.lora, "fp8": self.fp8, "fp8_experts": self.fp8_experts}
        return {"dtype": "bfloat16", "pretrained": False, **own}

    def datums(self, lengths: np.ndarray, model: Model, rng: np.random.Generator) -> list[Datum]:
        placeholders = [model.config[key] for key in ("image_token_id", "video_token_id") if key in model.config]
        ids = min([model.architecture.sizes.vocab_size, *placeholders])
        datums = [
            Datum.from_tokens(rng.integers(ids, size=n + 1), np.arange(n) >= int(n * self.unweighted_share))
            for n in lengths
        ]
        return [_with_image(datum, model, rng) for datum in datums]


def _with_image(datum: Datum, model: Model, rng: np.random.Generator) -> Datum:
    """For a model that takes one, a square image over a quarter of the tokens: 512 x 512 pixels of 1,024 tokens."""
    ids = datum.model_inputs["input_ids"].copy()
    media = model.architecture.vision.media
    tokens = math.isqrt(len(ids) // 4) ** 2
    if media is None or not tokens:
        return datum
    ids[1 : 1 + tokens] = model.config["image_token_id"]
    side = math.isqrt(tokens * media.merge)
    pixels = rng.standard_normal((side**2, *media.forms[PIXELS][1]), np.float32)
    return Datum({"input_ids": ids, "pixel_values": pixels, "image_grid_thw": [(1, side, side)]}, datum.loss_fn_inputs)


class Rollout(NamedTuple):
    prompt: list[int]
    lengths: list[int]  # Of its samples.


@dataclasses.dataclass(frozen=True)
class Sampling:
    """Prompts within a fifth of `prompt_length`, and samples whose lengths are lognormal around `median`."""

    prompts: int = 32
    samples: int = 8
    prompt_length: int = 300
    median: int = 400
    sigma: float = 0.7
    longest: int = 2048

    def rollouts(self, vocab_size: int, max_length: int | None = None) -> list[Rollout]:
        """A `max_length` below `longest` shrinks every length in proportion."""
        length_rng, token_rng = np.random.default_rng(0), np.random.default_rng(1)
        share, rollouts = min((max_length or self.longest) / self.longest, 1), []
        for _ in range(self.prompts):
            prompt_length = math.ceil(share * self.prompt_length * length_rng.uniform(0.8, 1.2))
            lengths = length_rng.lognormal(math.log(self.median), self.sigma, self.samples).clip(1, self.longest)
            prompt = token_rng.integers(vocab_size, size=prompt_length).tolist()
            rollouts.append(Rollout(prompt, [math.ceil(share * x) for x in lengths]))
        return rollouts


SAMPLING = Sampling()
WORKLOADS = {
    "dense": Workload(QWEN3_1_7B, 16384, lambda _: np.full(16, 4096)),
    "dense-fp8": Workload(QWEN3_1_7B, 16384, lambda _: np.full(16, 4096), fp8="delayed"),
    "chat": Workload(QWEN3_1_7B, 8192, lambda rng: np.clip(rng.lognormal(6.3, 1, 80), 16, 4096).astype(int), 0.5),
    "moe": Workload(QWEN3_30B_A3B | {"num_hidden_layers": 4}, 16384, lambda _: np.full(16, 4096)),
    "hybrid": Workload(QWEN3_5_2B_TEXT, 8192, lambda _: np.full(16, 4096)),
    "lora": Workload(QWEN3_8B, 8192, lambda _: np.full(8, 4096), lora=Lora(rank=16, alpha=32)),
    "vlm": Workload(QWEN3_VL_2B, 8192, lambda _: np.full(64, 1024), 0.5),
    "short": Workload(QWEN3_1_7B, 8192, lambda _: np.full(1024, 64), 0.5),
    "long": Workload(QWEN3_1_7B, 131072, lambda _: np.full(1, 131072), recompute="full"),
}
