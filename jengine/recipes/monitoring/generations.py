"""Let the model answer a few held-out prompts, so that a person can read how it is doing."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jengine.data.chat import Renderer
from jengine.data.samples import Sample
from jengine.engine.engine import Engine
from jengine.engine.state import TrainState
from jengine.errors import ConfigError, DatumError
from jengine.io.generation import stop_tokens_of
from jengine.model import Model
from jengine.parallel.group import Group
from jengine.recipes.loader import HeldOut
from jengine.sampling.request import most_tokens
from jengine.sampling.sample import sample

logger = logging.getLogger(__name__)
MAX_TOKENS = 128
_TEXT_PROMPT_TOKENS = 64
_LOGGED_CHARACTERS = 200  # Of a prompt's end.


class Generations:
    """The same prompts at every evaluation, decoded greedily, so that only the weights change the text."""

    def __init__(self, count: int, model: Model, renderer: Renderer, held_out: HeldOut | None, group: Group) -> None:
        if held_out is None:
            raise ConfigError("log.samples takes its prompts from held-out rows; set data.eval or data.eval_share")
        if not model.architecture.traits.attends_only:
            raise ConfigError(f"log.samples: the {model.config['model_type']} family cannot generate text; set it to 0")
        self._prompts = list(itertools.islice(_prompts(held_out.checked, model), count))
        if not self._prompts:
            raise ConfigError("log.samples needs held-out rows whose prompts have no images; set it to 0")
        self._prompts = self._prompts if group.first else []  # It alone writes them down.
        self._tokenizer = renderer.tokenizer
        self._stops = stop_tokens_of(model, renderer.tokenizer)

    def __call__(self, engine: Engine, state: TrainState, step: int) -> list[dict[str, Any]]:
        completions = sample(
            engine, state, self._prompts, max_tokens=MAX_TOKENS, temperature=0, stop_tokens=self._stops
        )
        lines = []
        for number, (ids, completion) in enumerate(zip(self._prompts, completions, strict=True), 1):
            prompt = self._tokenizer.decode(ids)
            text = self._tokenizer.decode(completion.tokens[: -1 if completion.stopped else None])
            # As a repr, so that the model's text can neither start a line of the log nor steer the terminal.
            logger.info("sample %d after %d steps: %r -> %r", number, step, prompt[-_LOGGED_CHARACTERS:], text)
            lines.append({"step": step, "prompt": prompt, "completion": text, "stopped": completion.stopped})
        return lines


def _prompts(samples: Iterable[Sample], model: Model) -> Iterator[np.ndarray]:
    """What comes before a sample's first trained token. Plain text is trained whole, so it gives its start."""
    media = model.architecture.vision.media
    for datum, *_ in samples:
        ids = datum.model_inputs["input_ids"]
        first_target = int(np.argmax(datum.loss_fn_inputs["weights"] > 0))
        prompt = ids[: first_target + 1 if first_target else min(len(ids) // 2 + 1, _TEXT_PROMPT_TOKENS)]
        try:
            if media is not None:
                media.read(prompt, {})
        except DatumError:  # It holds an image's placeholders, and `sample` takes text only.
            continue
        if most_tokens(model, len(prompt), MAX_TOKENS) == MAX_TOKENS:
            yield prompt
