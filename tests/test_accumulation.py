"""An accumulation's lifecycle, eagerly and under a user's jit and scan."""

import types

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jengine
from jengine import LifecycleError, SkipReason
from jengine.step import platform
from support import assert_matches, compilations, datum, logprobs_by_datum, make_engine, random_datums

A, B = random_datums(0, [5, 30]), random_datums(1, [12, 3, 8])


@pytest.fixture(scope="module")
def donating(model):
    return make_engine(model, optax.adamw(1e-2, eps=1e-3), {"data": 2, "replica": 2}, microbatch_tokens=32)


def test_a_step_reports_the_whole_window(engine, state):
    state, first = engine.forward_backward(state, A)
    state, second = engine.forward_backward(state, B)
    state, step = engine.optim_step(state)
    weight = sum(one.loss_fn_inputs["weights"].sum() for one in A + B)
    assert step.weight_sum == pytest.approx(weight)
    assert step.loss == pytest.approx(float(first.loss_sum + second.loss_sum) / weight)
    assert [x.info["step_consumed_tokens"] for x in (first, second, step)] == [35, 23, 58]
    assert step.info.efficient_attn_ratio == pytest.approx((25 + 900 + 144 + 9 + 64) / (35**2 + 23**2))
    assert step.info["padding_share"] == pytest.approx(1 - 58 / 320)
    assert state.step == 1 and not any(x.any() for x in engine.gradients(state).values())


def test_a_plan_and_a_forward_in_between_change_no_result(engine, state):
    planned, _ = engine.forward_backward(engine.begin_accumulation(state, [A, B]), A)
    engine.forward(planned, B)
    planned, _ = engine.forward_backward(planned, engine.collate(B))
    unplanned, _ = engine.forward_backward(engine.forward_backward(state, A)[0], B)
    chex.assert_trees_all_equal(engine.optim_step(planned), engine.optim_step(unplanned))


def test_every_rejected_call_leaves_a_donating_engines_gradients_whole(donating):
    engine = donating
    with pytest.raises(LifecycleError, match="no forward_backward"):
        engine.optim_step(state := engine.init())
    state, _ = engine.forward_backward(engine.begin_accumulation(state, [A, B]), A)
    before = engine.gradients(state)
    reweighted = [B[0].weighted("sample"), *B[1:]]
    for error, message, call in [
        (LifecycleError, "differ from call 1", lambda: engine.forward_backward(state, A)),
        (LifecycleError, "differ from call 1", lambda: engine.forward_backward(state, B[::-1])),
        (LifecycleError, "differ from call 1", lambda: engine.forward_backward(state, engine.collate(reweighted))),
        (LifecycleError, "only 1 of the plan's 2", lambda: engine.optim_step(state)),
        (LifecycleError, "an accumulation is open", lambda: engine.begin_accumulation(state, [A])),
        (jengine.DatumError, "Datum 0: weights", lambda: engine.forward_backward(state, [datum([-1])])),
        (jengine.DatumError, "reads 'x'", lambda: engine.forward_backward(state, B, lambda _, inputs: inputs["x"])),
        (jengine.ConfigError, "'learning_rate'", lambda: engine.optim_step(state, learning_rate=0.1)),
    ]:
        with pytest.raises(error, match=message):
            call()
        chex.assert_trees_all_equal(engine.gradients(state), before)
    state, _ = engine.forward_backward(state, B)
    with pytest.raises(LifecycleError, match="all done"):
        engine.forward_backward(state, B)
    state, step = engine.optim_step(state)
    assert not step.skipped
    with pytest.raises(LifecycleError, match="no forward_backward"):
        engine.optim_step(state)


def test_weights_changed_after_planning_are_caught(engine, state):
    (one,) = random_datums(0, [4])
    state = engine.begin_accumulation(state, [[one]])
    one.loss_fn_inputs["weights"][0] += 1
    with pytest.raises(LifecycleError, match="differ"):
        engine.forward_backward(state, [one])


@pytest.mark.parametrize(
    ("plan", "error", "message"),
    [
        ([], LifecycleError, "1 to 1024 calls, got 0"),
        ([A] * 1025, LifecycleError, "got 1025"),
        ([A, []], jengine.DatumError, "call 1: .*empty"),
        (A, jengine.DatumError, "call 0: expected a list of Datums"),
        ([[datum([1] * 200)]], jengine.DatumError, "call 0: Datum 0: .*at most 160"),
    ],
    ids=range(5),
)
def test_a_bad_plan_is_refused(engine, state, plan, error, message):
    with pytest.raises(error, match=message):
        engine.begin_accumulation(state, plan)


def test_discarding_drops_the_gradients_the_statistics_and_the_plan(engine, state):
    opened, _ = engine.forward_backward(engine.begin_accumulation(state, [A, A]), A)
    chex.assert_trees_all_equal(engine.discard_gradients(opened), state)


def test_a_donated_state_is_refused_by_every_verb(donating):
    first = donating.init()
    second, _ = donating.forward_backward(first, A)
    donating.optim_step(second)
    for old in (first, second):
        for call in (donating.optim_step, donating.weights, lambda state: donating.forward(state, A)):
            with pytest.raises(LifecycleError, match="donate=False"):
                call(old)


def test_a_state_from_elsewhere_is_refused(tiny_folder, model, engine, state, donating):
    with pytest.raises(LifecycleError, match="expected a TrainState, got tuple"):
        engine.optim_step(engine.forward_backward(state, A))
    with pytest.raises(LifecycleError, match="another mesh"):
        donating.forward(state, A)
    with pytest.raises(LifecycleError, match="another model"):
        make_engine(jengine.load_model(tiny_folder, pretrained=False, num_hidden_layers=1)).forward(state, A)
    with pytest.raises(LifecycleError, match="trains other tensors"):
        make_engine(jengine.load_model(tiny_folder, pretrained=False, freeze="mlp")).forward_backward(state, A)
    with pytest.raises(LifecycleError, match="another optimizer"):
        make_engine(model, optax.adam(0.1)).optim_step(state)
    with pytest.raises(LifecycleError, match="without an optimizer"):
        make_engine(model).optim_step(state)
    with pytest.raises(jengine.DatumError, match="collate with this engine"):
        engine.forward(state, donating.collate(A))


@pytest.mark.quick
def test_eager_calls_a_users_jit_and_scan_give_the_same_results(donating):
    engine, steps = donating, [A, B, A + B]

    def train_step(state, batch):
        state, result = engine.forward_backward(state, batch)
        state, step = engine.optim_step(state)
        return state, (result, step)

    def run(step_function, batches):
        state, results = engine.init(), []
        for batch in batches:
            state, result = step_function(state, batch)
            results.append(result)
        return state, results

    first = engine.collate(steps[0])
    batches = [engine.collate(datums, like=first) for datums in steps]
    eager_state, eager = run(train_step, steps)
    with compilations() as compiled:
        jitted = run(jax.jit(train_step, donate_argnums=0, compiler_options=engine.compiler_options), batches)
    assert len(compiled) == 1, compiled
    scan = jax.jit(lambda state, xs: jax.lax.scan(train_step, state, xs), compiler_options=engine.compiler_options)
    last, stacked = scan(engine.init(), jax.tree.map(lambda *xs: jnp.stack(xs), *batches))
    scanned = last, [jax.tree.map(lambda x, i=i: x[i], jax.device_get(stacked)) for i in range(3)]

    for state, results in (jitted, scanned):
        assert_matches(engine.weights(state), engine.weights(eager_state))
        for batch, (result, step), (expected, expected_step) in zip(batches, results, eager, strict=True):
            assert_matches(logprobs_by_datum(batch.restore(result)), logprobs_by_datum(expected.outputs))
            chex.assert_trees_all_close(step, expected_step, rtol=1e-5)
        # A state that came out of a jit goes on eagerly.
        assert not train_step(state, A)[1][1].skipped


@pytest.mark.parametrize(
    ("plan", "calls", "reason"),
    [
        ([A], [A], SkipReason.NONE),
        (None, [], SkipReason.NO_CALLS),
        ([A, B], [B, B], SkipReason.PLAN_MISMATCH),
        ([A], [A, A], SkipReason.PLAN_EXCEEDED),
        ([A, B], [A], SkipReason.PLAN_UNFINISHED),
    ],
    ids=range(5),
)
def test_misuse_under_jit_skips_the_next_step_with_a_reason(engine, state, jitted, plan, calls, reason):
    forward_backward, optim_step = jitted
    now = engine.begin_accumulation(state, plan) if plan else state
    for datums in calls:
        now, _ = forward_backward(now, engine.collate(datums))
    now, step = optim_step(now)
    assert step.skip_reason == reason and step.skipped == bool(reason)
    if reason:
        chex.assert_trees_all_equal(now, state)


@pytest.fixture(scope="module")
def jitted(engine):
    return jax.jit(engine.forward_backward), jax.jit(engine.optim_step)


@pytest.mark.parametrize("close", [lambda engine, state: engine.optim_step(state)[0], jengine.Engine.discard_gradients])
def test_a_jitted_call_compiles_once_when_its_window_is_closed_eagerly(engine, state, jitted, close):
    batch = engine.collate(A)
    state = close(engine, jitted[0](state, batch)[0])
    with compilations() as compiled:
        jitted[0](state, batch)
    assert not compiled


def test_planning_over_an_open_window_under_jit_skips_the_step(engine, state):
    state = jax.jit(lambda state: engine.begin_accumulation(state, [A]))(engine.forward_backward(state, A)[0])
    assert engine.optim_step(state)[1].skip_reason == SkipReason.WINDOW_OPEN


def test_a_jit_may_close_over_the_state_and_the_datums_but_not_read_outputs(donating):
    state = donating.init()
    loss = jax.jit(lambda: donating.forward(state, A).loss, compiler_options=donating.compiler_options)()
    assert loss == pytest.approx(float(donating.forward(state, A).loss))
    with pytest.raises(LifecycleError, match="batch.restore"):
        jax.make_jaxpr(lambda: donating.forward(state, A).outputs)()


def test_a_batch_restores_only_its_own_result(engine, state):
    with pytest.raises(LifecycleError, match="another batch"):
        engine.collate(A).restore(engine.forward(state, B))
    with pytest.raises(LifecycleError, match="expected the result of forward"):
        engine.collate(A).restore(engine.forward_backward(state, A))


def test_eager_calls_keep_their_bookkeeping_on_the_host(engine, state):
    state, _ = engine.forward_backward(engine.begin_accumulation(state, [A]), A)
    for now in (state, engine.optim_step(state)[0]):
        assert all(isinstance(leaf, np.ndarray | np.generic) for leaf in jax.tree.leaves(now.status))


def test_a_users_xla_flags_are_not_overridden(model, monkeypatch):
    option = "xla_cpu_enable_concurrency_optimized_scheduler"
    monkeypatch.setenv("XLA_FLAGS", "")
    assert make_engine(model, mesh={"data": 2}).compiler_options == {option: False}
    monkeypatch.setenv("XLA_FLAGS", f"--{option}=true")
    assert make_engine(model, mesh={"data": 2}).compiler_options == {}


@pytest.mark.quick
def test_this_version_of_xla_knows_the_gpu_options():
    cards = types.SimpleNamespace(
        size=2, shape={"expert": 2}, devices=np.array([types.SimpleNamespace(platform="gpu")])
    )
    options = platform.compiler_options(cards)
    assert options and jax.jit(lambda x: x + 1, compiler_options=options)(1) == 2
    # From 0.11.2 on, XLA's ragged exchange raises on cards without peer access, unless it may fall back.
    assert options.get("xla_gpu_allow_ragged_all_to_all_nccl_send_recv_fallback") or jax.__version_info__ < (0, 11, 2)


def test_a_long_loop_that_reads_nothing_does_not_deadlock_a_cpu_mesh(donating):
    state, batch = donating.init(), donating.collate(A + B)
    for _ in range(200):
        state, _ = donating.optim_step(donating.forward_backward(state, batch)[0])
    assert state.step == 200
