"""`jengine chat`: try a model or an adapter, a line at a time."""

import dataclasses
import logging
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path

import jax

from jengine.cli.terminal import plain
from jengine.data.chat import Renderer
from jengine.data.reply import Reply
from jengine.engine.engine import Engine
from jengine.errors import ConfigError, require_positive
from jengine.io import peft
from jengine.io.companions import model_tokenizer
from jengine.io.hub import locate, read_json
from jengine.io.load import load_model
from jengine.model import Model
from jengine.parallel.mesh import make_mesh
from jengine.recipes.compilation_cache import cached_compilation
from jengine.sampling.completion import Completion
from jengine.sampling.request import Request, check_draws, most_tokens
from jengine.sampling.sampler import Sampler
from jengine.transforms.lora import as_base

logger = logging.getLogger(__name__)
MAX_LINE_CHARACTERS = 2**20


def chat(name: str, *, system: str | None, seed: int | None, max_tokens: int, temperature: float, top_p: float) -> None:
    require_positive("max_tokens", max_tokens, integer=True)
    check_draws(temperature, top_p)
    model, template = _open(name)
    tokenizer = model_tokenizer(model, template)
    renderer = Renderer(tokenizer)
    if not tokenizer.chat_template:
        raise ConfigError(f"{name}: the model has no chat template")
    # Freeze the model, so that no memory goes to master weights and gradients.
    model = dataclasses.replace(model, architecture=as_base(model.architecture))
    engine = Engine(model, mesh=make_mesh(devices=jax.local_devices()[:1]))
    messages = [] if system is None else [{"role": "system", "content": system}]
    with cached_compilation(engine.mesh), Sampler(engine, engine.init(), batch_size=1, tokenizer=tokenizer) as sampler:
        for key, line in enumerate(_lines(), secrets.randbits(31) if seed is None else seed):
            messages.append({"role": "user", "content": line})
            prompt = renderer.prompt(messages)
            limit = most_tokens(model, len(prompt), max_tokens)
            sampler.add(Request(prompt, max_tokens=limit, temperature=temperature, top_p=top_p, seed=key))
            reply, text = _stream(sampler, renderer)
            messages.append({"role": "assistant", "content": text})
            if not reply.stopped:
                logger.warning("the reply was cut at --max-tokens=%d", limit)


def _stream(sampler: Sampler, renderer: Renderer) -> tuple[Completion, str]:
    """Print the answer as it grows."""
    reply, tokens = Reply(renderer), list[int]()
    while True:
        for update in sampler.step():
            tokens += update.tokens
            if (completion := update.completion) is not None:
                print(plain(reply.rest(tokens, stopped=completion.stopped)), flush=True)
                return completion, reply.shown
            print(plain(reply.so_far(tokens)), end="", flush=True)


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
