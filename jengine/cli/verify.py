"""`jengine verify`: compare the configured layout with the plainest one that fits."""

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jengine.cli.verdict import Comparisons, Verdict, compare, judge, judge_second_run
from jengine.data.batch_sampler import BatchSampler
from jengine.datum import Datum
from jengine.engine.engine import Engine
from jengine.errors import ConfigError, require_positive
from jengine.model import Model
from jengine.parallel.group import Group, to_host
from jengine.parallel.mesh import batch_shards, describe, make_mesh
from jengine.planning.run import Run
from jengine.planning.search import fitting_settings, plainest
from jengine.recipes.config.model import ModelConfig
from jengine.recipes.config.schema import Config
from jengine.recipes.objectives import datums_of
from jengine.recipes.open_model import open_model
from jengine.recipes.setup import build_engine, join_mesh, load_inputs
from jengine.recipes.watchdog import Watchdog
from jengine.step.platform import memory_limit

logger = logging.getLogger(__name__)
# A call keeps one device of the reference busy for each sample, and float32 is about ten times slower on a GPU.
_FLOAT32_CALLS = 8


class _Found(NamedTuple):
    layout: str
    tokens: int  # Of a micro-batch.
    loss: float
    logprobs: dict[int, list[np.ndarray]]  # Of each copy of the samples that this process passed.
    gradients: dict[str, jax.Array | np.ndarray]


def verify(config: Config, *, samples: int | None = None, tolerance: float | None = None) -> Verdict:
    """The reference runs one sample a call. By default there is a sample for each device, and at least 8.

    Rounding hides small faults, so a model in bfloat16 or FP8 also runs on both layouts in float32, if that fits.
    A `tolerance` asks for the model's own precision alone.
    """
    for setting, value in (("--samples", samples), ("--tolerance", tolerance)):
        if value is not None:
            require_positive(setting, value)
    mesh = join_mesh(config)
    group = Group.of(mesh)
    model, _, loader = group.together(lambda: load_inputs(config, mesh))
    model = group.together(lambda: _comparable(model, config.model))
    chosen = _choose(datums_of(loader.checked), samples or max(8, mesh.size), config.train.seed)
    sides = 2 if loader.pairs else 1
    datums = group.together(lambda: [loader.complete(n // sides)[n % sides] for n in chosen])
    with Watchdog(group, config.train.hang_minutes) as watchdog:
        watchdog.move_on("loading the weights", patient=True)
        return _verdict(_Trial(config, mesh, group, datums, watchdog), model, tolerance)


def _verdict(trial: "_Trial", model: Model, tolerance: float | None) -> Verdict:
    config, mesh, datums = trial.config, trial.mesh, trial.datums
    precision = "fp8" if model.architecture.tuning.unrounded else model.dtype.name
    if (reference := trial.plainest(model, held_on=mesh.shape)) is None:
        raise ConfigError(
            f"verify: a sample of {trial.longest} tokens fits no layout beside the first gradient; "
            "lower data.max_length, or use more devices"
        )

    found = trial.on_mesh(build_engine(config, model, mesh, None))
    expected = trial.on_reference(reference, calls=len(datums))
    layouts, differences, tokens = (found.layout, expected.layout), trial.compare(found, expected), found.tokens
    del found  # Its gradients make room for those in float32.
    if precision == "float32" or tolerance or not (plan := trial.in_float32(tokens, held_on=reference.sizes)):
        return Verdict(len(datums), layouts, [judge(precision, differences, tolerance=tolerance)])

    logger.info("running both layouts again in float32, on the portable kernels")
    settings, reference = plan
    exact = trial.on_reference(reference, calls=_FLOAT32_CALLS)
    first = judge(precision, differences, rounding=trial.compare(expected, exact))
    del expected
    found, sizes = trial.on_mesh(build_engine(settings, reference.model, mesh, None)), model.architecture.sizes
    has_ties = bool(sizes.experts_per_token) or any(spec.indexer for spec in sizes.attention)
    return Verdict(len(datums), layouts, [first, judge_second_run(trial.compare(found, exact), has_ties=has_ties)])


@dataclasses.dataclass(frozen=True)
class _Trial:
    """Runs the samples. Every process calls each method."""

    config: Config
    mesh: Mesh
    group: Group
    datums: list[Datum]
    watchdog: Watchdog

    @property
    def longest(self) -> int:
        return max(map(_length, self.datums))

    @property
    def _own(self) -> list[int]:
        return self.group.share_of(list(range(len(self.datums))))

    @property
    def _holds_on_host(self) -> bool:
        """A host with room for the optimizer has room for gradients. Otherwise a large model's would not fit it."""
        return self.group.alone and "optimizer" in self.config.train.offload

    def _room(self, model: Model, held_on: Mapping[str, int]) -> float:
        """The bytes that a device has left beside the gradient of an earlier run, whose mesh had these sizes."""
        limit = min(self.group.gather(lambda: memory_limit(self.mesh) or math.inf))
        trained = sum(math.prod(spec.shape) for spec in model.architecture.tensors.values() if spec.trainable)
        return 0.9 * limit - (0 if self._holds_on_host else 4 * trained / math.prod(held_on.values()))

    def plainest(self, model: Model, held_on: Mapping[str, int]) -> Run | None:
        length, offload = self.longest + -self.longest % 256, frozenset(self.config.train.offload)
        return plainest(model, length, self.mesh.size, self._room(model, held_on), offload)

    def in_float32(self, tokens: int, held_on: Mapping[str, int]) -> tuple[Config, Run] | None:
        """The settings with which the model fits the mesh in float32, and its reference."""
        section = self.config.model.without_fp8_and_te().model_copy(update={"dtype": "float32"})
        model = self.group.together(lambda: _comparable(open_model(section, pretrained=section.pretrained), section))
        train = self.config.train
        settings = tokens, train.recompute, train.pipeline_chunks, train.context_strategy
        run = Run(model, self.mesh.shape, len(self.datums), self.longest, *settings, offload=frozenset(train.offload))
        reference = self.plainest(model, held_on)
        if not reference or not (fitting := fitting_settings(run, self._room(model, reference.sizes), moments=0)):
            logger.warning(
                "float32 does not fit, so only large faults will show; for a sharp check of the mesh, lower "
                "data.max_length, or set model.pretrained=false and fewer layers in model.overrides"
            )
            return None
        changes = {name: getattr(fitting, name) for name in ("microbatch_tokens", "recompute", "offload")}
        return self.config.model_copy(update={"train": train.model_copy(update=changes)}), reference

    def on_mesh(self, engine: Engine) -> _Found:
        """Copies of the samples nearly fill several micro-batches, and leave the normalised gradient as it is.

        A few short samples would lie on the first context or tensor shard alone, and hide a fault on the others.
        """
        tokens = engine.collate([self.datums[n] for n in self._own]).tokens.datum.shape[-1]
        room = batch_shards(self.mesh) * max(2, self.mesh.shape["pipeline"]) * tokens
        copies = max(1, int(0.95 * room / sum(map(_length, self.datums))))
        return self._run(engine, [self._own * copies], as_in_training=True)

    def on_reference(self, run: Run, calls: int) -> _Found:
        mesh = make_mesh(**run.sizes, devices=None if run.sizes else self.mesh.local_devices[:1])
        engine = Engine(
            run.model, mesh=mesh, microbatch_tokens=run.microbatch_tokens, recompute=run.recompute, offload=run.offload
        )
        own = range(len(self.datums)) if Group.of(mesh).alone else self._own
        calls = min(calls, len(self.datums))
        return self._run(engine, [[n for n in own if n % calls == call] for call in range(calls)])

    def _run(self, engine: Engine, calls: list[list[int]], *, as_in_training: bool = False) -> _Found:
        state, loss_sum, weight_sum = engine.init(self.config.train.seed), 0.0, 0.0
        logprobs: dict[int, list[np.ndarray]] = {}
        for indices in calls:
            self.watchdog.move_on(f"verifying {describe(engine.mesh.shape)}", patient=True)
            batch = engine.collate([self.datums[index] for index in indices])
            state, result = engine.forward_backward(state, batch, outputs=not as_in_training)
            outputs = (engine.forward(state, batch) if as_in_training else result).outputs
            for index, output in zip(indices, outputs, strict=True):
                logprobs.setdefault(index, []).append(output["logprobs"])
            loss_sum, weight_sum = loss_sum + float(result.loss_sum), weight_sum + float(result.weight_sum)
        state = dataclasses.replace(state, params={}, compute={})  # The weights make room for the gradients.
        gradients = {
            name: to_host(x) if self._holds_on_host else x for name, x in engine.codec.gradients(state).items()
        }
        tokens = batch.tokens.datum.shape[-1]
        return _Found(describe(engine.mesh.shape), tokens, loss_sum / weight_sum, logprobs, gradients)

    def compare(self, found: _Found, expected: _Found) -> Comparisons:
        own = {
            "loss": [compare("", np.array(found.loss), np.array(expected.loss))],
            "outputs": [
                compare(f"sample {n + 1}", np.stack(found.logprobs[n]), np.stack(expected.logprobs[n]))
                for n in self._own
            ],
            "gradients": [
                compare(name, _on_host(found.gradients[name]), _on_host(expected.gradients[name]))
                for name in sorted(expected.gradients)
            ],
        }
        # Each process may have run the reference on a device of its own, and all must give one verdict.
        everyones = self.group.gather(lambda: own)
        return {kind: [x for theirs in everyones for x in theirs[kind]] for kind in own}


def _on_host(x: jax.Array | np.ndarray) -> np.ndarray:
    return x if isinstance(x, np.ndarray) else to_host(x)


def _comparable(model: Model, section: ModelConfig) -> Model:
    if model.config.get("text_config", model.config).get("router_loss_scope") == "microbatch":
        logger.warning("verifying with router_loss_scope=datum, as pooled losses depend on the layout")
        change: dict[str, Any] = {"router_loss_scope": "datum"}
        if "text_config" in model.config:
            change = {"text_config": section.overrides.get("text_config", {}) | change}
        section = section.model_copy(update={"overrides": section.overrides | change})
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
