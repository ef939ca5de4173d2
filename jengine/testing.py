"""Check that a model family keeps the engine's promise. It runs on a tiny checkpoint, on virtual CPU devices."""

import contextlib
import dataclasses
import functools
import itertools
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jengine.datum import Datum
from jengine.engine.engine import Engine
from jengine.engine.state import TrainState
from jengine.errors import ConfigError, require
from jengine.io.export import export_model
from jengine.io.load import load_model
from jengine.model import Model
from jengine.model.apply import run
from jengine.parallel.expert import expert_sizes
from jengine.parallel.mesh import AXES, describe, make_mesh
from jengine.parallel.tensor import tensor_sizes
from jengine.sampling.request import Request, most_tokens
from jengine.sampling.sampler import Sampler
from jengine.step.stage import POLICIES
from jengine.transforms.lora import Lora

__all__ = ["assert_matches", "check_family"]

_DEVICES = 8
_TENSOR_MESHES = [{"tensor": 2}, {"data": 2, "context": 2, "tensor": 2}]
# Some lie within one block of the attention kernel, and some across several.
_LENGTHS = (1, 5, 150, 70, 33, 13)


def assert_matches(actual: Mapping[Any, Any], expected: Mapping[Any, Any], tolerance: float = 1e-5) -> None:
    """Compare two dicts of arrays by the measure of docs/performance.md.

    Args:
        actual: The arrays to check.
        expected: The reference, with the same keys.
        tolerance: The largest error, as a share of an array's largest entry, or of 1% of the largest of them all.

    Raises:
        AssertionError: Naming the array and its first entry that differs.
    """
    require(actual.keys() == expected.keys(), f"only one side has {sorted(map(str, {*actual} ^ {*expected}))}")
    floor = 0.01 * max(np.abs(x).max() for x in expected.values())
    require(floor > 0, "the expected values are all 0, or not finite")
    for name, x in expected.items():
        require(actual[name].shape == x.shape, f"{name}: expected shape {x.shape}, got {actual[name].shape}")
        errors = np.abs(actual[name] - x) / max(np.abs(x).max(), floor)
        if not (worst := errors.max()) <= tolerance:
            first = np.argwhere(~(errors <= tolerance))[0].tolist()
            raise AssertionError(f"{name} differs by {worst:.2g} of its size, over {tolerance:g}; first at {first}")


def rms_error(actual: Mapping[Any, Any], expected: Mapping[Any, Any]) -> float:
    """The length of the difference, as a share of the reference's, over all tensors."""
    require(actual.keys() == expected.keys(), "the two sides have different tensors")
    errors, sizes = np.sum([(np.square(actual[name] - x).sum(), np.square(x).sum()) for name, x in expected.items()], 0)
    return math.sqrt(errors / sizes)


def check_family(
    folder: str | os.PathLike[str],
    *,
    reference: Callable[[Datum], Any] | None = None,
    datums: Sequence[Datum] | None = None,
    meshes: Sequence[Mapping[str, int]] | None = None,
) -> None:
    """Check a model on every layout against `jengine.apply`, and print each check as it starts.

    Args:
        folder: A tiny checkpoint of the family.
        reference: Gives the log-probabilities of a Datum's targets, from another implementation.
        datums: What to check on. By default, random text.
        meshes: The sizes of each mesh's axes. By default, all of up to 8 devices whose axes are 1 or 2.

    Raises:
        AssertionError: At the first check that fails.
    """
    model = load_model(folder, dtype="float32")
    meshes = _every_mesh(model) if meshes is None else meshes
    if (needed := max((math.prod(mesh.values()) for mesh in meshes), default=1)) > jax.device_count():
        raise ConfigError(
            f"check_family needs {needed} devices, and JAX has {jax.device_count()}; "
            f"set JAX_PLATFORMS=cpu and JAX_NUM_CPU_DEVICES={needed} before Python starts"
        )
    datums = _random_text(model) if datums is None else datums
    tokens = max(len(datum.model_inputs["input_ids"]) for datum in datums)
    alone = _engine(model, {}, tokens)
    start = alone.init()
    weights = alone.weights(start) | {name: start.params[name] for name in model.architecture.derived}
    gradients, logprobs = by_apply(model, weights, datums)

    with _checking("that no token sees a later one"):
        _check_causal(alone, start, tokens)
    if reference is not None:
        with _checking(f"the log-probabilities of {model.config['model_type']} against the reference"):
            assert_matches(logprobs, _by_datum([np.asarray(reference(datum)) for datum in datums]), 1e-4)
    for mesh, settings in _with_settings(meshes):
        with _checking(f"{describe(mesh)} with {settings} against jengine.apply on one Datum at a time"):
            engine = _engine(model, mesh, tokens, **settings)
            found = _run(engine, engine.init(), [datums])
            assert_matches(found[1], logprobs)
            assert_matches(found[0], gradients)
    with _checking("an export against its source"), tempfile.TemporaryDirectory() as exported:
        export_model(exported, alone, start)
        again = _engine(load_model(exported, dtype="float32"), {}, tokens)
        assert_matches(_run(again, again.init(), [[datum] for datum in datums])[1], logprobs)
    if any("adapter" in spec.accepts for spec in model.architecture.tensors.values()):
        with _checking("LoRA"):
            _check_lora(_engine(load_model(folder, dtype="float32", lora=Lora(rank=2)), {}, tokens), datums)
    if model.architecture.traits.attends_only:
        with _checking("sampling against forward"):
            _check_sampling(alone, start, tokens)


def by_apply(
    model: Model, weights: Mapping[str, Any], datums: Sequence[Datum]
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """What the engine must give for cross-entropy, by `jax.grad` of `apply`: gradients, and log-probabilities."""
    trained = {stored: weights[stored] for name in model.architecture.trainable for stored in model.spelling(name)}

    def loss(trained: Any, inputs: Any, targets: Any, token_weights: Any, padding: Any) -> tuple[jax.Array, jax.Array]:
        logits, _, layers = run(model, {**weights, **trained}, inputs, token_weights, padding, targets)
        logprobs = jnp.take_along_axis(jax.nn.log_softmax(logits), jnp.maximum(targets, 0)[:, None], axis=1)[:, 0]
        auxiliary = sum(x for layer in layers for x in layer.losses.values())
        return auxiliary - jnp.sum(token_weights * logprobs), jnp.where(targets >= 0, logprobs, 0)

    gradient = jax.grad(loss, has_aux=True)
    of_text = jax.jit(gradient)
    longest = max(len(datum.model_inputs["input_ids"]) for datum in datums)
    sums = {name: np.zeros(np.shape(x)) for name, x in trained.items()}
    logprobs = []
    for datum in datums:
        ids = np.asarray(datum.model_inputs["input_ids"])
        targets = np.asarray(datum.loss_fn_inputs["target_tokens"])
        token_weights = np.asarray(datum.loss_fn_inputs["weights"], np.float32)
        if datum.model_inputs.keys() == {"input_ids"}:
            padding = longest - len(ids)  # So that all lengths share one program.
            padded_ids, *padded = (np.pad(x, (0, padding)) for x in (ids, targets, token_weights))
            found, scores = of_text(trained, {"input_ids": padded_ids}, *padded, padding)
        else:
            closed = functools.partial(gradient, inputs=datum.model_inputs, padding=0)
            found, scores = jax.jit(closed)(trained, targets=targets, token_weights=token_weights)
        sums = {name: total + np.asarray(found[name]) for name, total in sums.items()}
        logprobs.append(np.asarray(scores)[: len(ids)])
    weight_sum = sum(np.sum(datum.loss_fn_inputs["weights"], dtype=np.float64) for datum in datums)
    return {name: total / weight_sum for name, total in sums.items()}, _by_datum(logprobs)


@contextlib.contextmanager
def _checking(what: str) -> Iterator[None]:
    print(f"checking {what}", flush=True)
    try:
        yield
    except AssertionError as error:
        raise AssertionError(f"checking {what}: {error}") from None


def _every_mesh(model: Model) -> list[dict[str, int]]:
    if len(model.architecture.layers) < 2:
        raise ConfigError("check_family needs a model of at least 2 layers, to cut it into stages")
    unsplit = ["tensor"] + ["expert"] * (2 not in expert_sizes(model.architecture, _DEVICES))
    axes = [axis for axis in AXES if axis not in unsplit]
    meshes = [dict.fromkeys(chosen, 2) for count in range(4) for chosen in itertools.combinations(axes, count)]
    return meshes + _TENSOR_MESHES * (2 in tensor_sizes(model.architecture, _DEVICES))


def _with_settings(meshes: Sequence[Mapping[str, int]]) -> Iterator[tuple[Mapping[str, int], dict[str, Any]]]:
    """The meshes take turns at each setting."""
    recompute, packing = itertools.cycle(POLICIES), itertools.cycle((True, False))
    strategy = itertools.cycle(("all_to_all", "all_gather"))
    for mesh in meshes:
        settings = {"recompute": next(recompute), "packing": next(packing)}
        yield mesh, settings | ({"context_strategy": next(strategy)} if mesh.get("context", 1) > 1 else {})


def _engine(model: Model, sizes: Mapping[str, int], tokens: int, **settings: Any) -> Engine:
    mesh = make_mesh(**sizes, devices=jax.devices()[: math.prod(sizes.values())])
    return Engine(model, mesh=mesh, microbatch_tokens=tokens, donate=False, **settings)


def _random_ids(model: Model, length: int) -> np.ndarray:
    """From the lower half of the vocabulary, as placeholders for media lie at its end."""
    return np.random.default_rng(length).integers(model.architecture.sizes.vocab_size // 2, size=length)


def _random_text(model: Model) -> list[Datum]:
    return [Datum.from_tokens(_random_ids(model, n + 1), (1 + np.arange(n)) % 3 / 2) for n in _LENGTHS]


def _run(
    engine: Engine, state: TrainState, calls: Sequence[Sequence[Datum]]
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    logprobs = []
    for datums in calls:
        state, result = engine.forward_backward(state, datums)
        logprobs += [output["logprobs"] for output in result.outputs]
    return engine.gradients(state), _by_datum(logprobs)


def _by_datum(logprobs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    return {f"Datum {index}": x for index, x in enumerate(logprobs)}


def _check_causal(engine: Engine, state: TrainState, tokens: int) -> None:
    whole = Datum.from_tokens(_random_ids(engine.model, tokens + 1))
    half = tokens // 2 + 1
    ids = np.concatenate([whole.model_inputs["input_ids"][:half], np.zeros(tokens - half, int)])
    _, found = _run(engine, state, [[whole], [dataclasses.replace(whole, model_inputs={"input_ids": ids})]])
    before, after = ({"the unchanged half": x[:half]} for x in found.values())
    assert_matches(after, before)


def _check_lora(engine: Engine, datums: Sequence[Datum]) -> None:
    gradients, _ = _run(engine, engine.init(), [datums])
    for _, name in engine.model.architecture.tuning.adapters.values():
        require(gradients[name].any(), f"{name} has no gradient; its module must apply `adapter_of`")


def _check_sampling(engine: Engine, state: TrainState, tokens: int) -> None:
    """More samples than rows, and of unequal lengths, so that they join and leave a running batch."""
    requests = []
    for length in ((tokens + 1) // 2, 1):
        most = most_tokens(engine.model, length, min(10, (tokens + 1) // 2))
        requests.append(Request(_random_ids(engine.model, length), 2, max_tokens=[1, most], stop_tokens=[]))
    with Sampler(engine, state, batch_size=2) as sampler:
        completions = [one for group in sampler.generate(requests) for one in group]
    texts = [Datum.from_tokens([*one.model_inputs["input_ids"], one.tokens[-1]]) for one in completions]
    _, scored = _run(engine, state, [texts])
    expected = [x[-len(one.tokens) :] for x, one in zip(scored.values(), completions, strict=True)]
    assert_matches(_by_datum([one.logprobs for one in completions]), _by_datum(expected), 1e-4)
