"""Pipeline and context parallelism change the speed and the memory, never the result."""

import functools
import math

import jax
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

import jengine
from mixed import DEEP, assert_outputs_match, mixed_datums, mixed_loss
from oracle import Oracle
from resharding import write_model
from support import TINY, VOCAB, assert_matches, equations, make_engine, random_datums


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return jengine.load_model(write_model(tmp_path_factory.mktemp("deep"), TINY | DEEP))


@pytest.fixture(scope="module")
def plain(deep):
    return functools.partial(Oracle(deep, 96), load_file(deep.folder / "model.safetensors"))


# Deeper pipelines, and heads that divide worse, than test_combinations.py draws.
LAYOUTS = [
    ({"pipeline": 2}, {"pipeline_chunks": 3, "packing": False, "recompute": "none"}),
    ({"pipeline": 2, "context": 4}, {"context_strategy": "all_to_all", "recompute": "full"}),
    ({"pipeline": 4, "context": 2}, {"context_strategy": "all_gather", "pipeline_chunks": 2, "packing": False}),
    ({"pipeline": 2, "context": 2, "data": 2}, {"pipeline_chunks": 2}),
]


@pytest.mark.parametrize(
    ("seed", "mesh", "settings"),
    [pytest.param(n, *x, marks=pytest.mark.quick if n == 3 else ()) for n, x in enumerate(LAYOUTS)],
    ids=str,
)
@pytest.mark.meshes
def test_random_datums_match_one_device_running_one_at_a_time(deep, plain, seed, mesh, settings):
    rng = np.random.default_rng(seed)
    tokens = int(rng.integers(70, 97))
    engine = make_engine(deep, mesh=mesh, microbatch_tokens=tokens, **settings)
    state = engine.init()
    # One Datum is fewer than the stages, and 7, 13 and 5 end inside shards.
    for lengths in ([1], [7, 13, 1, 5], [tokens, *rng.integers(1, tokens, size=rng.integers(6, 12))]):
        datums = mixed_datums(rng.integers(1000), lengths)
        gradients, loss, outputs = plain(datums, mixed_loss)[:3]
        state, result = engine.forward_backward(state, datums, mixed_loss)
        assert_matches(engine.gradients(state), gradients)
        weighted = [datum.loss_fn_inputs["weights"] > 0 for datum in datums]
        lowest = min(output["logprobs"][mask].min() for output, mask in zip(outputs, weighted, strict=True))
        for found in (result, engine.forward(state, datums, mixed_loss)):
            assert found.loss == pytest.approx(loss, rel=1e-5)
            assert_outputs_match(found.outputs, datums, outputs)
            assert found.statistics == {"lowest": pytest.approx(lowest, rel=1e-5), "weighted": sum(map(sum, weighted))}
            assert found.info["step_consumed_tokens"] == sum(lengths)
        state = engine.discard_gradients(state)


@pytest.mark.meshes
def test_a_tied_model_trains_as_on_one_device_and_its_checkpoint_opens_there(tiny_folder, model, tmp_path):
    datums, optimizer = random_datums(0, [9, 30, 17, 4, 25]), optax.adamw(1e-2, eps=1e-3)
    engines = [
        make_engine(model, optimizer, mesh, max_grad_norm=0.1, microbatch_tokens=32)
        for mesh in ({}, {"pipeline": 2, "context": 2, "data": 2})
    ]
    states, norms = [engine.init() for engine in engines], []
    for n, engine in enumerate(engines):
        for _ in range(3):
            states[n], step = engine.optim_step(engine.forward_backward(states[n], datums, outputs=False)[0])
        states[n], _ = engine.forward_backward(states[n], datums, outputs=False)
        norms.append(float(step.grad_norm))
    assert norms[1] == pytest.approx(norms[0], rel=1e-5) and "lm_head.weight" not in states[1].params
    jengine.save_checkpoint(tmp_path, engines[1], states[1])
    moved = jengine.load_checkpoint(tmp_path, engines[0])
    assert_matches(engines[0].weights(moved), engines[0].weights(states[0]))
    assert_matches(engines[0].gradients(moved), engines[1].gradients(states[1]), 0)


def trace(engine, datums):
    def step(state, batch):
        return engine.forward_backward(state, batch, outputs=False)

    jitted = jax.jit(step, donate_argnums=0, compiler_options=engine.compiler_options)
    return jitted.trace(engine._programs.abstract_state, engine.collate(datums))


def temporary_bytes(engine, datums):
    compiled = trace(engine, datums).lower().compile({"xla_backend_optimization_level": 0})  # It is never run.
    return compiled.memory_analysis().temp_size_in_bytes


def test_activation_memory_is_flat_from_4_to_64_micro_batches(model):
    engine = make_engine(model, mesh={"pipeline": 2}, microbatch_tokens=512)
    few, many = (temporary_bytes(engine, random_datums(0, [512] * count)) for count in (4, 64))
    print(f"4 and 64 micro-batches: {few:,} and {many:,} bytes")
    assert many < 1.01 * few


@pytest.mark.meshes
def test_activation_memory_falls_with_the_context_size(tiny_folder):
    sizes = {"num_hidden_layers": 4, "hidden_size": 64, "intermediate_size": 224}
    model = jengine.load_model(tiny_folder, pretrained=False, num_attention_heads=16, num_key_value_heads=4, **sizes)

    def needed(shards, strategy="auto"):
        # Four devices each time, because a lone CPU device gets another of XLA's schedulers.
        engine = make_engine(model, mesh={"context": shards, "replica": 4 // shards}, context_strategy=strategy)
        return temporary_bytes(engine, random_datums(0, [8192]))

    whole = needed(1)
    for strategy in ("all_to_all", "all_gather"):
        half, quarter = needed(2, strategy), needed(4, strategy)
        print(f"{strategy}: {whole:,}, {half:,} and {quarter:,} bytes")
        assert half < 1.2 * whole / 2 and quarter < 1.2 * whole / 4


@pytest.mark.quick
@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
def test_a_stage_keeps_what_the_policy_says_and_neither_weights_nor_gathered_keys(tiny_folder, recompute):
    model = jengine.load_model(tiny_folder, pretrained=False, dtype="bfloat16", num_hidden_layers=4, vocab_size=7)
    settings = {"microbatch_tokens": 200, "recompute": recompute, "context_strategy": "all_gather"}
    steps = [
        trace(make_engine(model, mesh={"pipeline": stages, "context": 2}, **settings), random_datums(0, [200], 7))
        for stages in (1, 2)
    ]
    alone, staged = (list(equations(step.jaxpr.jaxpr)) for step in steps)
    products = [sum(x.primitive.name == "dot_general" for x in found) for found in (alone, staged)]
    # The head takes three products, and the rest are those of half the layers: the pipeline recomputes nothing.
    assert products[1] - 3 == (products[0] - 3) / 2
    rings = [x.outvars[0].aval.shape for x in staged if x.primitive.name == "dynamic_update_slice"]
    kept = [shape[1:] for shape in rings if shape[0] == 3]
    # A shard has 100 tokens, which the attention kernel pads to 128.
    assert all({100, 128} & set(shape) or math.prod(shape) <= 8 for shape in kept), kept
    widths = sorted(math.prod(shape[1:]) for shape in kept if shape[:1] in ((100,), (128,)))
    if recompute == "full":
        assert widths == [32, 32]
    elif recompute == "selective":
        # For each of two layers: the largest score and the sum, k, v, then the input, q, attention and its
        # projection, then gate and up.
        assert widths == sorted(2 * [4, 4, 16, 16, 32, 32, 32, 32, 45, 45])


@pytest.mark.quick
def test_the_head_and_embedding_run_in_branches_and_no_branch_talks_between_stages(model):
    engine = make_engine(model, mesh={"pipeline": 2, "context": 2, "data": 2}, context_strategy="all_gather")
    found = list(equations(trace(engine, random_datums(0, [50])).jaxpr.jaxpr))
    branches = [branch for x in found if x.primitive.name == "cond" for branch in x.params["branches"]]
    inside = [x for branch in branches for x in equations(branch.jaxpr)]

    def on_vocabulary(found):
        wide = (x for x in found if any(VOCAB in v.aval.shape for v in (*x.invars, *x.outvars)))
        return sum(x.primitive.name in ("dot_general", "gather", "scatter-add") for x in wide)

    assert on_vocabulary(inside) == on_vocabulary(found) >= 5
    assert sum(x.primitive.name == "ppermute" for x in found) == 2
    assert not any(x.primitive.name == "ppermute" for x in inside)
    assert not any("pipeline" in str(x.params.get("axis_name", x.params.get("axes"))) for x in inside)


def test_a_batch_that_the_context_axis_cannot_split_is_refused(model):
    batch = make_engine(model, microbatch_tokens=71).collate(random_datums(0, [9]))
    with pytest.raises(jengine.DatumError, match="another context size"):
        make_engine(model, mesh={"context": 2}).collate(random_datums(0, [9]), like=batch)
