"""Two optimizer steps with each feature on this machine's device, against the same steps in float32 on the CPU."""

import dataclasses
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from jengine.datum import Datum
from jengine.doctor import models
from jengine.doctor.cases import Figures
from jengine.engine.engine import Engine
from jengine.engine.state import TrainState
from jengine.errors import require
from jengine.io.checkpoint import load_checkpoint, save_checkpoint
from jengine.kernels import fp8
from jengine.losses import LossFn, cross_entropy, importance_sampling
from jengine.parallel.mesh import make_mesh
from jengine.sampling.completion import Completion
from jengine.sampling.sample import sample
from jengine.step.platform import GPU_SIZES
from jengine.testing import assert_matches, rms_error
from jengine.transforms.lora import Lora

Arrays = Mapping[Any, np.ndarray]
_CHANGE = "the weights' change"


@dataclasses.dataclass(frozen=True)
class Feature:
    config: Mapping[str, Any]
    model: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # For `load_model`.
    engine: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    tolerance: float = 0.1
    samples: bool = False  # Whether it trains on its own samples.
    resumes: bool = False  # Whether its second step starts from a checkpoint.
    every_device: bool = False
    copies: int = 1  # Of the Datums in a step.
    tensor: int = 1  # The size of that axis.
    means: Mapping[str, float] = dataclasses.field(default_factory=dict)  # Added to the weights of these names.

    def build(self, folder: Path, devices: Sequence[Any]) -> Engine:
        model = models.random_model(folder, self.config, self.means, **{"dtype": "bfloat16", **self.model})
        # With a large epsilon an update follows the gradient's size. Its sign alone would magnify rounding.
        # The rate is so large that the second step's gradient differs from the first's by more than any tolerance.
        optimizer = optax.adamw(2e-3 if model.lora is None else 2e-2, eps=1e-2)
        mesh = make_mesh(tensor=self.tensor, devices=devices if self.every_device else devices[: self.tensor])
        return Engine(model, optimizer, mesh=mesh, **{"microbatch_tokens": 1024, **self.engine})

    @property
    def reference(self) -> "Feature":
        same = {key: self.model.get(key) for key in ("lora", "quantize")}
        return Feature(self.config, {"dtype": "float32", **same}, means=self.means)


FEATURES = {
    "dense": Feature(models.DENSE),
    "dense-cudnn": Feature(models.DENSE, engine={"recompute": "full"}),
    "dense-unpacked": Feature(models.DENSE, engine={"packing": False, "recompute": "none"}),
    "fsdp": Feature(models.DENSE, every_device=True),
    "tensor": Feature(models.DENSE, tensor=2),
    "resume": Feature(models.DENSE, engine={"recompute": "none"}, resumes=True),
    "offload": Feature(
        models.DENSE, engine={"recompute": "full", "offload": ("optimizer", "activations")}, resumes=True
    ),
    # A small call would take a quarter of a size that divides by 4.
    "tiles": Feature(models.MOE, engine={"recompute": "full", "microbatch_tokens": 2 * GPU_SIZES.tile + 2}),
    "short-tail": Feature(models.DENSE, engine={"microbatch_tokens": GPU_SIZES.tail_from}, copies=6),
    "window": Feature(models.WINDOWED, engine={"recompute": "full"}),
    "moe": Feature(models.MOE),
    "moe-batched": Feature(models.MOE),
    "hybrid": Feature(models.HYBRID),
    "sinks": Feature(models.SINKS),
    "sinks-cudnn": Feature(models.SINKS),
    "sandwich": Feature(models.SANDWICH),
    "mamba": Feature(models.MAMBA),
    "streams": Feature(models.STREAMS, means=models.STREAM_MEANS),
    "latent-attention": Feature(models.LATENT),
    "prediction": Feature(models.PREDICTION),
    "fused-projections": Feature(models.FUSED),
    "float32": Feature(models.LATENT, {"dtype": "float32"}, tolerance=1e-4),
    "lora": Feature(models.DENSE, {"lora": Lora()}),
    "lora-experts": Feature(models.MOE, {"lora": Lora(experts=True)}),
    "qlora": Feature(models.DENSE, {"lora": Lora(), "quantize": "nf4"}),
    "qlora-experts": Feature(models.MXFP4, {"lora": Lora(experts=True), "quantize": "stored"}),
    "fp8": Feature(models.DENSE, {"fp8": "delayed"}, tolerance=0.3),
    "fp8-experts": Feature(models.MOE, {"fp8": "delayed", "fp8_experts": True}, tolerance=0.3),
    "fp8-current": Feature(models.DENSE, {"fp8": "current"}, tolerance=0.3),
    "te-fp8": Feature(models.DENSE, {"fp8": "delayed", "kernels": "te"}, tolerance=0.3),
    "vision": Feature(models.VISION),
    "vision-cudnn": Feature(models.VISION),
    "sampling": Feature(models.SPARSE_MOE, samples=True),
}


def check(name: str) -> Figures:
    feature = FEATURES[name]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        engine = feature.build(folder, jax.local_devices())
        if verdicts := engine.runtime.kernels.verdicts:
            require(not verdicts.failed, f"it would run without {', '.join(map(str, sorted(verdicts.failed)))}")
        found, batches = _own_steps(feature, engine, folder)
        expected = _reference_steps(feature, folder, batches)
    errors = {what: rms_error(found[what], x) for what, x in expected.items()}
    for what, error in errors.items():
        require(error <= feature.tolerance, f"{what}: the rms difference from float32 is {error:.2g}")
        # Single entries are far off in FP8 by design, and in a weight near 1 by float32's spacing there.
        if "fp8" not in feature.model and what != _CHANGE:
            assert_matches(_named(what, found[what]), _named(what, expected[what]), feature.tolerance)
    if "fp8" in feature.model and fp8.has_hardware(jax.local_devices()[0]):
        check_fp8_calls(engine, engine.compile_step(engine.collate(batches[0])).as_text() or "")
    return {"difference": max(errors.values())}


def _named(what: str, arrays: Arrays) -> Arrays:
    return {f"{what}: {name}": x for name, x in arrays.items()}


def check_fp8_calls(engine: Engine, text: str) -> None:
    """XLA may run an FP8 product in bfloat16 without a word. `text` is the compiled step."""
    call = "te_gemm" if engine.model.kernels == "te" else "__cublas$lt$matmul$f8"
    found = text.count(f'custom_call_target="{call}')
    linears = 4 if engine.model.architecture.expert_counts else 7  # Experts have a kernel of their own.
    expected = 3 * linears * len(engine.model.architecture.layers)
    require(found == expected, f"{found} of the layers' {expected} products run in FP8")


class _Steps:
    """An engine's steps, and what they gave."""

    def __init__(self, engine: Engine, feature: Feature) -> None:
        self.engine, self.state = engine, engine.init()
        self._loss: LossFn = importance_sampling if feature.samples else cross_entropy
        self._start, self._seen, self._count = engine.weights(self.state), dict[str, Arrays](), 0

    def step(self, datums: Sequence[Datum]) -> Mapping[str, Any]:
        """Returns the loss's statistics."""
        self._count += 1
        self.state, result = self.engine.forward_backward(self.state, datums, self._loss)
        logprobs = {f"Datum {index}": output["logprobs"] for index, output in enumerate(result.outputs)}
        self._seen[f"step {self._count}'s log-probabilities"] = logprobs
        self._seen[f"step {self._count}'s gradients"] = self.engine.gradients(self.state)
        self.state, update = self.engine.optim_step(self.state)
        require(not update.skipped, f"step {self._count} was skipped, with reason {update.skip_reason}")
        return result.statistics

    def seen(self) -> dict[str, Arrays]:
        weights = self.engine.weights(self.state)
        return self._seen | {_CHANGE: {name: x - self._start[name] for name, x in weights.items()}}


def _own_steps(feature: Feature, engine: Engine, folder: Path) -> tuple[dict[str, Arrays], list[list[Datum]]]:
    """What the steps gave, and the Datums of each."""
    steps, batches = _Steps(engine, feature), []
    for number in range(2):
        if feature.resumes and number:
            steps.state = _saved_and_loaded(engine, steps.state, folder / "checkpoint")
        datums = _rollouts(engine, steps.state) if feature.samples else models.random_datums(engine.model)
        batches.append(datums * feature.copies)
        statistics = steps.step(batches[-1])
        if feature.samples:
            low, high = float(statistics["ratio_min"]), float(statistics["ratio_max"])
            require(0.95 <= low <= high <= 1.05, f"samples are rescored with ratios from {low:.3f} to {high:.3f}")
    return steps.seen(), batches


def _reference_steps(feature: Feature, folder: Path, batches: Sequence[Sequence[Datum]]) -> dict[str, Arrays]:
    cpu = jax.local_devices(backend="cpu")[0]
    with jax.default_device(cpu):
        steps = _Steps(feature.reference.build(folder, [cpu]), feature)
        for datums in batches:
            steps.step(datums)
        return steps.seen()


def _saved_and_loaded(engine: Engine, state: TrainState, folder: Path) -> TrainState:
    save_checkpoint(folder, engine, state)
    loaded = load_checkpoint(folder, engine)
    before, after = (jax.tree.leaves(jax.device_get((x.step, x.params, x.opt_state))) for x in (state, loaded))
    require(all(map(np.array_equal, before, after)), "the loaded state differs from the saved one")
    return loaded


def _rollouts(engine: Engine, state: TrainState) -> list[Datum]:
    """They carry their routes, so that the reference takes the same experts."""
    prompts = [[1, 2, 3] * count for count in range(1, 17)]
    return [_as_datum(one) for one in sample(engine, state, prompts, max_tokens=40, top_p=0.9, stop_tokens=[])]


def _as_datum(completion: Completion) -> Datum:
    ids = completion.model_inputs["input_ids"]
    before = len(ids) - len(completion.tokens), 0
    inputs = {
        "target_tokens": [*ids[1:], completion.tokens[-1]],
        "weights": np.pad(np.ones(len(completion.tokens)), before),
        "logprobs": np.pad(completion.logprobs, before),
        "advantages": 1.0,
    }
    return Datum(completion.model_inputs, inputs)
