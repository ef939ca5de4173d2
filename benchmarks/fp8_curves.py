"""Train one small model without FP8 and with each recipe, on the same batches, and plot the three losses.

The files are JSONL, and each row's values are joined into one text. A token is a byte.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import optax
from matplotlib.figure import Figure

import jengine

CONFIG = {
    "model_type": "qwen3",
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
}
MOE = CONFIG | {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
DENSE_RUNS = {"float32": {}, "delayed": {"fp8": "delayed"}, "current": {"fp8": "current"}}
MOE_RUNS = {"float32": {}, "delayed": {"fp8": "delayed"}, "with experts": {"fp8": "delayed", "fp8_experts": True}}
LENGTH, BATCH, SMOOTHING = 128, 8, 10


def read(path):
    text = "\n\n".join("\n".join(json.loads(line).values()) for line in path.read_text("utf-8").splitlines())
    tokens = np.frombuffer(text.encode(), np.uint8)
    return [jengine.Datum.from_tokens(tokens[at : at + LENGTH + 1]) for at in range(0, len(tokens) - LENGTH, LENGTH)]


def train(folder, settings, datums, held_out, steps, seed):
    model = jengine.load_model(folder, pretrained=False, dtype="float32", **settings)
    rate = optax.warmup_cosine_decay_schedule(0, 1e-3, steps // 10, steps, 1e-4)
    engine = jengine.Engine(model, optax.adamw(rate, b2=0.95), microbatch_tokens=LENGTH * BATCH // 2)
    state, losses = engine.init(seed), []
    for batch in np.resize(np.random.default_rng(seed).permutation(len(datums)), (steps, BATCH)):
        state, _ = engine.forward_backward(state, [datums[n] for n in batch], outputs=False)
        state, step = engine.optim_step(state)
        losses.append(float(step.loss))
    return np.array(losses), float(engine.forward(state, held_out, outputs=False).loss)


def plot(curves, path):
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    whole, apart = figure.subplots(1, 2)
    smooth = {name: np.convolve(x, np.full(SMOOTHING, 1 / SMOOTHING), "valid") for name, x in curves.items()}
    for name, losses in smooth.items():
        steps = np.arange(len(losses)) + SMOOTHING
        whole.plot(steps, losses, label=name, linewidth=1)
        apart.plot(steps, 100 * (losses / smooth["float32"] - 1), linewidth=1)
    whole.set(xlabel="step", ylabel=f"loss, mean of {SMOOTHING} steps")
    apart.set(xlabel="step", ylabel="% above float32")
    whole.legend()
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("train", "held_out", "plot"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--moe", action="store_true", help="an MoE, whose third run has its experts in FP8 too")
    arguments, curves = parser.parse_args(), {}
    data = read(arguments.train), read(arguments.held_out)[:256]
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(MOE if arguments.moe else CONFIG))
        for name, settings in (MOE_RUNS if arguments.moe else DENSE_RUNS).items():
            losses, held_out = train(folder, settings, *data, arguments.steps, arguments.seed)
            curves[name] = losses
            print(json.dumps({"run": name, "last_50_steps": losses[-50:].mean(), "held_out": held_out}), flush=True)
    plot(curves, arguments.plot)


if __name__ == "__main__":
    main()
