"""GRPO as a loop of your own: learn to work out a sum within 12 tokens, and to stop at the answer.

For logs, held-out reward and checkpoints, use `jengine train` with `rl.reward`, as configs/grpo-quickstart.yaml does.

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
        terms = rng.integers(1, 10, (QUESTIONS, 2))
        chats = [
            [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"What is {a} + {b}?"}]
            for a, b in terms
        ]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
        with jengine.Sampler(engine, state, batch_size=QUESTIONS * GROUP) as sampler:
            groups = sampler.generate([jengine.Request(prompt, n=GROUP, max_tokens=12) for prompt in prompts])

        datums, means = [], []
        for prompt, answer, group in zip(prompts, terms.sum(axis=1), groups, strict=True):
            texts = tokenizer.batch_decode([x.tokens for x in group], skip_special_tokens=True)
            rewards = np.array([reward(text, str(answer)) for text in texts], float)
            advantages = (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-4)
            datums += [to_datum(prompt, *pair) for pair in zip(group, advantages, strict=True)]
            means.append(rewards.mean())

        state, result = engine.forward_backward(state, datums, jengine.losses.ppo, outputs=False)
        state, _ = engine.optim_step(state)
        history.append(np.mean(means))
        print(
            f"step {number}: reward {history[-1]:.2f}, largest ratio {result.statistics['ratio_max']:.5f}, {texts[0]!r}"
        )
    return history


if __name__ == "__main__":
    main(*sys.argv[1:])
