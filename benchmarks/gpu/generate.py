"""Time transformers' `generate` on the rollouts in a JSON file, and print JSON. It needs PyTorch, and not jengine.

The file has `rollouts`, and a `model` to load or a `config` for random weights. `workloads.write_work` writes it.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import torch
import transformers

Rows = list[tuple[list[int], int]]  # For each sample, its prompt and its length.
# Of a card's free memory, for a batch's keys and values. They grow by copying, which leaves gaps.
_CACHE_SHARE = 0.6


class OwnLength(transformers.StoppingCriteria):
    """Ends each row where a stop token would have."""

    def __init__(self, ends: torch.Tensor) -> None:
        self._ends = ends

    def __call__(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        return input_ids.shape[1] >= self._ends


def load(work: dict[str, Any], device: str) -> Any:
    settings = {"dtype": torch.bfloat16 if device == "cuda" else torch.float32, "attn_implementation": "sdpa"}
    if "model" in work:
        model = transformers.AutoModelForCausalLM.from_pretrained(work["model"], **settings)
    else:
        config = transformers.AutoConfig.for_model(**work["config"])
        with torch.device(device):
            model = transformers.AutoModelForCausalLM.from_config(config, **settings)
    # No stop token, and the whole distribution, as on the other side.
    model.generation_config = transformers.GenerationConfig(do_sample=True, top_k=0, pad_token_id=0)
    return model.to(device).eval()


def generate(model: Any, rows: Rows) -> None:
    prompts, lengths = zip(*rows, strict=True)
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(x)) + x for x in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(x)) + [1] * len(x) for x in prompts], device=model.device)
    stop = transformers.StoppingCriteriaList([OwnLength(width + torch.tensor(lengths, device=model.device))])
    texts = model.generate(ids, attention_mask=mask, max_new_tokens=max(lengths), stopping_criteria=stop).cpu()
    if texts.shape[1] != width + max(lengths):
        raise RuntimeError("the samples do not have the workload's lengths, so the figures are void")


def rate(model: Any, rows: Rows, batch_size: int) -> float:
    """In the order given, because nobody knows a sample's length before it is drawn."""
    generate(model, [(prompt, 2) for prompt, _ in rows[:batch_size]])
    start = time.perf_counter()
    for first in range(0, len(rows), batch_size):
        generate(model, rows[first : first + batch_size])
    return round(sum(length for _, length in rows) / (time.perf_counter() - start), 1)


def largest_batch(model: Any, rows: Rows) -> int:
    size, config = len(rows), model.config
    if model.device.type == "cuda":
        places = max(len(prompt) for prompt, _ in rows) + max(length for _, length in rows)
        of_place = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * model.dtype.itemsize
        while size > 1 and size * places * of_place > _CACHE_SHARE * torch.cuda.mem_get_info()[0]:
            size //= 2
    return size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--batch-sizes", type=int, nargs="+", help="the best counts; by default, the largest that fits")
    args = parser.parse_args()
    work = json.loads(args.work.read_text())
    torch.manual_seed(0)
    model = load(work, args.device)
    rows = [(prompt, length) for prompt, lengths in work["rollouts"] for length in lengths]
    rates = {size: rate(model, rows, size) for size in args.batch_sizes or [largest_batch(model, rows)]}
    peak = round(torch.cuda.max_memory_allocated() / 2**30, 2) if args.device == "cuda" else None
    figures = {"tokens_per_second": max(rates.values()), "by_batch_size": rates, "peak_gib": peak}
    print(json.dumps(figures | {"transformers": transformers.__version__}))


if __name__ == "__main__":
    main()
