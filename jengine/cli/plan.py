"""`jengine plan`: what a config will need on a number of GPUs, and what would make it fit."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

from jengine.cards import CARDS, GIB, Card
from jengine.errors import ConfigError
from jengine.kernels.attention import BLOCKWISE_GPU, attention_on
from jengine.model import Model
from jengine.parallel.mesh import resolve_sizes
from jengine.planning.memory import host_memory, memory
from jengine.planning.run import Run
from jengine.planning.search import alternatives, fitting_settings, with_fitting_tokens
from jengine.planning.traffic import traffic
from jengine.recipes.config.model import LoraConfig, ModelConfig
from jengine.recipes.config.schema import Config
from jengine.recipes.gpu_setup import MEMORY_SHARE
from jengine.recipes.open_model import open_model
from jengine.step.offload import as_offload

MAX_DEVICES = 2**14
MAX_SAMPLES = 2**16
MAX_GIB = 2**16
_LISTED = 5
# The optimizer's state, in float32 copies of the trained weights. Muon's embedding and head have two moments.
_MOMENTS = {"adamw": 2, "adamw_bf16": 1, "muon": 2}


def plan(config: Config, devices: int | None = None, gpu: str = "h100", gib: float | None = None) -> dict[str, Any]:
    """Reads only the model's config.json, and takes every sample to have `data.max_length` tokens."""
    card, moments = CARDS[gpu], _MOMENTS[config.optimizer.name]
    if devices is None:
        devices = math.prod(max(size, 1) for size in config.mesh.model_dump().values())
    _check(config, devices, gib)
    usable = round(MEMORY_SHARE * (gib or card.memory_gib) * GIB)
    given = _run(config, devices, card)
    run = with_fitting_tokens(given, usable, moments=moments)
    figures = _figures(run, usable, moments)
    meshes = alternatives(given, devices, usable, moments=moments)[:_LISTED]
    return {
        "model": run.model.name,
        "devices": devices,
        "gpu": gpu,
        "gpu_memory_gib": gib,
        "usable_bytes": usable,
        **figures,
        "meshes_that_fit": [_figures(other, usable, moments) for other in meshes],
        "changes_that_fit": [] if figures["fits"] else list(_changes(config, given, usable)),
    }


def _check(config: Config, devices: int, gib: float | None) -> None:
    train = config.train
    for setting, value, most in (
        ("--devices", devices, MAX_DEVICES),
        ("train.batch_size", train.batch_size, MAX_SAMPLES),
    ):
        if not 0 < value <= most:
            raise ConfigError(f"{setting}: plan takes 1 to {most:,}, got {value}")
    if gib is not None and not 0 < gib <= MAX_GIB:
        raise ConfigError(f"--gpu-memory: expected a number of GiB above 0 and up to {MAX_GIB:,}, got {gib:g}")
    if (train.microbatch_tokens or math.inf) < _length(config):
        completion = f" and rl.max_tokens={config.rl.max_tokens}" if config.rl.reward else ""
        raise ConfigError(
            f"a sample of data.max_length={config.data.max_length}{completion} tokens does not fit "
            f"train.microbatch_tokens={train.microbatch_tokens}; raise that, or lower data.max_length"
        )


def _length(config: Config) -> int:
    """A sample's last token is only a target. In RL, the completion takes that token's place after the prompt."""
    return config.data.max_length - 1 + (config.rl.max_tokens - 1 if config.rl.reward else 0)


def _run(config: Config, devices: int, card: Card) -> Run:
    train, sizes = config.train, resolve_sizes(config.mesh.model_dump(), devices)
    model = _model(config.model)
    fast = functools.partial(attention_on, card, packing=train.packing)
    return Run(
        model,
        sizes,
        samples=config.rl.update_size(train.batch_size) if config.rl.reward else train.batch_size,
        length=_length(config),
        microbatch_tokens=train.microbatch_tokens,
        recompute=train.recompute,
        pipeline_chunks=train.pipeline_chunks,
        context_strategy=train.context_strategy,
        kernel_for=fast if model.dtype == "bfloat16" else lambda _: BLOCKWISE_GPU,
        device_kind=card.device_kind,
        offload=as_offload(train.offload, sizes["pipeline"]),
    )


def _model(section: ModelConfig, **changes: Any) -> Model:
    without_gpu = {"dtype": section.dtype or "bfloat16", "kernels": "auto"}
    return open_model(section.model_copy(update=without_gpu | changes), pretrained=False)


def _figures(run: Run, usable: int, moments: float) -> dict[str, Any]:
    parts = memory(run, moments=moments)
    return {
        "mesh": {axis: size for axis, size in run.sizes.items() if size > 1},
        "recompute": run.recompute,
        "offload": sorted(run.offload),
        "pipeline_chunks": run.pipeline_chunks,
        "context_strategy": run.split.strategy if run.layout.mesh.shape["context"] > 1 else None,
        "layers": run.layout.counts,
        "microbatch_tokens": run.tokens,
        "microbatches": run.microbatches,
        "memory_bytes": parts,
        "host_bytes": host_memory(run, moments=moments),
        "fits": sum(parts.values()) <= usable,
        "bubble": round(run.bubble, 4),
        "sent_bytes": traffic(run),
    }


def _changes(config: Config, given: Run, usable: int) -> Iterator[dict[str, Any]]:
    """For each way to train, the cheapest settings that fit on the same mesh. It stops at one that needs no offload."""
    for words, model, moments in _ways_to_train(config, given.model):
        run = fitting_settings(dataclasses.replace(given, model=model), usable, moments=moments)
        if run is None:
            continue
        if run.microbatch_tokens != given.microbatch_tokens:
            words.append(f"train.microbatch_tokens={run.microbatch_tokens}")
        if run.recompute != given.recompute:
            words.append(f"train.recompute={run.recompute}")
        if run.offload != given.offload:
            words.append(f"train.offload=[{','.join(sorted(run.offload))}]")
        yield {"overrides": words, **_figures(run, usable, moments)}
        if run.offload == given.offload:
            return


def _ways_to_train(config: Config, model: Model) -> Iterator[tuple[list[str], Model, float]]:
    """From the closest to what the config asks for. Each comes with its words for the command line, and its moments."""
    moments = _MOMENTS[config.optimizer.name]
    yield [], model, moments
    words, lora = [], {}
    if model.lora is None:
        if config.optimizer.name == "adamw":
            yield ["optimizer.name=adamw_bf16"], model, _MOMENTS["adamw_bf16"]
        words, lora = [f"model.lora.rank={LoraConfig().rank}"], {"lora": LoraConfig(), "fp8_experts": False}
        if config.model.fp8_experts:
            words.append("model.fp8_experts=false")
        with contextlib.suppress(ConfigError):  # Another setting rules it out.
            yield [*words], _model(config.model, **lora), moments
    for form in {None: ("stored", "int8", "nf4"), "nf4": ()}.get(config.model.quantize, ("nf4",)):
        with contextlib.suppress(ConfigError):
            yield [*words, f"model.quantize={form}"], _model(config.model, quantize=form, **lora), moments
