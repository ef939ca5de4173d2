"""A loss of your own, with a setting that changes at every step and compiles nothing.

python examples/custom_loss.py [MODEL] [STEPS]
"""

import dataclasses
import sys

import jax
import optax
from transformers import AutoTokenizer

import jengine

TEXTS = ["The harbour opens at six and closes at dusk.", "Ferries leave the harbour on the hour."]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SmoothedCrossEntropy:
    smoothing: float

    def __call__(self, output, inputs):
        uniform = jax.nn.log_softmax(output.logits).mean(axis=1)
        loss = -(1 - self.smoothing) * output.logprobs - self.smoothing * uniform
        correct = output.logits.argmax(axis=1) == inputs["target_tokens"]
        return loss, {"accuracy": jengine.Statistic(correct, "mean")}


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct", steps=10):
    tokenizer, steps = AutoTokenizer.from_pretrained(name), int(steps)
    engine = jengine.Engine(jengine.load_model(name), optax.adamw(1e-4))
    state, losses = engine.init(), []
    datums = [jengine.Datum.from_tokens(tokenizer.encode(text)) for text in TEXTS]
    for number in range(1, steps + 1):
        state, result = engine.forward_backward(state, datums, SmoothedCrossEntropy(0.1 * (1 - number / steps)))
        state, _ = engine.optim_step(state)
        losses.append(float(result.loss))
        print(f"step {number}: loss {losses[-1]:.4f}, accuracy {result.statistics['accuracy']:.2f}")
    return losses


if __name__ == "__main__":
    main(*sys.argv[1:])
