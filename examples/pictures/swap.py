"""Does a model look at the picture? Score the held-out chats with their own pictures, and with each other's.

python examples/pictures/swap.py HuggingFaceTB/SmolVLM-256M-Instruct runs/vision-quickstart/model
"""

import contextlib
import json
import sys
from pathlib import Path

import jengine

MAX_PIXELS, DATUMS_A_CALL = 512 * 512, 4  # As in configs/vision-quickstart.yaml.


def held_out(model) -> list[jengine.Datum]:
    with contextlib.chdir(Path(__file__).parent), open("eval.jsonl") as file:  # The pictures' paths start here.
        return jengine.chat_datums(model, map(json.loads, file), max_pixels=MAX_PIXELS)


def swapped(datums: list[jengine.Datum]) -> list[jengine.Datum]:
    """Each with the next one's picture. All are one tile, so the tokens stay as they are."""
    return [
        jengine.Datum({**own.model_inputs, "pixel_values": other.model_inputs["pixel_values"]}, own.loss_fn_inputs)
        for own, other in zip(datums, datums[1:] + datums[:1], strict=True)
    ]


def loss(engine: jengine.Engine, state: jengine.TrainState, datums: list[jengine.Datum]) -> float:
    calls = [datums[at : at + DATUMS_A_CALL] for at in range(0, len(datums), DATUMS_A_CALL)]
    results = [engine.forward(state, call, outputs=False) for call in calls]
    return sum(float(x.loss_sum) for x in results) / sum(float(x.weight_sum) for x in results)


def main(name: str) -> None:
    model = jengine.load_model(name)
    engine, datums = jengine.Engine(model), held_out(model)
    state = engine.init()
    right, wrong = loss(engine, state, datums), loss(engine, state, swapped(datums))
    print(f"{name}: loss {right:.3f} with the right picture, {wrong:.3f} with another", flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        main(name)
