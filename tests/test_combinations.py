"""Every feature with every other: two steps on a drawn layout, against one device running one Datum at a time.

JENGINE_DRAWS=0:300 runs those random draws in place of the sample that covers every pair.
"""

import dataclasses
import functools
import math
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jengine
from combinations import AXES, covering_sample, every_pair, pairs, random_draw
from mixed import mixed_loss
from resharding import write_model
from support import DEEPSEEK, FP8_FLIPS, TINY, assert_matches, make_engine, random_datums
from vision_support import TINY_QWEN3_VL, qwen_datum

SAMPLE = covering_sample(14, seed=3)
DRAWS = dict(enumerate(SAMPLE))
if "JENGINE_DRAWS" in os.environ:
    DRAWS = {n: random_draw(random.Random(n)) for n in range(*map(int, os.environ["JENGINE_DRAWS"].split(":")))}

# FP8 needs widths that are multiples of 16.
TEXT = {"intermediate_size": 48, "initializer_range": 0.05}
TOWER = TINY_QWEN3_VL["vision_config"] | {"depth": 1, "deepstack_visual_indexes": [0]}
MOE = {"model_type": "deepseek_v3", "moe_intermediate_size": 16, "q_lora_rank": 16}
ROUTER_LOSSES = {"router_aux_loss_coef": 0.2, "router_z_loss_coef": 0.05}
TOKENS = 48
LAYOUTS = {"scale": jengine.Layout.PER_TOKEN, "reward": jengine.Layout.PER_DATUM, "mix": jengine.Layout.REPLICATED}


def config_of(family, layers):
    text = TEXT | {"num_hidden_layers": layers}
    return {
        "dense": TINY | text | {"model_type": "mistral", "sliding_window": 20},
        "moe": TINY | DEEPSEEK | text | MOE | ROUTER_LOSSES,
        "vision": TINY_QWEN3_VL | {"text_config": TINY_QWEN3_VL["text_config"] | text, "vision_config": TOWER},
    }[family]


def model_of(draw):
    """Each layer takes time to compile, and only an interleaved pipeline needs four."""
    return draw["family"], 4 if draw["pipeline"] == 2 else 2, draw["lora"], draw["fp8"]


def squared_mean(datums, logprobs):
    """It couples the tokens of a Datum. They are padded, so that each length compiles nothing new."""
    weights = np.stack([np.pad(w := x.loss_fn_inputs["weights"], (0, TOKENS - len(w))) for x in datums])
    padded = jnp.stack([jnp.pad(x, (0, TOKENS - len(x))) for x in logprobs])
    return 0.1 * jnp.square((weights * padded).sum(axis=1) / (1 + weights.sum(axis=1))).sum(), len(datums)


def call(engine, loss, state, data):
    if loss == "custom":
        return engine.forward_backward_custom(state, data, squared_mean)
    loss_fn = {"cross_entropy": jengine.cross_entropy, "ppo": jengine.losses.ppo, "own": mixed_loss}[loss]
    return engine.forward_backward(state, data, loss_fn, outputs=loss != "cross_entropy")


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    @functools.lru_cache(1)
    def build(family, layers, lora, fp8):
        folder = write_model(tmp_path_factory.mktemp(family), config_of(family, layers))
        targets = ["o_proj", "down_proj"] + ["attn.qkv"] * (family == "vision")
        lora = jengine.Lora(2, 4, targets, experts=family == "moe") if lora else None
        model, rng = jengine.load_model(folder, lora=lora, fp8=fp8), np.random.default_rng(0)
        # A new adapter's B is 0, which would hide every fault in the gradient of A.
        specs = {name: model.architecture.tensors[name] for name in sorted(model.architecture.adapter_tensors)}
        preset = {name: np.float32(rng.normal(0, 0.05, spec.shape)) for name, spec in specs.items()}
        return engine_of(dataclasses.replace(model, preset=preset), microbatch_tokens=TOKENS)

    return build


def engine_of(model, **settings):
    return make_engine(model, optax.sgd(1.0), max_grad_norm=0.01, **settings)


def draw_engine(model, draw, rng):
    while True:
        mesh = {axis: int(rng.choice([2, 2, 3, 4, 8])) for axis in AXES if draw[axis]}
        stages = mesh.get("pipeline", 1) * max(draw["pipeline"], 1)
        if math.prod(mesh.values()) <= 8 and stages <= len(model.architecture.layers) and mesh.get("expert") != 3:
            break
    settings = {"pipeline_chunks": max(draw["pipeline"], 1), "context_strategy": draw["context"] or "auto"}
    settings |= {"packing": draw["packing"], "recompute": draw["recompute"]}
    return engine_of(model, mesh=mesh, microbatch_tokens=int(rng.integers(TOKENS, 2 * TOKENS)), **settings)


def draw_datums(draw, rng):
    """Of one token, of as many as fit, and between; one has no weight. A third of a vision model's have no image."""
    datums = random_datums(rng.integers(1000), [1, TOKENS, *rng.choice([2, 7, 13, 30], size=rng.integers(3, 9))])
    if draw["family"] == "vision":
        datums = [dataclasses.replace(x, model_inputs={"input_ids": x.model_inputs["input_ids"] // 2}) for x in datums]
        grids = ([(4, 6)], [(2, 10), (8, 4)], [(2, 2)], [(6, 4), (2, 2)])
        datums[3:] = [qwen_datum(rng.integers(1000), 3, *grids[n]) for n in rng.integers(4, size=len(datums[3:]))]
    for number, datum in enumerate(datums):
        inputs, n = dict(datum.loss_fn_inputs), len(datum.model_inputs["input_ids"])
        inputs["weights"] = inputs["weights"] * (number != 2)
        inputs |= {"scale": 0.5 + rng.random((n, 2)), "reward": 0.5 + rng.random(), "mix": [0.25, 0.5, 0.125]}
        # Ratios far from 1, as one that lay at the edge of the clip could fall on either side.
        inputs |= {"logprobs": rng.choice([-8.0, -3.0], n), "advantages": rng.normal(size=n)}
        datums[number] = jengine.Datum(datum.model_inputs, inputs, LAYOUTS, {"scale": 1.0})
    return [datums[n] for n in rng.permutation(len(datums))]


def two_steps(engine, run, calls):
    """For each step: the gradients, log-probabilities, losses, and how the weights moved; and the exact counts."""
    state, steps = engine.init(), []
    for _ in range(2):
        logprobs, before = [], engine.weights(state)
        for data in calls:
            state, result = run(state, data)
            logprobs += [output["logprobs"] for output in result.outputs]
        gradients = engine.gradients(state)
        state, step = engine.optim_step(state)
        assert step.grad_norm > 0.01 and not step.skipped
        sums = {"loss": step.loss, "weight_sum": step.weight_sum, "grad_norm": step.grad_norm}
        steps.append(
            {
                "gradients": gradients,
                "weights": engine.weights(state),
                "logprobs": dict(enumerate(logprobs)),
                "sums": {name: float(x) for name, x in (sums | step.info.auxiliary_losses).items()},
                "counts": {x: step.info[x].tolist() for x in step.info if "consumed" in x or x == "expert_counts"},
            }
        )
        # Clipped SGD, by hand.
        norm = math.sqrt(sum(np.square(x, dtype=np.float64).sum() for x in gradients.values()))
        moved = {name: before[name] - x * (0.01 / norm) for name, x in gradients.items()}
        assert_matches({name: steps[-1]["weights"][name] for name in moved}, moved)
    return steps


def test_the_sample_holds_every_pair_of_values():
    assert set().union(*map(pairs, SAMPLE)) == every_pair()


@pytest.mark.meshes
@pytest.mark.parametrize(
    "seed",
    sorted(DRAWS, key=lambda n: str((model_of(DRAWS[n]), DRAWS[n]["loss"]))),
    ids=lambda n: "-".join([str(n), *(name if x is True else f"{name}={x}" for name, x in DRAWS[n].items() if x)]),
)
def test_two_steps_match_one_device_running_one_datum_at_a_time(reference, seed):
    draw, rng = DRAWS[seed], np.random.default_rng(seed)
    alone, datums = reference(*model_of(draw)), draw_datums(draw, rng)
    engine = draw_engine(alone.model, draw, rng)
    singles = [[datum] for datum in datums]
    if draw["loss"] != "custom":  # One shape, so that the reference compiles once.
        like = alone.collate(datums)
        singles = [alone.collate(one, like) for one in singles]
    expected = two_steps(alone, functools.partial(call, alone, draw["loss"]), singles)

    run, cut = functools.partial(call, engine, draw["loss"]), int(rng.integers(2, len(datums) - 1))
    calls = [datums] if draw["calls"] == "one" else [datums[:1], datums[1:cut], datums[cut:]]
    if draw["calls"] == "jit":
        run, like = jax.jit(run, donate_argnums=0), engine.collate(datums)
        calls = [engine.collate(part, like) for part in calls]

    tolerance = FP8_FLIPS if draw["fp8"] else 1e-5
    for found, wanted in zip(two_steps(engine, run, calls), expected, strict=True):
        for kind in ["gradients", "weights"] + ["logprobs"] * (draw["loss"] != "cross_entropy"):
            assert_matches(found[kind], wanted[kind], tolerance)
        assert found["sums"] == pytest.approx(wanted["sums"], rel=tolerance)
        if draw["fp8"] and draw["family"] == "moe":  # A near-tied route may flip, so only each layer's total is exact.
            for side in (found, wanted):
                side["counts"]["expert_counts"] = np.sum(side["counts"]["expert_counts"], axis=1).tolist()
        assert found["counts"] == wanted["counts"]
