"""Compile the doctor's cases for an H100, so that none wastes a card's time on a fault that shows without one."""

import functools
import math
import re
from unittest import mock

import jax
import pytest
import recorded
from compiling import MARKS, NEEDS_JLA, compile_sampling, compile_verb

import jengine
from compiled import cards
from jengine.doctor import collectives, features, kernels, models
from jengine.doctor.cases import CASES
from jengine.engine import first_use
from jengine.engine.runtime import Kernels, Program, Runtime
from jengine.kernels import compare, hopper, noise
from jengine.kernels.norm import rms_norm
from jengine.step import platform

pytestmark = MARKS
OF_LAYER = {"hopper-attention", "hopper-norm", "hopper-rotated-norm", "hopper-mlp"}
OF_EXPERTS = OF_LAYER - {"hopper-mlp"} | {"hopper-grouped", "hopper-rows"}
KERNELS_OF = {
    "dense-cudnn": {"cudnn-attention"},
    "dense-unpacked": {"cudnn-attention-unpacked"},
    "moe-batched": {"cudnn-attention", "batched-grouped"},
    "vision-cudnn": {"cudnn-attention", "cudnn-images"},
    "sinks-cudnn": {"cudnn-sinks", "batched-grouped"},
    "float32": set(),
    **dict.fromkeys(("window", "fused-projections"), OF_LAYER - {"hopper-rotated-norm"}),
    "prediction": (OF_LAYER | OF_EXPERTS) - {"hopper-rotated-norm"},
    "latent-attention": {"cudnn-attention", "hopper-norm", "hopper-mlp", "hopper-grouped", "hopper-rows"},
    "hybrid": {"cudnn-attention", "jla-delta-rule", "hopper-norm", "hopper-mlp"},
    "sinks": {"hopper-logsumexp", "hopper-norm", "hopper-grouped", "hopper-rows"},
    "sandwich": {"hopper-wide-attention", "hopper-norm", "hopper-gelu-mlp"},
    "mamba": {"jla-state-space", "hopper-attention", "hopper-norm", "hopper-grouped"},
    "streams": {"hopper-indexed-attention", "jla-delta-rule", "hopper-mlp", "hopper-grouped", "hopper-rows"},
    **dict.fromkeys(("lora", "qlora"), OF_LAYER - {"hopper-mlp"} | {"hopper-lora-mlp"}),
    "lora-experts": OF_EXPERTS | {"batched-grouped"},
    "qlora-experts": {"hopper-logsumexp", "hopper-norm", "hopper-grouped", "hopper-rows", "batched-grouped"},
    "fp8": OF_LAYER - {"hopper-mlp"} | {"fp8-product", "hopper-fp8-cast", "hopper-fp8-mlp"},
    "fp8-experts": OF_EXPERTS | {"fp8-product", "hopper-fp8-cast", "hopper-fp8-grouped"},
    "fp8-current": OF_LAYER - {"hopper-mlp"} | {"fp8-product"},
    **dict.fromkeys(("moe", "tiles", "sampling"), OF_EXPERTS),
}


def compilable(names):
    """Transformer Engine's library needs a driver, and so does cuDNN from JAX 0.12 on."""
    skip = pytest.mark.skipif(jax.__version_info__ >= (0, 12), reason="cuDNN needs a card")
    marks = {"cudnn": skip, "jla": NEEDS_JLA}
    return [
        pytest.param(name, marks=[mark for word, mark in marks.items() if word in str(KERNELS_OF.get(name, name))])
        for name in names
        if CASES[name].needs != "te" and name != "resume"  # Its step is that of `dense`.
    ]


@pytest.mark.parametrize("name", compilable(kernels.TRIALS))
def test_a_kernels_trials_reach_it_and_its_twin_does_not(name):
    card = cards(8)[3]  # On a cluster, only the first process has card 0.
    options = platform.compiler_options(jengine.make_mesh(devices=[card]))
    calls = {"cudnn": "__cudnn$fmha", "fp8": "__cublas$lt$matmul$f8", "batched": "trm,trn->tmn"}
    calls["paged"] = "xla.gpu.triton"
    call = calls.get(name.partition("-")[0], "mosaic_gpu")
    for trial in kernels.TRIALS[name]:
        twin = recorded.Program(functools.partial(compare.lower_twin, trial, card), options)
        fast = recorded.Program(functools.partial(compare.lower_fast, trial, card, twin.out_info), options)
        assert fast.count(call), trial
    assert not twin.count(call)


def test_the_short_blocks_of_one_card_outnumber_its_multiprocessors():
    common = hopper.load("common")
    with mock.patch.object(common, "launch", wraps=common.launch) as launch:
        for trial in kernels.TRIALS["hopper-short-blocks"]:
            on_card = {"mesh": jengine.make_mesh(devices=cards(1)), "in_specs": jax.P(), "out_specs": jax.P()}
            case = jax.shard_map(functools.partial(compare.on_kernel, trial), check_vma=False, **on_card)
            jax.eval_shape(case, noise.pools())
    blocks = [(x.args[0], math.prod(x.kwargs["grid"] + x.kwargs.get("cluster", ()))) for x in launch.call_args_list]
    short = {"attention_forward", "mlp_forward", "mlp_backward", "grouped_matmul", "grouped_outer"}
    short |= {"fp8_grouped_matmul", "fp8_grouped_outer"}
    assert short <= dict(blocks).keys() and all(count >= 2 * 132 for name, count in blocks if name in short)


@pytest.mark.parametrize("name", compilable(features.FEATURES))
def test_a_feature_compiles_on_the_kernels_that_were_checked_at_its_start(name, tmp_path, monkeypatch, caplog):
    for variable, value in CASES[name].variables.items():
        monkeypatch.setenv(variable, value)
    # As if the card were there, and every kernel passed.
    monkeypatch.setattr(platform, "local_card", lambda mesh: mesh.devices.flat[0])
    monkeypatch.setattr(first_use, "_own_problems", lambda *_: {})
    feature = features.FEATURES[name]
    engine = feature.build(tmp_path, cards(8))
    checked = {use.kernel for use in engine.runtime.kernels.verdicts.passed}
    assert checked == KERNELS_OF.get(name, OF_LAYER)
    if feature.samples:
        program = compile_sampling(engine, "prefill", batch_size=16)
        assert compile_sampling(engine, "decode", batch_size=16).count("paged")
    else:
        datums = models.random_datums(engine.model) * feature.copies
        assert bool(engine._collator.on_host(datums).short_microbatches) == (name == "short-tail")
        program = compile_verb(engine, datums, "forward_backward", outputs=True)
    assert bool(program.count("mosaic_gpu")) == any("hopper" in kernel for kernel in checked)
    if "fp8" in feature.model:
        features.check_fp8_calls(engine, program)
    assert "not checked" not in caplog.text


@pytest.mark.parametrize("name", collectives.COLLECTIVES)
def test_a_collective_is_the_one_that_it_is_named_for(name):
    text = collectives.compile_collective(name, cards(8))[0].as_text()
    assert re.search(rf" {name.removeprefix('padded-')}(-start)?\(", text)
    assert (" ragged-all-to-all" in text) == name.startswith("ragged")


def test_a_programs_code_does_not_depend_on_what_was_lowered_before_it():
    """Otherwise a start with cached verdicts would miss the step that the first start compiled."""
    mesh = jengine.make_mesh(devices=cards(1))
    norm = jax.shard_map(
        lambda x: rms_norm(x, x[0].astype("float32"), 0.1),
        mesh=mesh,
        in_specs=jax.P(),
        out_specs=jax.P(),
        check_vma=False,
    )
    x = jax.ShapeDtypeStruct((16, 256), "bfloat16", sharding=jax.NamedSharding(mesh, jax.P()))
    runtime = Runtime(
        model=None, layout=None, group=None, options={}, kernels=Kernels(hopper=True, verdicts=None), attention=None
    )
    hashes = []
    for _ in range(2):
        jax.clear_caches()
        hashes.append(re.findall(r"kernel_hash = .{64}", Program(runtime, norm).compile(x).as_text()))
    assert hashes[0] and hashes[0] == hashes[1]


def test_a_card_that_is_not_there_is_not_checked(tmp_path):
    assert features.FEATURES["dense"].build(tmp_path, cards(1)).runtime.kernels.verdicts is None
