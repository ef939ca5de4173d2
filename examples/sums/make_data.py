"""Write the rows of configs/grpo-quickstart.yaml: sums and differences, split so that no pair of numbers is in both.

python examples/sums/make_data.py
"""

import json
import random
from pathlib import Path

LARGEST, HELD_OUT_PAIRS = 20, 40


def rows(pairs):
    for a, b in pairs:
        yield {"prompt": f"What is {a} + {b}?", "answer": a + b}
        yield {"prompt": f"What is {a} - {b}?", "answer": a - b}


if __name__ == "__main__":
    pairs = [(a, b) for a in range(2, LARGEST + 1) for b in range(1, a)]
    random.Random(0).shuffle(pairs)
    for name, own in {"eval": pairs[:HELD_OUT_PAIRS], "train": pairs[HELD_OUT_PAIRS:]}.items():
        Path(__file__).with_name(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows(own)))
