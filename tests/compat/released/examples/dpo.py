"""DPO with LoRA, where the model without its adapter is the reference. The pairs are model-written.

python examples/dpo.py [MODEL] [STEPS]
"""

import sys

import numpy as np
import optax
from transformers import AutoTokenizer

import jengine

PAIRS = [
    ("What is the capital of Peru?", "Lima.", "Well, I believe that it could be Lima."),
    ("How many legs has a spider?", "Eight.", "That is a good question. It has eight."),
]


def to_datum(tokenizer, question, answer):
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    tokens = [*prompt, *tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id]
    return jengine.Datum.from_tokens(tokens, weights=np.arange(len(tokens)) >= len(prompt))


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct", steps=10):
    tokenizer = AutoTokenizer.from_pretrained(name)
    engine = jengine.Engine(jengine.load_model(name, lora=jengine.Lora()), optax.adamw(1e-4))
    state, losses = engine.init(), []
    datums = [to_datum(tokenizer, question, answer) for question, *answers in PAIRS for answer in answers]
    for datum, reference in zip(datums, engine.forward(state, datums, adapter=False).outputs, strict=True):
        datum.loss_fn_inputs["reference_logprobs"] = reference["logprobs"]
    for number in range(1, int(steps) + 1):
        state, result = engine.forward_backward_custom(state, datums, jengine.losses.dpo)
        state, _ = engine.optim_step(state)
        losses.append(float(result.loss))
        print(f"step {number}: loss {losses[-1]:.6f}, margin {result.statistics['reward_margin']:.3f}")
    return losses


if __name__ == "__main__":
    main(*sys.argv[1:])
