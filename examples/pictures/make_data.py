"""Draw the vision quickstart's pictures, each a coloured shape in a corner, and write a chat about each.

Everything is generated: the questions are model-written, and the answers come from what was drawn. No held-out
combination of colour, shape and corner appears in the training file.
"""

import itertools
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = ["red", "green", "blue", "yellow", "purple", "black"]
SHAPES = {"circle": None, "triangle": 3, "square": 4}  # With their numbers of sides.
CORNERS = {"top left": (1, 1), "top right": (3, 1), "bottom left": (1, 3), "bottom right": (3, 3)}  # In quarters.
QUESTIONS = ["What colour is it?", "What shape is it?", "Which corner is it in?"]


def draw(colour: str, shape: str, corner: str, rng: random.Random) -> Image.Image:
    image = Image.new("P", (rng.randrange(128, 176), rng.randrange(128, 176)), "white")
    x, y = (quarter * side // 4 for quarter, side in zip(CORNERS[corner], image.size, strict=True))
    radius, pen = rng.randrange(22, 31), ImageDraw.Draw(image)
    if (sides := SHAPES[shape]) is None:
        pen.ellipse((x - radius, y - radius, x + radius, y + radius), colour)
    else:
        pen.regular_polygon((x, y, radius), sides, fill=colour)
    return image


def chat(path: str, answers: tuple[str, str, str], rng: random.Random) -> dict[str, object]:
    messages = []
    for question, answer in rng.sample(list(zip(QUESTIONS, answers, strict=True)), len(QUESTIONS)):
        content = question if messages else [{"type": "image", "path": path}, {"type": "text", "text": question}]
        messages += [{"role": "user", "content": content}, {"role": "assistant", "content": answer}]
    return {"messages": messages}


if __name__ == "__main__":
    folder, rng = Path(__file__).parent, random.Random(0)
    (folder / "images").mkdir(exist_ok=True)
    scenes = rng.sample(list(itertools.product(COLOURS, SHAPES, CORNERS)), 72)
    for name, part in (("train", scenes[:56]), ("eval", scenes[56:])):
        with (folder / f"{name}.jsonl").open("w") as file:
            for number, scene in enumerate(part):
                path = f"images/{name}-{number:02}.png"
                draw(*scene, rng).save(folder / path, optimize=True)
                print(json.dumps(chat(path, scene, rng)), file=file)
