"""The cookbook's DPO loop on pairs of your own, against `jengine serve`. See docs/guides/tinker.md.

The cookbook's own command reads only data sets on the Hub. These pairs prefer a bare sum to a wordy one.
"""

import json
import os
import sys
from pathlib import Path

from tinker_cookbook.preference import train_dpo
from tinker_cookbook.preference.dpo_datasets import DPODatasetBuilderFromComparisons
from tinker_cookbook.preference.preference_datasets import ComparisonBuilderFromJsonl
from tinker_cookbook.supervised.types import ChatDatasetBuilderCommonConfig

MODEL, RENDERER, OUTPUT = "HuggingFaceTB/SmolLM2-135M-Instruct", "qwen3_instruct", Path("runs/tinker-dpo")
if "TINKER_BASE_URL" not in os.environ:
    sys.exit("Set TINKER_BASE_URL as `jengine serve` prints it. Without it, the SDK calls the hosted service.")


def pair(a: int, b: int) -> dict:
    comparison = {
        "prompt_conversation": [{"role": "user", "content": f"What is {a} + {b}?"}],
        "completion_A": [{"role": "assistant", "content": f"{a + b}"}],
        "completion_B": [{"role": "assistant", "content": f"The sum of {a} and {b} is {a + b}."}],
    }
    return {"comparison": comparison, "label": "A"}


OUTPUT.mkdir(parents=True, exist_ok=True)
pairs = OUTPUT / "pairs.jsonl"
pairs.write_text("".join(json.dumps(pair(a, b)) + "\n" for a in range(8) for b in range(8)))
data = DPODatasetBuilderFromComparisons(
    common_config=ChatDatasetBuilderCommonConfig(
        model_name_for_tokenizer=MODEL, renderer_name=RENDERER, max_length=512, batch_size=8
    ),
    comparison_builder=ComparisonBuilderFromJsonl(train_path=str(pairs)),
)
train_dpo.main(
    train_dpo.Config(
        log_path=str(OUTPUT),
        model_name=MODEL,
        recipe_name="dpo",
        renderer_name=RENDERER,
        dataset_builder=data,
        learning_rate=1e-4,
    )
)
