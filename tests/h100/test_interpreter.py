"""The Hopper kernels under JAX's own interpreter for Mosaic GPU, which finds races. It needs no CUDA plugin.

Its copies are asynchronous, so it sees a missing wait for one. Its matrix products are not, so it misses a missing
`wgmma_wait`. It is private to JAX, and the fixture fills three gaps in it.
"""

import functools
import math
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

from jengine.kernels import cases, compare, grouped, hopper, noise
from jengine.kernels.cases import KERNELS
from jengine.kernels.compare import Trial
from jengine.kernels.gate import Use
from jengine.kernels.grouped import Groups, Tiling

pytestmark = [pytest.mark.slow, pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs JAX 0.11.2")]
# Every ring of buffers goes round more than once, and every multiprocessor takes several jobs.
TRIALS = {
    trial.use.kernel: trial
    for trial in (
        Trial(Use("hopper-attention", (2, 1, 128)), 400),
        Trial(Use("hopper-logsumexp", (1, 1, 64)), 200),
        Trial(Use("hopper-wide-attention", (2, 1, 512)), 200),
        Trial(Use("hopper-indexed-attention", (1, 1, 256)), 200),
        Trial(Use("hopper-norm", (256,)), 32),
        Trial(Use("hopper-rotated-norm", (128,)), 32),
        Trial(Use("hopper-mlp", (320, 256)), 512),
        Trial(Use("hopper-gelu-mlp", (64, 256)), 256),
        Trial(Use("hopper-lora-mlp", (192, 256)), 512),
        Trial(Use("hopper-lora-gelu-mlp", (64, 256)), 256),
        Trial(Use("hopper-fp8-cast", (256,)), 256),
        Trial(Use("hopper-fp8-mlp", (128, 256)), 128),
        Trial(Use("hopper-fp8-gelu-mlp", (128, 128)), 128),
        Trial(Use("hopper-fp8-grouped", (128, 256)), 640),
        Trial(Use("hopper-grouped", (192, 128)), 512),
        Trial(Use("hopper-rows", (256, 3)), 16),
    )
}


def with_own_query_gradients(launch, name, body, out_type, scratch, **settings):
    """Attention's backward pass, where each worker writes its terms of dq apart, and they are added up afterwards."""
    if name != "attention_backward":
        return launch(name, body, out_type, scratch, **settings)
    scale, dq = body.args
    terms = jax.ShapeDtypeStruct((*settings["grid"], 2, *dq.shape), dq.dtype)

    class OwnTerms:
        def __init__(self, ref):
            self.ref = ref

        @property
        def at(self):
            return self.ref.at[jax.lax.axis_index("job"), jax.lax.axis_index("warpgroup")].at

    def kernel(*refs, **buffers):
        body.func(scale, OwnTerms(refs[-1]), *refs[:-1], **buffers)

    def call(*inputs):
        *results, written = launch(name, kernel, (*out_type, terms), scratch, **settings)(*inputs)
        dq[...] += jnp.nansum(written, axis=(0, 1))  # Memory that was never written holds NaN.
        return results

    return call


def with_own_sums(launch, name, body, out_type, scratch, **settings):
    """The grouped product that adds to an accumulator, where it writes its terms and they are added afterwards."""
    if not name.endswith("grouped_outer") or out_type:
        return with_own_query_gradients(launch, name, body, out_type, scratch, **settings)
    sums = body.keywords["out"]

    def call(*inputs):
        sums[...] += launch(name, body.func, jax.ShapeDtypeStruct(sums.shape, sums.dtype), scratch, **settings)(*inputs)

    return call


@pytest.fixture
def plgpu(monkeypatch):
    """Mosaic GPU as the kernels see it, on a card with two multiprocessors."""
    from jax._src.pallas.mosaic_gpu import primitives
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
    from jax._src.state.primitives import ref_set

    common = hopper.load("common")
    plgpu, copy = common.plgpu, common.plgpu.copy_smem_to_gmem

    def plain_copy(source, target, *, predicate=None, reduction_op=None):
        if predicate is None:
            return copy(source, target)
        # A skipped copy still counts as the latest, so a later wait covers all before it.
        return jax.lax.cond(predicate, lambda: copy(source, target), lambda: plgpu.wait_smem_to_gmem(0, True))

    monkeypatch.setattr(hopper, "serves", lambda dtype, device=None: dtype == jnp.bfloat16)
    monkeypatch.setattr(common, "multiprocessors", lambda: 2)
    # The interpreter has no store to an accumulator.
    monkeypatch.setattr(primitives, "wgmma_accumulator_store", lambda acc, value: ref_set(acc, ..., value))
    # It takes any two accesses to a union for a race, even in different slots of a ring.
    monkeypatch.setattr(plgpu, "RefUnion", lambda *members: members)
    # It has no copy that adds, or that has a predicate.
    monkeypatch.setattr(plgpu, "copy_smem_to_gmem", plain_copy)
    monkeypatch.setattr(common, "launch", functools.partial(with_own_sums, common.launch))
    jax.clear_caches()
    yield plgpu
    gpu_callbacks.reset_gpu_interpret_mode_state()
    jax.clear_caches()


def interpret(trial, monkeypatch):
    """The verdict against the twin, and whether any of the case's kernels had a race."""
    from jax._src.pallas.mosaic_gpu import core
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, params, shared_memory

    pools, states = noise.pools(), []

    class Races(gpu_callbacks.GPURaceDetectionState):
        def __init__(self, **settings):
            super().__init__(**settings)
            states.append(self)  # Each call of a kernel starts a new one.

        def check_write(self, thread, clock, key, *rest, **more):
            # Registers are a warpgroup's own, but two stores to an accumulator would count as racing each other.
            if key.memory_space_id != shared_memory.get_memory_space_idx(core.MemorySpace.REGS):
                super().check_write(thread, clock, key, *rest, **more)

    monkeypatch.setattr(gpu_callbacks, "GPURaceDetectionState", Races)
    warn = {"on_race": "warn"} if jax.__version_info__ >= (0, 12) else {}
    expected = jax.jit(lambda pools: compare.on_twin(trial, pools))(pools)
    with params.force_gpu_interpret_mode(params.InterpretGPUParams(detect_races=True, **warn)):
        found = jax.block_until_ready(jax.jit(lambda pools: compare.on_kernel(trial, pools))(pools))
    assert states
    verdict = compare.judge(jax.jit(compare.differences)(found, expected), KERNELS[trial.use.kernel].tolerance)
    return verdict, any(state.races_found for state in states)


def test_every_hopper_kernel_has_a_trial():
    assert set(TRIALS) == {name for name in KERNELS if name.startswith("hopper-")}


@pytest.mark.parametrize("name", TRIALS)
def test_a_kernel_matches_its_twin_and_has_no_race(plgpu, monkeypatch, name):
    if name.endswith(("-attention", "-logsumexp")) and jax.__version_info__ < (0, 12):
        pytest.skip("the interpreter multiplies operands in registers only from JAX 0.12 on")
    verdict, raced = interpret(TRIALS[name], monkeypatch)
    assert verdict.problem is None and not raced


def each_grouped_product(inputs, tokens, width, inner):
    tiling = Tiling.choose(tokens, (width, inner), (x := inputs.activation(tokens, width)).dtype)
    groups = Groups.ending_at(jnp.array([128, 128, tokens]), tiling)
    y = grouped.matmul(x, inputs.activation(3, inner, width), groups, transposed=True)
    return {"the product": y, "the weights' gradient": grouped.outer(inputs.activation(tokens, inner), x, groups)}


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="attention needs JAX 0.12, and one version is enough")
@pytest.mark.parametrize(
    ("use", "tokens", "nanoseconds"),
    [
        pytest.param(Use("hopper-attention", (3, 1, 64)), 200, 170, id="attention"),
        pytest.param(Use("hopper-mlp", (64, 512)), 256, 19, id="mlp"),
        pytest.param(Use("hopper-grouped", (128, 128)), 256, 7, id="grouped"),
    ],
)
def test_short_blocks_match_the_twin_and_have_no_race(plgpu, monkeypatch, use, tokens, nanoseconds):
    """Blocks so short that they outnumber the multiprocessors. Their shares are unequal, and some have no job."""
    common = hopper.load("common")
    monkeypatch.setattr(common, "_BLOCK_NANOSECONDS", nanoseconds)
    monkeypatch.setattr(common, "launch", launch := mock.Mock(wraps=common.launch))
    # Each way of dealing out jobs runs once. The MLP's backward pass shares the forward's, and attention's has none.
    monkeypatch.setattr(cases, "_with_gradients", lambda function, _, **x: {"the output": function(*x.values())})
    monkeypatch.setitem(KERNELS, "hopper-grouped", KERNELS["hopper-grouped"]._replace(case=each_grouped_product))
    verdict, raced = interpret(Trial(use, tokens, short_blocks=True), monkeypatch)
    assert verdict.problem is None and not raced
    assert min(math.prod(call.kwargs["grid"] + call.kwargs.get("cluster", ())) for call in launch.call_args_list) > 2


def test_a_missing_wait_for_a_copy_is_a_race(plgpu, monkeypatch):
    wait = plgpu.wait_smem_to_gmem
    # Only the last wait is kept, so a buffer is filled again while its copy may still read it.
    monkeypatch.setattr(plgpu, "wait_smem_to_gmem", lambda n, wait_read_only=False: wait_read_only or wait(n))
    assert interpret(Trial(Use("hopper-grouped", (128, 128)), 256), monkeypatch)[1]
