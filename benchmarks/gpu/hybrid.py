"""Time the peer of `hybrid` on the work in a JSON file, and print JSON. It needs PyTorch, and not jengine.

The peer is transformers' model under autocast, with float32 weights, clipping and fused AdamW. On a card it runs on
Liger's and flash-linear-attention's kernels. `workloads.hybrid_command` writes the file.
"""

import argparse
import importlib
import json
import statistics
import time
from pathlib import Path
from typing import Any

import torch
import transformers

_STEPS, _WARMUP_STEPS = 6, 2


def build(config: dict[str, Any], device: str) -> Any:
    if device == "cuda":
        # Without it transformers would quietly take its own slow recurrence.
        importlib.import_module("fla.ops.gated_delta_rule")
        importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_qwen3_5()
    settings = transformers.AutoConfig.for_model(**config, use_cache=False)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.float32).train()


def step(model: Any, optimizer: Any, tokens: torch.Tensor, rows: int) -> float:
    """Returns the gradient's norm, which waits for the device."""
    for microbatch in tokens.split(rows):
        with torch.autocast(model.device.type, torch.bfloat16):
            loss = model(input_ids=microbatch, labels=microbatch).loss
        (loss * len(microbatch) / len(tokens)).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return norm.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--rows", type=int, default=2, help="the samples of a micro-batch")
    args = parser.parse_args()
    work = json.loads(args.work.read_text())
    torch.manual_seed(0)
    model = build(work["config"], args.device)
    optimizer, rates = torch.optim.AdamW(model.parameters(), 1e-5, fused=True), []
    for _ in range(_STEPS):
        start = time.perf_counter()
        tokens = torch.randint(work["config"]["vocab_size"], work["shape"], device=args.device)
        if not step(model, optimizer, tokens, args.rows) < float("inf"):
            raise RuntimeError("the gradient is not finite, so the figures are void")
        rates.append(tokens.numel() / (time.perf_counter() - start))
    peak = round(torch.cuda.max_memory_allocated() / 2**30, 2) if args.device == "cuda" else None
    figures = {"tokens_per_second": round(statistics.median(rates[_WARMUP_STEPS:]), 1), "peak_gib": peak}
    print(json.dumps(figures | {"transformers": transformers.__version__}))


if __name__ == "__main__":
    main()
