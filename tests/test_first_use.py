"""The check of a fast kernel before its first use, with faults planted in stand-ins for the kernels."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import pytest

import jengine
from jengine import installation
from jengine.engine import first_use
from jengine.kernels import compare, fp8, gate
from jengine.kernels.attention import CUDNN, CUDNN_ON_HOPPER, HOPPER
from jengine.kernels.gate import Use, Verdicts
from planted_kernels import DATUMS, SIZES, plant
from support import assert_matches, compilations, make_engine, write_config
from vision_support import TINY_QWEN3_VL

MLP, NORM = Use("hopper-mlp", (32, 45)), Use("hopper-norm", (32,))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "jengine/kernels"


@pytest.fixture(scope="module")
def narrow(tiny_folder):
    return jengine.load_model(tiny_folder, pretrained=False, dtype="bfloat16", **SIZES)


def gradients(engine):
    return engine.gradients(engine.forward_backward(engine.init(), DATUMS)[0])


def kernels_in(traced):
    return {name for name, _ in traced}


@pytest.fixture
def checks(monkeypatch):
    """The uses that get compared from now on. All pass, without running."""
    compared = []

    def passing(trials, *_):
        compared.extend(trial.use for trial in trials)
        return [compare.Verdict(None, 0.0)] * len(trials)

    monkeypatch.setattr(first_use, "compare", passing)
    return compared


@pytest.mark.quick
def test_a_wrong_kernel_gives_way_and_the_gradient_stays_right(narrow, monkeypatch, caplog, cache):
    expected = gradients(make_engine(dataclasses.replace(narrow, dtype=jnp.dtype("float32"))))
    traced = plant(monkeypatch, "backward")
    engine = make_engine(narrow)
    assert "hopper-mlp at 32 x 45 gives way" in caplog.text and "the gradient of up differs" in caplog.text
    assert "hopper-norm" not in caplog.text
    traced.clear()
    assert_matches(gradients(engine), expected, 0.03)  # The fault would make it 0.1.
    assert kernels_in(traced) == {"norm"}

    # The verdicts are kept, so the next start compiles and traces no kernel, and warns again.
    traced.clear()
    caplog.clear()
    with compilations() as compiled:
        assert make_engine(narrow).runtime.kernels.verdicts == Verdicts(frozenset({NORM}), frozenset({MLP}))
    assert not compiled and not traced
    assert f"delete {next(cache.glob('hopper-mlp-*'))}" in caplog.text


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        ("none", None),
        ("forward", "the output differs"),
        ("nan", "differs from the twin's by inf"),
        ("trace", "failed to compile (ZeroDivisionError"),
        ("compile", "no_such_kernel"),
    ],
)
def test_each_kind_of_fault_is_named(monkeypatch, fault, problem):
    plant(monkeypatch, fault)
    [verdict] = compare.compare([compare.Trial(MLP)], jax.devices()[0], {})
    assert problem in verdict.problem if problem else verdict.problem is None
    assert verdict.lasting


def test_a_kernel_that_fails_to_compile_stays_out_of_a_users_jit_and_of_sampling(narrow, monkeypatch, caplog):
    traced = plant(monkeypatch, "compile")
    engine = make_engine(narrow)
    assert "hopper-mlp at 32 x 45 gives way" in caplog.text and "failed to compile" in caplog.text
    state = engine.init()
    traced.clear()
    jax.jit(engine.forward_backward).lower(state, engine.collate(DATUMS)).compile()
    jengine.sample(engine, state, [[1] * 40] * 8, max_tokens=1)
    assert ("norm", 8 * 32) in traced and kernels_in(traced) == {"norm"}  # The MLP would take these 256 tokens.


def test_a_case_that_misses_its_kernel_is_no_pass():
    [verdict] = compare.compare([compare.Trial(MLP)], jax.devices()[0], {})
    assert "does not reach it" in verdict.problem


def test_a_full_card_is_no_lasting_verdict(narrow, monkeypatch, caplog, cache):
    plant(monkeypatch)
    full = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
    monkeypatch.setattr(jax.stages.Compiled, "__call__", lambda *_: (_ for _ in ()).throw(full))
    assert make_engine(narrow).runtime.kernels.verdicts.failed == {MLP, NORM}
    assert "could not be checked" in caplog.text and not list(cache.iterdir())


def test_a_kernel_that_spoils_the_card_is_named_and_is_left_out_at_the_next_start(narrow, monkeypatch):
    plant(monkeypatch)
    run, calls = jax.stages.Compiled.__call__, []

    def after_a_fault(*arguments):
        """The MLP's twin runs, and from its kernel on nothing does."""
        calls.append(None)
        if len(calls) > 1:
            raise jax.errors.JaxRuntimeError("CUDA_ERROR_ILLEGAL_ADDRESS")
        return run(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(jax.stages.Compiled, "__call__", after_a_fault)
        with pytest.raises(jax.errors.JaxRuntimeError, match="the kernel hopper-mlp at 32 x 45 failed its check"):
            make_engine(narrow)
    assert make_engine(narrow).runtime.kernels.verdicts == Verdicts(frozenset({NORM}), frozenset({MLP}))


def test_a_verdict_holds_for_one_card_library_source_and_width(narrow, tiny_folder, monkeypatch, checks, cache):
    def checked(model=narrow, **settings):
        checks.clear()
        make_engine(model, **settings)
        return checks

    plant(monkeypatch)
    # No micro-batch of this size suits the MLP, but sampling may.
    assert checked(microbatch_tokens=100) == [MLP, NORM] and not checked()
    wider = jengine.load_model(tiny_folder, pretrained=False, dtype="bfloat16", intermediate_size=64)
    assert checked(wider) == [Use("hopper-mlp", (32, 64))]
    next(cache.glob("hopper-norm-*")).write_text('{"probl')
    assert checked() == [NORM]

    card = types.SimpleNamespace(device_kind="another card", client=jax.devices()[0].client)
    for owner, name, value in (
        (first_use.platform, "local_card", lambda _: card),
        (jax, "__version__", "0.99"),
        (installation, "versions", lambda *_: {"nvidia-cudnn-cu13": "9.99"}),
        (installation, "source_digest", lambda *_: "edited"),
    ):
        monkeypatch.setattr(owner, name, value)
        assert checked() == [MLP, NORM] and not checked(), name


def test_a_later_program_has_only_its_own_kernels_checked(narrow, monkeypatch, checks):
    plant(monkeypatch, "none")
    runtime, paged = make_engine(narrow).runtime, Use("paged-attention", (2, 1, 16, 16))
    checks.clear()
    verdicts = first_use.judge(runtime, lambda: [gate.allows(use.kernel, *use.widths) for use in (NORM, paged)])
    assert checks == [paged] and verdicts == Verdicts(frozenset({MLP, NORM, paged}), frozenset())


def test_a_cache_that_cannot_be_written_only_repeats_the_check(narrow, monkeypatch, checks, tmp_path):
    plant(monkeypatch)
    (tmp_path / "jengine").touch()
    assert make_engine(narrow).runtime.kernels.verdicts == make_engine(narrow).runtime.kernels.verdicts
    assert checks == [MLP, NORM] * 2


def test_without_a_card_nothing_is_checked(narrow, checks, cache):
    assert make_engine(narrow).runtime.kernels.verdicts is None and not checks and not cache.exists()


@pytest.mark.parametrize(
    ("attention", "tower"), [(HOPPER, "hopper-attention"), (CUDNN, "cudnn-images")], ids=["hopper", "cudnn"]
)
def test_the_towers_heads_and_each_shards_heads_are_checked(tmp_path, monkeypatch, checks, attention, tower):
    monkeypatch.setattr(first_use.platform, "local_card", lambda mesh: mesh.local_devices[0])
    monkeypatch.setattr("jengine.step.step.choose_attention", lambda *_, **__: attention)
    model = jengine.load_model(write_config(tmp_path, TINY_QWEN3_VL), pretrained=False)
    make_engine(model)
    assert checks == sorted([Use(tower, (3, 3, 8)), Use(attention.check_name, (4, 2, 16))])
    make_engine(model, mesh={"context": 2, "pipeline": 2})
    assert Use(attention.check_name, (2, 1, 16)) in checks


def test_beside_wide_heads_on_cudnn_the_tower_has_the_hopper_kernel(tmp_path, monkeypatch, checks, caplog):
    monkeypatch.setattr(first_use.platform, "local_card", lambda mesh: mesh.local_devices[0])
    monkeypatch.setattr("jengine.step.step.choose_attention", lambda *_, **__: CUDNN_ON_HOPPER)
    wide = {"head_dim": 256, "rope_scaling": {"mrope_section": [48, 40, 40]}}
    make_engine(jengine.load_model(write_config(tmp_path, TINY_QWEN3_VL), pretrained=False, text_config=wide))
    assert checks == [Use(CUDNN.check_name, (4, 2, 256)), Use(HOPPER.check_name, (3, 3, 8))]
    assert "slow" not in caplog.text


@pytest.mark.parametrize("attention", [HOPPER, CUDNN, CUDNN.without_packing()], ids=lambda x: x.check_name)
def test_attention_that_was_never_checked_runs_on_its_twin_and_says_so(attention, caplog):
    q = jnp.arange(8.0).reshape(8, 1, 1)
    with gate.judged_by(Verdicts(frozenset(), frozenset())):
        found = jax.jit(attention.apply, static_argnums=4)(0 * q, q, q, jnp.array([[4], [4]]), 1.0)
    assert found.ravel().tolist() == pytest.approx([0, 0.5, 1, 1.5, 4, 4.5, 5, 5.5])  # Running means.
    assert f"{attention.check_name} at 1 x 1 x 1 was not checked" in caplog.text


def test_a_refused_fp8_product_is_emulated(monkeypatch):
    monkeypatch.setattr(fp8, "has_hardware", lambda: True)
    recipe, passed = fp8.Recipe(True, fp8.product), Use("fp8-product", (32, 16))
    with gate.judged_by(Verdicts(frozenset({passed}), frozenset({Use("fp8-product", (16, 32))}))):
        assert recipe.product_for(jnp.zeros((32, 16))) is fp8.product
        assert recipe.product_for(jnp.zeros((16, 32))) is fp8.emulated_product
