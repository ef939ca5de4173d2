"""The model as clients see it: its names, its tokenizer, and what a sampling request may ask of it."""

import dataclasses
import secrets
from typing import Any

from jengine.data.chat import Renderer
from jengine.io.generation import stop_tokens_of
from jengine.model import Model
from jengine.sampling.request import check_draws, most_tokens
from jengine.server.messages import Draws
from jengine.server.refusal import Refusal
from jengine.server.worker import Worker

MAX_SAMPLED_VALUES = 2**24  # Of one request: its tokens, each with its likeliest alternatives.


@dataclasses.dataclass(frozen=True)
class Served:
    model: Model
    renderer: Renderer | None
    names: tuple[str, ...]  # The first is the one that it is listed under.
    max_length: int
    context_length: int  # What a sample without `max_tokens` may grow to.
    stop_tokens: list[int]

    @classmethod
    def by(cls, worker: Worker) -> "Served":
        model, serve = worker.model, worker.config.serve
        names = tuple(dict.fromkeys(filter(None, (serve.name, model.origin, model.name))))
        trained_on = model.config.get("text_config", model.config).get("max_position_embeddings")
        context_length = min(filter(None, (serve.max_length, worker.cache_tokens, trained_on)))
        stop_tokens = stop_tokens_of(model, worker.renderer and worker.renderer.tokenizer)
        if worker.renderer is not None:  # Within a text, an image's placeholder would make it untrainable.
            stop_tokens += worker.renderer.placeholders.values()
        return cls(model, worker.renderer, names, serve.max_length, context_length, stop_tokens)

    def is_called(self, name: str) -> bool:
        return name.rstrip("/") in (x.rstrip("/") for x in self.names)

    def check_name(self, name: str) -> None:
        if not self.is_called(name):
            raise Refusal(
                f"this server holds {self.names[0]!r}, and not {name!r}; start it with that model, or with serve.name",
                404,
            )

    def settings(self, draws: Draws, prompt_length: int, n: int, top: int = 0) -> dict[str, Any]:
        """Keywords of a `jengine.Request`."""
        top_k = draws.top_k if draws.top_k > 0 else None
        check_draws(draws.temperature, draws.top_p, top_k)
        room = max(self.context_length - prompt_length, 1)
        max_tokens = draws.max_tokens or most_tokens(self.model, prompt_length, room)
        if prompt_length + max_tokens - 1 > self.max_length:  # The last token is never read.
            raise Refusal(
                f"the prompt's {prompt_length:,} tokens and max_tokens={max_tokens} exceed {self.max_length:,}, "
                "which is serve.max_length"
            )
        if n * max_tokens * (1 + top) > MAX_SAMPLED_VALUES:
            raise Refusal(
                f"expected at most {MAX_SAMPLED_VALUES:,} tokens in a request, with their likeliest alternatives; "
                "lower max_tokens, or the number of samples"
            )
        seed = secrets.randbits(32) if draws.seed is None else folded(draws.seed)
        chosen = {"temperature": draws.temperature, "top_k": top_k, "top_p": draws.top_p, "seed": seed}
        return chosen | {"max_tokens": max_tokens, "top_logprobs": top, "stop_tokens": self.stop_tokens}


def folded(seed: int) -> int:
    """The engine reads 32 bits of a seed, and a client may vary only the others."""
    return (seed ^ (seed >> 32)) % 2**32
