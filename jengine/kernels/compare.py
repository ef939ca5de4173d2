"""Run a fast kernel's case in bfloat16 and its twin's in float32, on one device, and compare them there."""

import concurrent.futures
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jengine.errors import memory_advice
from jengine.kernels import gate, hopper, noise
from jengine.kernels.cases import KERNELS, Results
from jengine.kernels.gate import Use


class Trial(NamedTuple):
    """`tokens` and `tolerance` default to the kernel's own."""

    use: Use
    tokens: int | None = None
    tolerance: float | None = None
    short_blocks: bool = False  # Launch a Hopper kernel as on a mesh of several cards.


class Verdict(NamedTuple):
    problem: str | None = None
    difference: float | None = None  # The largest of any result, as a share of that result's largest entry.
    lasting: bool = True  # False if the same trial may well pass next time.


def compare(trials: Sequence[Trial], device: Any, options: Mapping[str, Any]) -> Iterator[Verdict]:
    """Each trial's verdict in turn, under these XLA options. What goes wrong with a twin is no verdict, and raises."""
    # Each program runs once, so autotuning would only lengthen the start.
    options = {**options, "xla_gpu_autotune_level": 0}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        compiling = []
        for trial in trials:
            # Lowering holds the interpreter's lock, so one runs at a time while the earlier ones compile. It runs in
            # a thread to be outside any trace or mesh of the caller's.
            twin = pool.submit(lower_twin, trial, device).result()
            compiled_twin = pool.submit(twin.compile, options)
            fast = pool.submit(lower_fast, trial, device, twin.out_info)
            concurrent.futures.wait([fast])
            compiling.append((compiled_twin, pool.submit(lambda fast: fast.result().compile(options), fast)))
        for trial, programs in zip(trials, compiling, strict=True):
            yield _run(trial, *programs)


def lower_twin(trial: Trial, device: Any) -> jax.stages.Lowered:
    """The program from the pools of noise to the expected results."""
    return _lower(lambda pools: on_twin(trial, pools), device)


def lower_fast(trial: Trial, device: Any, expected: Any) -> jax.stages.Lowered:
    """The program from the pools of noise and the expected results to the differences."""
    return _lower(lambda pools, twin: differences(on_kernel(trial, pools), twin), device, expected)


def on_twin(trial: Trial, pools: jax.Array) -> Results:
    with gate.judged_by(gate.Recorder(answer=False)):
        return _run_case(trial, noise.Noise(pools, jnp.float32))


def on_kernel(trial: Trial, pools: jax.Array) -> Results:
    with gate.judged_by(recorder := gate.Recorder(answer=True)), hopper.short_blocks(trial.short_blocks):
        results = _run_case(trial, noise.Noise(pools, jnp.bfloat16))
    if trial.use not in recorder.asked:  # The twin would be compared with itself.
        raise ValueError("its case does not reach it on this device")
    return results


def _run_case(trial: Trial, inputs: noise.Noise) -> Results:
    kernel = KERNELS[trial.use.kernel]
    return kernel.case(inputs, trial.tokens or kernel.tokens, *trial.use.widths)


def differences(found: Results, expected: Results) -> Results:
    def difference(x: jax.Array, reference: jax.Array) -> jax.Array:
        # A maximum on a GPU may pass over NaN.
        gaps = jnp.where(jnp.isnan(x), jnp.inf, jnp.abs(x.astype(jnp.float32) - reference))
        return gaps.max() / jnp.abs(reference).max()

    return jax.tree.map(difference, found, expected)


def judge(found: Mapping[str, Any], tolerance: float) -> Verdict:
    """The verdict on what `differences` gave."""
    name = list(found)[np.argmax(list(found.values()))]
    worst = float(found[name])
    if worst <= tolerance:
        return Verdict(None, worst)
    return Verdict(f"{name} differs from the twin's by {worst:.2g} of its size, over {tolerance:.2g}", worst)


def _lower(function: Callable[..., Results], device: Any, *others: Any) -> jax.stages.Lowered:
    """Inside a shard_map, as in the step, because kernels are chosen by the device of the mesh."""
    mesh = Mesh([device], ("device",))
    on_device = jax.shard_map(function, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
    return jax.jit(on_device, in_shardings=NamedSharding(mesh, P())).lower(noise.pools(), *others)


def _run(trial: Trial, twin: concurrent.futures.Future[Any], fast: concurrent.futures.Future[Any]) -> Verdict:
    pools = noise.pools()
    try:
        expected = jax.block_until_ready(twin.result()(pools))
    except jax.errors.JaxRuntimeError as error:
        if memory_advice(error):
            return _failure("could not be checked", error)
        raise
    if fault := fast.exception():
        return _failure("failed to compile", fault)
    try:
        found = jax.device_get(fast.result()(pools, expected))
    except jax.errors.JaxRuntimeError as error:
        return _failure("failed to run", error)
    return judge(found, trial.tolerance or KERNELS[trial.use.kernel].tolerance)


def _failure(what: str, error: BaseException) -> Verdict:
    first_line = str(error).strip().partition("\n")[0]
    return Verdict(f"it {what} ({type(error).__name__}: {first_line:.300})", lasting=not memory_advice(error))
