"""`jengine verify`: compare the configured layout with the plainest one that fits."""

import dataclasses
import logging
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jengine.cli.terminal import plain
from jengine.data.batch_sampler import BatchSampler
from jengine.datum import Datum
from jengine.engine.engine import Engine
from jengine.errors import ConfigError, require_positive
from jengine.model import Model
from jengine.parallel.group import Group, to_host
from jengine.parallel.mesh import describe, make_mesh
from jengine.planning.search import plainest
from jengine.recipes.config.schema import Config
from jengine.recipes.objectives import datums_of
from jengine.recipes.open_model import open_model
from jengine.recipes.setup import build_engine, join_mesh, load_inputs
from jengine.step.platform import memory_limit

logger = logging.getLogger(__name__)
# The measure that is judged, and its limit. In bfloat16, rounding alone moves single entries of a real model's
# gradient by a third of the largest. FP8 rounds far more coarsely.
_LIMITS = {"float32": ("largest", 1e-4), "bfloat16": ("rms", 0.25), "fp8": ("rms", 0.5)}


class Difference(NamedTuple):
    size: float
    where: str


@dataclasses.dataclass(frozen=True)
class Verdict:
    samples: int
    layouts: tuple[str, str]  # The configured one, and the reference.
    differences: dict[str, dict[str, Difference]]  # Of the loss, outputs and gradients, by each measure.
    measure: str
    tolerance: float

    @property
    def passed(self) -> bool:
        return all(found[self.measure].size <= self.tolerance for found in self.differences.values())


class _Found(NamedTuple):
    loss: float
    logprobs: dict[int, np.ndarray]  # Of the samples that this process passed.
    gradients: dict[str, jax.Array]  # They stay on the devices, as a large model's would not fit a host.


def verify(config: Config, *, samples: int | None = None, tolerance: float | None = None) -> Verdict:
    """The reference runs one sample a call. By default there is a sample for each device, and at least 8."""
    for setting, value in (("--samples", samples), ("--tolerance", tolerance)):
        if value is not None:
            require_positive(setting, value)
    mesh = join_mesh(config)
    group = Group.of(mesh)
    model, _, loader = group.together(lambda: load_inputs(config, mesh))
    model = group.together(lambda: _comparable(model, config))
    chosen = _choose(datums_of(loader.checked), samples or max(8, mesh.size), config.train.seed)
    sides = 2 if loader.pairs else 1
    datums = group.together(lambda: [loader.complete(n // sides)[n % sides] for n in chosen])
    own = group.share_of(list(range(len(datums))))
    engine = build_engine(config, model, mesh, None)
    reference = _reference_engine(model, mesh, group, max(map(_length, datums)), frozenset(config.train.offload))

    found = _run(engine, datums, [own], config.train.seed, as_in_training=True)
    alone = Group.of(reference.mesh).alone
    expected = _run(
        reference, datums, [[n] if alone or n in own else [] for n in range(len(datums))], config.train.seed
    )

    outputs = group.gather(lambda: [_compare(f"sample {n + 1}", found.logprobs[n], expected.logprobs[n]) for n in own])
    gradients = [_compare(name, to_host(found.gradients[name]), to_host(x)) for name, x in expected.gradients.items()]
    # Each process may have run the reference on a device of its own, and all must give one verdict.
    others = group.gather(lambda: [[_compare("", np.array(found.loss), np.array(expected.loss))], gradients])
    differences = {
        "loss": _worst(x for losses, _ in others for x in losses),
        "outputs": _worst(x for own_outputs in outputs for x in own_outputs),
        "gradients": _worst(x for _, own_gradients in others for x in own_gradients),
    }
    layouts = describe(mesh.shape), describe(reference.mesh.shape)
    measure, limit = _LIMITS["fp8" if model.architecture.tuning.unrounded else model.dtype.name]
    return Verdict(len(datums), layouts, differences, measure, tolerance or limit)


def _comparable(model: Model, config: Config) -> Model:
    if model.config.get("text_config", model.config).get("router_loss_scope") == "microbatch":
        logger.warning("verifying with router_loss_scope=datum, as pooled losses depend on the layout")
        change: dict[str, Any] = {"router_loss_scope": "datum"}
        if "text_config" in model.config:
            change = {"text_config": config.model.overrides.get("text_config", {}) | change}
        section = config.model.model_copy(update={"overrides": config.model.overrides | change})
        model = open_model(section, pretrained=section.pretrained)
    # A new adapter's B is 0, which would hide any fault in the gradient of A.
    rng, tensors = np.random.default_rng(0), model.architecture.tensors
    started = {
        b: rng.normal(0, 0.01, tensors[b].shape).astype(np.float32)
        for _, b in model.architecture.tuning.adapters.values()
    }
    return dataclasses.replace(model, preset=started | dict(model.preset))


def _length(datum: Datum) -> int:
    return len(datum.model_inputs["input_ids"])


def _choose(datums: Sequence[Datum], count: int, seed: int) -> list[int]:
    """The longest, which is the likeliest to span shards, and then the first that training would see."""
    longest = max(range(len(datums)), key=lambda index: _length(datums[index]))
    return list(dict.fromkeys([longest, *BatchSampler([len(datums)], count, seed).batch(1)]))[:count]


def _reference_engine(model: Model, mesh: Mesh, group: Group, longest: int, offload: frozenset[str]) -> Engine:
    own_limit = memory_limit(mesh) or math.inf
    # The configured layout's gradients are still held.
    held = 4 * sum(math.prod(spec.shape) for spec in model.architecture.tensors.values() if spec.trainable) / mesh.size
    run = plainest(
        model, longest + -longest % 256, mesh.size, 0.9 * min(group.gather(lambda: own_limit)) - held, offload
    )
    if run is None:
        raise ConfigError(
            f"verify: a sample of {longest} tokens fits no layout beside the {held / 2**30:.1f} GiB of "
            "the first gradient; lower data.max_length, or use more devices"
        )
    plain_mesh = make_mesh(**run.sizes, devices=None if run.sizes else mesh.local_devices[:1])
    return Engine(
        model, mesh=plain_mesh, microbatch_tokens=run.microbatch_tokens, recompute=run.recompute, offload=run.offload
    )


def _run(
    engine: Engine, datums: Sequence[Datum], calls: list[list[int]], seed: int, *, as_in_training: bool = False
) -> _Found:
    state, loss_sum, weight_sum = engine.init(seed), 0.0, 0.0
    logprobs: dict[int, np.ndarray] = {}
    for indices in calls:
        batch = engine.collate([datums[index] for index in indices])
        state, result = engine.forward_backward(state, batch, outputs=not as_in_training)
        outputs = (engine.forward(state, batch) if as_in_training else result).outputs
        logprobs |= {index: output["logprobs"] for index, output in zip(indices, outputs, strict=True)}
        loss_sum, weight_sum = loss_sum + float(result.loss_sum), weight_sum + float(result.weight_sum)
    state = dataclasses.replace(state, params={}, compute={})  # The weights make room for the gradients.
    return _Found(loss_sum / weight_sum, logprobs, engine.codec.gradients(state))


def _compare(where: str, found: np.ndarray, expected: np.ndarray) -> dict[str, Any]:
    """By each measure, the size of the difference and of the reference."""
    sides = np.abs(found - expected), np.abs(expected)
    rms = [math.sqrt(np.square(x).mean(dtype=np.float64)) for x in sides]
    return {"where": where, "largest": [float(x.max()) for x in sides], "rms": rms}


def _worst(comparisons: Iterable[dict[str, Any]]) -> dict[str, Difference]:
    """Relative to a tensor's own size, or to 1% of the largest of any. What is not finite counts as infinite."""
    comparisons, worst = list(comparisons), {}
    for measure in ("largest", "rms"):
        errors, scales = np.array([comparison[measure] for comparison in comparisons]).T
        with np.errstate(all="ignore"):
            relative = errors / np.maximum(scales, 0.01 * np.nanmax([1e-30, *scales]))
        relative = np.where(np.isnan(relative), np.inf, relative)
        worst[measure] = Difference(float(relative.max()), comparisons[relative.argmax()]["where"])
    return worst


def verdict_text(verdict: Verdict) -> str:
    lines = [f"{verdict.samples} sample(s) on {verdict.layouts[0]}, against one at a time on {verdict.layouts[1]}"]
    lines.append(f"{'Relative difference':<20}{'largest':>9}{'rms':>9}")
    for name, found in verdict.differences.items():
        where = plain(found[verdict.measure].where)
        lines.append(f"  {name:<18}{found['largest'].size:9.1e}{found['rms'].size:9.1e}  {where}".rstrip())
    outcome = "PASSED" if verdict.passed else "FAILED"
    return "\n".join([*lines, f"{outcome}: the limit on the {verdict.measure} difference is {verdict.tolerance:g}"])
