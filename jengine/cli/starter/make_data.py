"""Write the starter's chats: shop orders to be turned into one line of JSON.

The sentence patterns and word lists are model-written. No held-out order appears in the training file.
"""

import json
import random
from pathlib import Path

ITEMS = ["mugs", "lamps", "scarves", "kettles", "notebooks", "chairs", "umbrellas", "towels", "plates", "backpacks"]
COLOURS = ["red", "green", "blue", "black", "white", "yellow", "grey"]
COUNTS = ["two", "three", "four", "five", "six", "seven", "eight", "nine"]
CITIES = ["Oslo", "Lima", "Kyoto", "Porto", "Nairobi", "Leeds", "Quebec", "Perth"]
PATTERNS = [
    "Please send {count} {colour} {item} to {city}.",
    "Our {city} shop needs {count} more {item}, in {colour}.",
    "Can I get {colour} {item}? I want {count}, delivered to {city}.",
    "Ship to {city}: {item}, {colour}, {count} of them.",
]


def chat(order: tuple[str, str, str, str], pattern: str) -> dict[str, object]:
    item, colour, count, city = order
    answer = {"item": item, "colour": colour, "count": COUNTS.index(count) + 2, "to": city}
    return {
        "messages": [
            {"role": "system", "content": "Log the order."},
            {"role": "user", "content": pattern.format(item=item, colour=colour, count=count, city=city)},
            {"role": "assistant", "content": json.dumps(answer)},
        ]
    }


if __name__ == "__main__":
    rng = random.Random(0)
    orders = rng.sample([(i, c, n, t) for i in ITEMS for c in COLOURS for n in COUNTS for t in CITIES], 272)
    for name, part in (("train", orders[:240]), ("eval", orders[240:])):
        lines = [json.dumps(chat(order, rng.choice(PATTERNS))) + "\n" for order in part]
        (Path(__file__).parent / f"{name}.jsonl").write_text("".join(lines))
