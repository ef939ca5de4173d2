"""A whole training step in one jit of your own.

python examples/jitted_training.py [MODEL] [STEPS]
"""

import sys

import jax
import optax
from transformers import AutoTokenizer

import jengine

TEXTS = ["The harbour opens at six and closes at dusk.", "Ferries leave the harbour on the hour."]


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct", steps=10):
    tokenizer = AutoTokenizer.from_pretrained(name)
    engine = jengine.Engine(jengine.load_model(name), optax.adamw(1e-4))

    @jax.jit(donate_argnums=0, compiler_options=engine.compiler_options)
    def train_step(state, batch):
        state, _ = engine.forward_backward(state, batch, outputs=False)
        return engine.optim_step(state)

    state, losses = engine.init(), []
    batch = engine.collate([jengine.Datum.from_tokens(tokenizer.encode(text)) for text in TEXTS])
    for number in range(1, int(steps) + 1):
        state, step = train_step(state, batch)
        losses.append(float(step.loss))
        print(f"step {number}: loss {losses[-1]:.4f}")
    return losses


if __name__ == "__main__":
    main(*sys.argv[1:])
