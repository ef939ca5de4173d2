"""GRPO with LoRA: learn to work out a sum within 12 tokens, and to stop at the answer.

python examples/grpo.py [MODEL] [STEPS]
"""

import sys

import numpy as np
import optax
from transformers import AutoTokenizer

import jengine

QUESTIONS, GROUP = 4, 8


def reward(text, answer):
    return text.strip().removesuffix(".").split()[-1:] == [answer]


def to_datum(prompt, completion, advantage):
    def after_prompt(values):
        return np.pad(values, (len(prompt) - 1, 0))

    inputs = {
        "target_tokens": [*prompt[1:], *completion.tokens],
        "weights": after_prompt(np.ones(len(completion.tokens))),
        "logprobs": after_prompt(completion.logprobs),
        "advantages": advantage,
    }
    return jengine.Datum(completion.model_inputs, inputs)


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct", steps=20, reward=reward):
    tokenizer, rng = AutoTokenizer.from_pretrained(name), np.random.default_rng(0)
    engine = jengine.Engine(jengine.load_model(name, lora=jengine.Lora()), optax.adamw(3e-4))
    state, history = engine.init(), []
    for number in range(1, int(steps) + 1):
        terms = rng.integers(1, 10, (QUESTIONS, 2)).repeat(GROUP, axis=0)
        chats = [
            [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"What is {a} + {b}?"}]
            for a, b in terms
        ]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
        completions = jengine.sample(engine, state, prompts, max_tokens=12, key=number)

        texts = tokenizer.batch_decode([x.tokens for x in completions], skip_special_tokens=True)
        rewards = np.reshape(
            [reward(*pair) for pair in zip(texts, map(str, terms.sum(axis=1)), strict=True)], (-1, GROUP)
        )
        advantages = (rewards - rewards.mean(axis=1, keepdims=True)) / (rewards.std(axis=1, keepdims=True) + 1e-6)

        datums = list(map(to_datum, prompts, completions, advantages.ravel()))
        state, result = engine.forward_backward(state, datums, jengine.losses.ppo, outputs=False)
        state, _ = engine.optim_step(state)
        history.append(rewards.mean())
        print(
            f"step {number}: reward {history[-1]:.2f}, largest ratio {result.statistics['ratio_max']:.5f}, {texts[0]!r}"
        )
    return history


if __name__ == "__main__":
    main(*sys.argv[1:])
