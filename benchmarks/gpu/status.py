"""The manual's status table: how far each feature has been checked."""

from collections.abc import Mapping
from typing import NamedTuple

from gpu.record import Record
from jengine.doctor.cases import CASES


class Feature(NamedTuple):
    """`cpu` and `compiled` are what the tests hold. The doctor's `cases` and the `workloads` are its runs on a card."""

    name: str
    cpu: str
    compiled: str
    cases: tuple[str, ...] = ()
    workloads: tuple[str, ...] = ()


def _cases(module: str, needs: str) -> tuple[str, ...]:
    return tuple(name for name, case in CASES.items() if (case.module, case.needs) == (module, needs))


FEATURES = [
    Feature("Dense models", "yes", "H100", ("dense",), ("dense", "chat", "short", "long")),
    Feature("Mixtures of experts", "yes", "H100", ("moe",), ("moe",)),
    Feature("Gated DeltaNet", "yes, the portable kernel", "H100", ("hybrid", "jla-delta-rule"), ("hybrid",)),
    Feature("Latent attention", "yes", "H100", ("latent-attention",)),
    Feature("Sliding windows", "yes", "H100", ("window",)),
    Feature("Attention sinks, and experts with biases", "yes", "H100", ("sinks",)),
    Feature("Gemma's layers, with heads of 256 and 512", "yes", "H100", ("sandwich",)),
    Feature("Mamba-2, and ungated experts", "yes, the portable kernel", "H100", ("mamba", "jla-state-space")),
    Feature("Qwen4's streams, indexer and n-grams", "yes", "H100", ("streams",)),
    Feature("Phi-3's fused projections, and LongRoPE", "yes", "H100", ("fused-projections",)),
    Feature("Multi-token prediction", "yes", "H100", ("prediction",)),
    Feature("Vision", "yes", "H100", ("vision",), ("vlm",)),
    Feature("LoRA", "yes", "H100", ("lora", "lora-experts"), ("lora",)),
    Feature("QLoRA", "yes", "H100, RTX 4090", ("qlora", "qlora-experts")),
    Feature("Offload", "yes, without the saving", "H100, RTX 4090", ("offload",)),
    Feature("MLPs and experts in tiles", "yes", "H100, RTX 4090", ("tiles",), ("long",)),
    Feature("Short micro-batches at a step's end", "yes", "H100", ("short-tail",), ("chat",)),
    Feature("FP8", "emulated", "H100", ("fp8", "fp8-current", "fp8-product"), ("dense-fp8",)),
    Feature("Routed experts in FP8", "emulated", "H100", ("fp8-experts",)),
    Feature("float32", "yes", "H100", ("float32",)),
    Feature("Sampling, policy losses and routing replay", "yes", "H100, the sampler", ("sampling",), ("sample",)),
    Feature("GRPO from `jengine train`", "yes", "no"),
    Feature("Custom losses, preference losses, reward models and distillation", "yes", "no"),
    Feature("`jengine serve`, and adapters that share a base", "yes", "no"),
    Feature("Saving and resuming", "yes", "no", ("resume",)),
    Feature("`jengine train`, with a kill and an export", "yes", "H100, its step", (), ("train",)),
    Feature("Paged attention", "interpreted", "H100, RTX 4090", ("paged-attention",), ("sample",)),
    Feature("Hopper kernels", "interpreted", "H100", _cases("kernels", "hopper"), ("dense", "moe")),
    Feature(
        "cuDNN attention, packed and in buckets",
        "a stand-in",
        "H100, A100, RTX 4090, B200",
        ("cudnn-attention", "cudnn-attention-unpacked", "cudnn-wide-heads", "dense-cudnn", "dense-unpacked"),
    ),
    Feature(
        "Windows and sinks on cuDNN",
        "a stand-in",
        "H100, RTX 4090",
        ("cudnn-window", "cudnn-window-unpacked", "cudnn-sinks", "cudnn-sinks-unpacked", "sinks-cudnn"),
    ),
    Feature("Vision towers on cuDNN", "a stand-in", "H100, A100, RTX 4090, B200", ("cudnn-images", "vision-cudnn")),
    Feature("Latent attention with unpadded values", "a stand-in", "H100, B200", ("cudnn-latent-heads",)),
    Feature("Experts as batched products", "yes", "H100, A100, RTX 4090, B200", ("batched-grouped", "moe-batched")),
    Feature("Portable kernels", "yes", "H100", ("blockwise-attention", "portable-kernels")),
    Feature("Transformer Engine", "a stand-in", "no", ("te-attention", "te-fp8-product", "te-fp8")),
    Feature(
        "The check before first use, and an unset micro-batch", "stand-ins", "H100, the checks", ("card", "first-use")
    ),
    Feature("Collectives, and FSDP", "virtual devices", "8 to 64 H100s", (*_cases("collectives", "devices"), "fsdp")),
    Feature("Pipeline, context and expert parallelism", "virtual devices", "16 to 64 H100s"),
    Feature("Tensor parallelism", "virtual devices", "2 to 64 H100s", ("tensor",)),
    Feature("The padded expert exchange", "virtual devices", "16 H100s, in two nodes"),
    Feature("Short blocks and joined gathers beside NCCL", "short blocks, interpreted", "64 H100s, in eight nodes"),
    Feature("Several processes, and naming one that hangs", "two and three, on one host", "no"),
    Feature("Several hosts, with a kill and a cut link", "three network namespaces", "no"),
    Feature("NFS", "a stand-in", "no"),
    Feature("S3", "SeaweedFS", "no"),
    Feature("Google Cloud Storage", "its URLs; once on a mock", "no"),
    Feature("SLURM, Open MPI and `examples/train.sbatch`", "mock environments; once on a one-node Slurm", "no"),
    Feature("Exports in vLLM", "no", "no"),
]


def rows(records: Mapping[str, Record]) -> list[list[str]]:
    """`records` are by the name of their card."""
    table = [["Feature", "Checked on a CPU", "Compiled for", "Run on a card"]]
    for feature in FEATURES:
        runs = [f"{card.upper()}: {text}" for card, record in records.items() if (text := _runs(feature, record))]
        table.append([feature.name, feature.cpu, feature.compiled, ". ".join(runs) or "never"])
    return table


def commit(entry: Mapping[str, str | None]) -> str:
    return entry["commit"] or "an uncommitted change"


def _runs(feature: Feature, record: Record) -> str:
    by_outcome: dict[str, list[str]] = {}
    for name in feature.cases:
        entry = record["doctor"].get(name, {"status": "not run"})
        ran = entry["status"] in ("passed", "failed")
        outcome = f"{entry['status']} at {commit(entry)}".replace("failed", "**failed**") if ran else "not run"
        by_outcome.setdefault(outcome, []).append(f"`{name}`")
    for name in feature.workloads:
        if failure := record["failures"].get(f"workloads:{name}"):
            by_outcome.setdefault(f"**failed** at {commit(failure)}", []).append(f"`{name}`")
        elif entry := record["workloads"].get(name):
            whole = name == "train" and "export_loss" in entry
            by_outcome.setdefault(f"{'passed' if whole else 'timed'} at {commit(entry)}", []).append(f"`{name}`")
    unrun = by_outcome.pop("not run", [])
    parts = [f"{', '.join(names)} {outcome}" for outcome, names in by_outcome.items()]
    if parts and unrun:
        parts.append("not checked" if len(unrun) == len(feature.cases) else f"{', '.join(unrun)} not run")
    return "; ".join(parts)
