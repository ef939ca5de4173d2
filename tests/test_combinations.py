"""Every feature with every other: two steps on a drawn layout, against one Datum at a time.

The reference is `jax.grad` of `apply`. That takes neither FP8 nor images under jit, so those get a one-device engine.

JENGINE_DRAWS=0:300 runs those random draws in place of the sample that covers every pair.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jengine
from combinations import AXES, VALUES, covering_sample, random_draw
from mixed import mixed_loss
from oracle import Oracle
from resharding import write_model
from support import DEEPSEEK, FP8_FLIPS, TINY, assert_matches, logprobs_by_datum, make_engine, random_datums
from vision_support import TINY_QWEN3_VL, qwen_datum

SAMPLE = covering_sample(15, seed=1)
DRAWS = dict(enumerate(SAMPLE))
if "JENGINE_DRAWS" in os.environ:
    DRAWS = {n: random_draw(random.Random(n)) for n in range(*map(int, os.environ["JENGINE_DRAWS"].split(":")))}

# FP8 needs widths that are multiples of 16.
TEXT = {"intermediate_size": 48, "initializer_range": 0.05}
TOWER = TINY_QWEN3_VL["vision_config"] | {"depth": 1, "deepstack_visual_indexes": [0]}
MOE = {"model_type": "deepseek_v3", "moe_intermediate_size": 16, "q_lora_rank": 16}
ROUTER_LOSSES = {"router_aux_loss_coef": 0.2, "router_z_loss_coef": 0.05, "router_bias_update_speed": 0.001}
TOKENS = 48
TEXTS = 20
LOSSES = {"cross_entropy": jengine.cross_entropy, "ppo": jengine.losses.ppo, "own": mixed_loss}
LAYOUTS = {"scale": jengine.Layout.PER_TOKEN, "reward": jengine.Layout.PER_DATUM, "mix": jengine.Layout.REPLICATED}


def config_of(family, layers):
    text = TEXT | {"num_hidden_layers": layers}
    return {
        "dense": TINY | text | {"model_type": "mistral", "sliding_window": 20},
        "moe": TINY | DEEPSEEK | text | MOE | ROUTER_LOSSES,
        "vision": TINY_QWEN3_VL | {"text_config": TINY_QWEN3_VL["text_config"] | text, "vision_config": TOWER},
    }[family]


def squared_mean(datums, logprobs):
    """It couples the tokens of a Datum. They are padded, so that each length compiles nothing new."""
    weights = np.stack([np.pad(w := x.loss_fn_inputs["weights"], (0, TOKENS - len(w))) for x in datums])
    padded = jnp.stack([jnp.pad(x, (0, TOKENS - len(x))) for x in logprobs])
    return 0.1 * jnp.square((weights * padded).sum(axis=1) / (1 + weights.sum(axis=1))).sum(), len(datums)


def squared_mean_of_one(output, inputs):
    mean = (inputs["weights"] * output.logprobs).sum() / (1 + inputs["weights"].sum())
    return 0.1 * jnp.square(mean), {"logprobs": output.logprobs}


def call(engine, loss, state, data):
    if loss == "custom":
        return engine.forward_backward_custom(state, data, squared_mean)
    return engine.forward_backward(state, data, LOSSES[loss], outputs=loss != "cross_entropy")


def model_in(folder, draw):
    """Each layer takes time to compile, and only an interleaved pipeline needs four."""
    write_model(folder, config_of(draw["family"], 4 if draw["pipeline"] == 2 else 2))
    targets = ["o_proj", "down_proj"] + ["attn.qkv"] * (draw["family"] == "vision")
    # FP8 leaves the tables alone, and only a draw without it has a tolerance that would show a fault in theirs.
    tables, tokens = ([], None) if draw["fp8"] else (["embed_tokens", "lm_head"], range(0, 120, 5))
    targets += tables
    lora = jengine.Lora(2, 4, targets, experts=draw["family"] == "moe", tokens=tokens) if draw["lora"] else None
    model, rng = jengine.load_model(folder, lora=lora, fp8=draw["fp8"]), np.random.default_rng(0)
    # A new adapter's B is 0, which would hide every fault in the gradient of A.
    specs = {name: model.architecture.tensors[name] for name in sorted(model.architecture.adapter_tensors)}
    preset = {name: np.float32(rng.normal(0, 0.05, spec.shape)) for name, spec in specs.items()}
    return dataclasses.replace(model, preset=preset)


def engine_of(model, **settings):
    return make_engine(model, optax.sgd(1.0), max_grad_norm=0.01, **settings)


def draw_engine(model, draw, rng):
    while True:
        mesh = {axis: int(rng.choice([2, 2, 3, 4, 8])) for axis in AXES if draw[axis]}
        stages = mesh.get("pipeline", 1) * max(draw["pipeline"], 1)
        divides = mesh.get("expert") != 3 and mesh.get("tensor", 1) in (1, 2, 4)
        if math.prod(mesh.values()) <= 8 and stages <= len(model.architecture.layers) and divides:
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
    state = engine.init()
    for _ in range(2):
        logprobs, before = [], engine.weights(state)
        for data in calls:
            state, result = run(state, data)
            logprobs += [output["logprobs"] for output in result.outputs]
        gradients = engine.gradients(state)
        state, step = engine.optim_step(state)
        assert step.grad_norm > 0.01 and not step.skipped
        sums = {"loss": step.loss, "weight_sum": step.weight_sum, "grad_norm": step.grad_norm}
        after = engine.weights(state)
        moved = clipped_sgd(before, gradients)
        assert_matches({name: after[name] for name in moved}, moved)
        yield {
            "gradients": gradients,
            "weights": after,
            "logprobs": dict(enumerate(logprobs)),
            "sums": {name: float(x) for name, x in (sums | step.info.auxiliary_losses).items()},
            "counts": {x: step.info[x].tolist() for x in step.info if "consumed" in x or x == "expert_counts"},
        }


def norm_of(gradients):
    return math.sqrt(sum(np.square(x, dtype=np.float64).sum() for x in gradients.values()))


def clipped_sgd(weights, gradients):
    """In so narrow a model, trained rows move at 16 times the rate."""
    factor = 0.01 / norm_of(gradients)
    return {name: weights[name] - factor * (16 if "lora_rows" in name else 1) * x for name, x in gradients.items()}


def two_steps_by_apply(model, weights, loss, datums):
    """What `two_steps` gives, with no engine."""
    oracle = Oracle(model, TOKENS)
    weight_sum = len(datums) if loss == "custom" else sum(x.loss_fn_inputs["weights"].sum() for x in datums)
    for _ in range(2):
        step = oracle(weights, datums, LOSSES.get(loss, squared_mean_of_one), weight_sum)
        weights = weights | clipped_sgd(weights, step.gradients)
        # The first layer has no experts. The bias of a router that is trained moves towards an even load.
        for layer, counts in enumerate(step.statistics.get("expert_counts", []), start=1):
            router = f"model.layers.{layer}.mlp.gate"
            if f"{router}.weight" in step.gradients:
                bias = f"{router}.e_score_correction_bias"
                weights[bias] = weights[bias] + 0.001 * np.sign(counts.mean() - counts)
        sums = {"loss": step.loss, "weight_sum": weight_sum, "grad_norm": norm_of(step.gradients)}
        counts = {"step_consumed_tokens": sum(len(x.model_inputs["input_ids"]) for x in datums)}
        yield {
            "gradients": step.gradients,
            "weights": weights,
            "logprobs": logprobs_by_datum(step.outputs),
            "sums": sums | step.auxiliary_losses,
            "counts": counts | {name: x.tolist() for name, x in step.statistics.items()},
        }


def with_other_text(datums, shift):
    """Of the same shapes. The ids from 128 on stay, as the placeholders are among them."""
    for datum in datums:
        ids = datum.model_inputs["input_ids"]
        ids = np.where(ids < 128, (ids + shift) % 128, ids)
        yield dataclasses.replace(datum, model_inputs={**datum.model_inputs, "input_ids": ids})


def test_the_sample_lacks_only_the_pairs_of_values_that_the_engine_refuses():
    missing = [
        {first: one, second: other}
        for first, second in itertools.combinations(VALUES, 2)
        for one, other in itertools.product(VALUES[first], VALUES[second])
        if not any((draw[first], draw[second]) == (one, other) for draw in SAMPLE)
    ]
    assert missing == [
        {"family": "dense", "expert": True},
        {"family": "vision", "expert": True},
        {"loss": "custom", "calls": "jit"},
    ]


@pytest.mark.meshes
@pytest.mark.parametrize(
    "seed",
    DRAWS,
    ids=lambda n: "-".join([str(n), *(name if x is True else f"{name}={x}" for name, x in DRAWS[n].items() if x)]),
)
def test_two_steps_match_one_datum_at_a_time(tmp_path, seed):
    draw, rng = DRAWS[seed], np.random.default_rng(seed)
    model, datums = model_in(tmp_path, draw), draw_datums(draw, rng)
    engine = draw_engine(model, draw, rng)
    run, cut = functools.partial(call, engine, draw["loss"]), int(rng.integers(2, len(datums) - 1))
    if draw["calls"] == "jit":
        run = jax.jit(run, donate_argnums=0)

    def on_the_layout(datums):
        calls = [datums] if draw["calls"] == "one" else [datums[:1], datums[1:cut], datums[cut:]]
        if draw["calls"] == "jit":
            like = engine.collate(datums)
            calls = [engine.collate(part, like) for part in calls]
        return two_steps(engine, run, calls)

    def on_one_device(datums):
        singles = [[datum] for datum in datums]
        if draw["loss"] != "custom":  # One shape, so that the reference compiles once.
            like = alone.collate(datums)
            singles = [alone.collate(one, like) for one in singles]
        return two_steps(alone, functools.partial(call, alone, draw["loss"]), singles)

    if draw["fp8"] or draw["family"] == "vision":
        alone = engine_of(model, microbatch_tokens=TOKENS, recompute="none")
        expected = on_one_device(datums)
    else:
        expected = two_steps_by_apply(model, engine.weights(engine.init()), draw["loss"], datums)
    steps = list(zip(on_the_layout(datums), expected, strict=True))

    tolerance = FP8_FLIPS if draw["fp8"] else 1e-5
    for found, wanted in steps:
        for kind in ["gradients", "weights"] + ["logprobs"] * (draw["loss"] != "cross_entropy"):
            assert_matches(found[kind], wanted[kind], tolerance)
        assert found["sums"] == pytest.approx(wanted["sums"], rel=tolerance)
        if draw["fp8"] and draw["family"] == "moe":  # A near-tied route may flip, so only each layer's total is exact.
            for side in (found, wanted):
                side["counts"]["expert_counts"] = np.sum(side["counts"]["expert_counts"], axis=1).tolist()
        assert found["counts"] == wanted["counts"]

    # A flip comes by chance, and a fault of the layout every time. So some text must give the tight tolerance too.
    found, wanted = steps[0]
    for shift in range(1, TEXTS):
        with contextlib.suppress(AssertionError):
            return assert_matches(found["gradients"], wanted["gradients"])
        print(f"text {shift} of {TEXTS} differs")
        others = list(with_other_text(datums, shift))
        found, wanted = next(on_the_layout(others)), next(on_one_device(others))
    assert_matches(found["gradients"], wanted["gradients"])
