"""`jengine chat`: try a model or an adapter, a line at a time."""

import dataclasses
import logging
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jengine.cli.terminal import plain
from jengine.data.chat import Renderer
from jengine.engine.engine import Engine
from jengine.errors import ConfigError
from jengine.io import peft
from jengine.io.companions import model_tokenizer
from jengine.io.generation import generation_settings, listed
from jengine.io.hub import locate, read_json
from jengine.io.load import load_model
from jengine.model import Model
from jengine.parallel.mesh import make_mesh
from jengine.sampling.request import check_draws, most_tokens
from jengine.sampling.sample import sample
from jengine.transforms.lora import as_base

logger = logging.getLogger(__name__)
MAX_LINE_CHARACTERS = 2**20


def chat(name: str, *, system: str | None, seed: int | None, **settings: Any) -> None:
    """`settings` are those of `sample`."""
    check_draws(settings["temperature"], settings["top_p"])
    model, template = _open(name)
    tokenizer = model_tokenizer(model, template)
    renderer = Renderer(tokenizer)
    if not tokenizer.chat_template:
        raise ConfigError(f"{name}: the model has no chat template")
    # Freeze the model, so that no memory goes to master weights and gradients.
    model = dataclasses.replace(model, architecture=as_base(model.architecture))
    engine = Engine(model, mesh=make_mesh(devices=jax.local_devices()[:1]))
    state = engine.init()
    stops = listed(generation_settings(model, tokenizer).get("eos_token_id"))
    messages = [] if system is None else [{"role": "system", "content": system}]
    for key, line in enumerate(_lines(), secrets.randbits(31) if seed is None else seed):
        messages.append({"role": "user", "content": line})
        prompt = renderer.prompt(messages)
        limited = settings | {"max_tokens": most_tokens(model, len(prompt), settings["max_tokens"])}
        [reply] = sample(engine, state, [prompt], stop_tokens=stops, key=key, **limited)
        tokens = reply.tokens[: -1 if reply.stopped else None].tolist()
        # Some models mark off their reasoning with special tokens alone, and it would run into the answer.
        text = tokenizer.decode(tokens[renderer.template.answer_start(tokens) :], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": text})
        print(plain(text), flush=True)
        if not reply.stopped:
            logger.warning("the reply was cut at --max-tokens=%d", limited["max_tokens"])


def _open(name: str) -> tuple[Model, Path | None]:
    """The model, and an adapter's own chat template."""
    folder = locate(name, (peft.CONFIG, "config.json"))
    if not (folder / peft.CONFIG).exists():
        return load_model(name), None
    base = read_json(folder / peft.CONFIG).get("base_model_name_or_path", "")
    return load_model(base, lora=name, quantize=peft.read_quantize(name)), peft.own_template(name)


def _lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            line = sys.stdin.readline(MAX_LINE_CHARACTERS + 1)
        except UnicodeError as error:
            raise ConfigError(f"standard input cannot be decoded: {error}") from None
        if len(line) > MAX_LINE_CHARACTERS:
            raise ConfigError(f"a line is longer than the limit of {MAX_LINE_CHARACTERS:,} characters")
        if not line:
            return
        if line.strip():
            yield line.strip()
