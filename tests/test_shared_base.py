"""Several adapters on one base: states, checkpoints and snapshots that share it, and a clip norm for each step."""

import jax
import numpy as np
import optax
import pytest

import jengine
from jengine import Lora, Request, Sampler
from jengine.step import platform
from resharding import write_model
from support import EXPERTS, TINY, assert_matches, compilations, make_engine, random_datums

DATA = random_datums(0, [7, 20, 13, 4])
LORAS = [Lora(2), Lora(64, targets=["q_proj", "lm_head"]), None]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny"), TINY | {"num_hidden_layers": 3})


def engines_of(folder, mesh=None):
    return [make_engine(jengine.load_model(folder, lora=lora), optax.sgd(0.5), mesh) for lora in LORAS]


@pytest.fixture(scope="module")
def engines(folder):
    return engines_of(folder)


def stepped(engine, state, **settings):
    return engine.optim_step(engine.forward_backward(state, DATA)[0], **settings)[0]


def completions(engine, state, requests):
    with Sampler(engine, state, batch_size=8) as sampler:
        return [one for group in sampler.generate(requests) for one in group]


def check_sharing(engines):
    first = engines[0].init()
    base = engines[0].base(first)
    states = [stepped(engine, engine.init(1, base=base)) for engine in engines]
    assert base.compute and all(states[1].compute[key] is first.compute[key] for key in base.compute)
    assert_matches(engines[1].weights(states[1]), engines[1].weights(stepped(engines[1], engines[1].init(1))), 0)

    settings = {"prompt": np.arange(40), "n": 2, "max_tokens": 9, "seed": 0, "stop_tokens": []}
    alone = [one for pair in zip(engines, states, strict=True) for one in completions(*pair, [Request(**settings)])]
    snapshots = [engine.snapshot(state) for engine, state in zip(engines, states, strict=True)]
    stepped(engines[1], states[1])
    together = completions(engines[0], first, [Request(**settings, weights=x) for x in snapshots])
    assert len({tuple(one.logprobs) for one in alone}) == 6
    for one, expected in zip(together, alone, strict=True):
        assert one.tokens.tolist() == expected.tokens.tolist()
        np.testing.assert_allclose(one.logprobs, expected.logprobs, atol=1e-5)


def test_adapters_share_one_base_and_one_sampler(engines):
    check_sharing(engines)


@pytest.mark.meshes
def test_they_share_them_on_a_pipeline_with_fsdp_and_a_tensor_axis(folder):
    check_sharing(engines_of(folder, {"pipeline": 2, "data": 2, "tensor": 2}))


def test_another_base_is_refused(folder, engines, tmp_path):
    base = engines[0].base(state := engines[0].init())
    other = write_model(tmp_path, TINY | {"num_hidden_layers": 3, "initializer_range": 0.1})
    (other / "config.json").write_bytes((folder / "config.json").read_bytes())
    strangers = [
        (make_engine(jengine.load_model(other, lora=LORAS[0])), "other frozen weights"),
        (make_engine(jengine.load_model(folder, lora=LORAS[0], dtype="bfloat16")), "another dtype"),
        (make_engine(engines[0].model, mesh={"data": 2}), "another mesh"),
    ]
    for engine, message in strangers:
        with pytest.raises(jengine.ConfigError, match=f"base: .*{message}"):
            engine.init(base=base)
    with pytest.raises(jengine.ConfigError, match="base: expected what engine.base"):
        engines[0].init(base=state)
    snapshot = strangers[0][0].snapshot(strangers[0][0].init())
    with pytest.raises(jengine.ConfigError, match="weights: .*other frozen weights"):
        Sampler(engines[0], state).add(Request([1], weights=snapshot))


def test_a_checkpoint_of_weights_alone_loads_onto_a_shared_base(folder, engines, tmp_path):
    engine = make_engine(engines[0].model, optax.adam(0.1))
    state, _ = engine.forward_backward(stepped(engine, engine.init()), DATA)
    jengine.save_checkpoint(tmp_path, engine, state, weights_only=True)
    assert not list(tmp_path.glob("*/optimizer")) and not list(tmp_path.glob("*/window"))
    base = engine.base(state)
    loaded = jengine.load_checkpoint(tmp_path, engine, weights_only=True, base=base)
    assert all(loaded.compute[key] is x for key, x in base.compute.items())
    assert_matches(engine.weights(loaded), engine.weights(state), 0)
    assert_matches(jengine.load_snapshot(tmp_path, engine).compute, engine.snapshot(state).compute, 0)
    with pytest.raises(jengine.CheckpointError, match="holds no optimizer state"):
        jengine.load_checkpoint(tmp_path, engine)


def test_a_loaded_snapshot_has_the_scales_of_fp8_that_were_saved(folder, tmp_path):
    engine = make_engine(jengine.load_model(folder, lora=LORAS[0], fp8="delayed"), optax.sgd(0.5))
    state = stepped(engine, engine.init())
    jengine.save_checkpoint(tmp_path, engine, state, weights_only=True)
    assert_matches(jengine.load_snapshot(tmp_path, engine).compute, engine.snapshot(state).compute, 0)


def test_a_sampler_with_a_small_share_of_the_memory_splits_the_weights(folder, monkeypatch):
    engine = make_engine(jengine.load_model(folder, lora=LORAS[0]), mesh={"data": 2})
    state = engine.init()
    monkeypatch.setattr(platform, "free_memory", lambda _: 3 * sum(x.nbytes for x in state.compute.values()))
    whole, split = (Sampler(engine, state, memory_share=share)._programs.layout for share in (0.8, 0.3))
    assert (whole.mesh.shape.get("tensor", 1), any(at.split for at in whole.placements.values())) == (1, False)
    assert split.mesh.shape.get("tensor") == 2 or any(at.split for at in split.placements.values())


def test_cancelled_requests_give_back_their_room_and_change_no_other(engines):
    engine, state = engines[0], engines[0].init()
    requests = [
        Request(np.arange(length) % 200, n=11, max_tokens=30, seed=0, stop_tokens=[]) for length in (40, 300, 5, 70)
    ]
    expected = [one.tokens.tolist() for one in completions(engine, state, requests[3:])]
    with Sampler(engine, state, batch_size=8) as sampler:
        [scheduler] = sampler._schedulers
        numbers = [sampler.add(request) for request in requests]
        sampler.step()
        for number in numbers[:3]:
            sampler.cancel(number)
        found = {}
        while sampler.busy:
            found |= {(x.request, x.sample): x.completion.tokens.tolist() for x in sampler.step() if x.completion}
        assert found == {(numbers[3], index): tokens for index, tokens in enumerate(expected)}
        assert sorted(scheduler._pages) == list(range(scheduler.sizes.pages))
        assert sorted(scheduler._slots) == list(range(scheduler.sizes.slots))


def test_a_step_takes_its_own_clip_norm_and_compiles_nothing_for_it(engines):
    engine = engines[2]

    def moved(step):
        before = engine.weights(state := engine.init())
        state, result = step(engine.forward_backward(state, DATA)[0])
        distance = np.sqrt(sum(np.square(x - before[name]).sum() for name, x in engine.weights(state).items()))
        return distance / 0.5, float(result.grad_norm)

    default, norm = moved(engine.optim_step)
    assert norm > 2 and default == pytest.approx(1, rel=1e-4)
    with compilations() as names:
        for limit, expected in [(0.25, 0.25), (2, 2), (None, norm), (1e38, norm)]:
            found, _ = moved(lambda state, limit=limit: engine.optim_step(state, max_grad_norm=limit))
            assert found == pytest.approx(expected, rel=1e-4)
    assert not names
    jitted = jax.jit(lambda state, limit: engine.optim_step(state, max_grad_norm=limit))
    assert moved(lambda state: jitted(state, 0.5))[0] == pytest.approx(0.5, rel=1e-4)
    with pytest.raises(jengine.ConfigError, match="max_grad_norm: expected a positive number"):
        engine.optim_step(engine.init(), max_grad_norm=0)


def test_an_optimizers_own_max_grad_norm_is_still_overridden(engines):
    optimizer = optax.inject_hyperparams(lambda max_grad_norm: optax.scale(max_grad_norm))(max_grad_norm=0.0)
    engine = make_engine(engines[0].model, optimizer, max_grad_norm=None)
    state, _ = engine.forward_backward(engine.init(), DATA)
    before, gradients = engine.weights(state), engine.gradients(state)
    after = engine.weights(engine.optim_step(state, max_grad_norm=0.125)[0])
    assert_matches(
        {name: after[name] for name in gradients}, {name: before[name] + x / 8 for name, x in gradients.items()}
    )


def test_auxiliary_losses_can_be_left_out_of_the_gradient(tmp_path):
    folder = write_model(
        tmp_path, TINY | EXPERTS | {"model_type": "qwen3_moe", "num_experts": 4, "num_hidden_layers": 1}
    )

    def gradients(coefficient, **settings):
        engine = make_engine(jengine.load_model(folder, router_aux_loss_coef=coefficient), **settings)
        return engine.gradients(engine.forward_backward(engine.init(), DATA, denominator=1)[0])

    assert_matches(gradients(5.0, auxiliary_losses=False), gradients(0.0))
