"""The features that must work together, and draws of them. The manual's support table is written from this list."""

import itertools
import random

# For each feature, its values and what the manual calls them.
FEATURES = {
    "Family": {"dense": "dense", "moe": "mixture of experts", "vision": "vision-language"},
    "`data`": {False: "1", True: "above 1"},
    "`replica`": {False: "1", True: "above 1"},
    "`expert`": {False: "1", True: "above 1, for a model with experts"},
    "`pipeline`": {0: "1", 1: "above 1", 2: "interleaved"},
    "`context`": {None: "1", "all_to_all": "by `all_to_all`", "all_gather": "by `all_gather`"},
    "`tensor`": {False: "1", True: "above 1"},
    "`packing`": {True: "on", False: "off"},
    "`recompute`": {"none": "`none`", "selective": "`selective`", "full": "`full`"},
    "LoRA": {False: "off", True: "on"},
    "FP8": {None: "off", "delayed": "`delayed`", "current": "`current`"},
    "Loss": {
        "cross_entropy": "`cross_entropy` without outputs",
        "ppo": "`ppo`",
        "own": "your own",
        "custom": "`forward_backward_custom`",
    },
    "Calls": {"one": "one a step", "several": "several", "jit": "several under your own `jit`"},
}
VALUES = {name.strip("`").lower(): list(values) for name, values in FEATURES.items()}
AXES = ("data", "replica", "expert", "pipeline", "context", "tensor")


def support_table():
    rows = (f"| {name} | {', '.join(values.values())} |" for name, values in FEATURES.items())
    return "\n".join(("| Feature | Values |", "|---|---|", *rows))


def possible(draw):
    """Eight devices hold three axes. The engine refuses the other two cases."""
    return not (
        sum(bool(draw.get(axis)) for axis in AXES) > 3
        or (draw.get("expert") and draw.get("family", "moe") != "moe")
        or (draw.get("loss"), draw.get("calls")) == ("custom", "jit")
    )


def pairs(draw):
    return set(map(frozenset, itertools.combinations(draw.items(), 2)))


def every_pair():
    draws = (
        dict(zip(names, values, strict=True))
        for names in itertools.combinations(VALUES, 2)
        for values in itertools.product(*(VALUES[name] for name in names))
    )
    return {frozenset(draw.items()) for draw in draws if possible(draw)}


def random_draw(rng):
    while not possible(draw := {name: rng.choice(values) for name, values in VALUES.items()}):
        pass
    return draw | {"fp8": None} if rng.random() < 0.4 else draw  # Only without FP8 is the tolerance tight.


def covering_sample(size, seed):
    """Draws that hold every pair of values. It changes a draw to hold a missing pair, where that loses the fewest."""
    rng, wanted = random.Random(seed), every_pair()
    draws = [random_draw(rng) for _ in range(size)]
    while missing := wanted.difference(*(held := [pairs(draw) for draw in draws])):
        pair, options = dict(rng.choice(sorted(map(sorted, missing), key=str))), []
        for n, draw in enumerate(draws):
            if possible(changed := draw | pair):
                needed = missing | held[n].difference(*held[:n], *held[n + 1 :])
                options.append((len(needed - pairs(changed)) + 3 * rng.random(), n))
        if options:
            draws[min(options)[1]] |= pair
    return draws
