"""The benchmark's workloads: a model's shape and the samples of one optimizer step."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jengine.datum import Datum
from jengine.engine.stage import Recompute
from jengine.lora import Lora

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


@dataclasses.dataclass(frozen=True)
class Workload:
    config: dict[str, Any]
    microbatch_tokens: int
    lengths: Callable[[np.random.Generator], np.ndarray]
    unweighted_share: float = 0.0
    recompute: Recompute = "none"
    lora: Lora | None = None
    fp8: str | None = None

    def datums(self, lengths: np.ndarray, vocab_size: int, rng: np.random.Generator) -> list[Datum]:
        return [
            Datum.from_tokens(rng.integers(vocab_size, size=n + 1), np.arange(n) >= int(n * self.unweighted_share))
            for n in lengths
        ]


WORKLOADS = {
    "dense": Workload(QWEN3_1_7B, 16384, lambda _: np.full(16, 4096)),
    "dense-fp8": Workload(QWEN3_1_7B, 16384, lambda _: np.full(16, 4096), fp8="delayed"),
    "chat": Workload(QWEN3_1_7B, 8192, lambda rng: np.clip(rng.lognormal(6.3, 1, 80), 16, 4096).astype(int), 0.5),
    "moe": Workload(QWEN3_30B_A3B | {"num_hidden_layers": 4}, 16384, lambda _: np.full(16, 4096)),
    "lora": Workload(QWEN3_8B, 8192, lambda _: np.full(8, 4096), lora=Lora(rank=16, alpha=32)),
    "short": Workload(QWEN3_1_7B, 8192, lambda _: np.full(1024, 64), 0.5),
    "long": Workload(QWEN3_1_7B, 131072, lambda _: np.full(1, 131072), recompute="full"),
}
